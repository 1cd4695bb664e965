"""Architectures from torchvision. Each builder is handed `torchvision.models`, imported only when needed."""

from benchmarks.zoo import tasks
from benchmarks.zoo.case import Case


def _case(name, steps, side, construct):
    def builder():
        from torchvision import models

        return construct(models, num_classes=tasks.CLASSES)

    return Case(f"torchvision/{name}", builder, tasks.digits(side), steps)


def _resnet(models, **head):
    return models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], **head)


def _densenet(models, **head):
    return models.DenseNet(growth_rate=8, block_config=(2, 3, 3), num_init_features=16, **head)


def _mnasnet(models, **head):
    return models.MNASNet(alpha=0.25, **head)


def _shufflenet(models, **head):
    return models.ShuffleNetV2([2, 2, 2], [16, 32, 48, 64, 128], **head)


def _mobilenet_v2(models, **head):
    stages = [[1, 16, 1, 1], [4, 24, 2, 2], [4, 32, 2, 2]]
    return models.MobileNetV2(inverted_residual_setting=stages, **head)


def _mobilenet_v3(models, **head):
    return models.mobilenet_v3_small(width_mult=0.25, **head)


def _efficientnet_v2(models, **head):
    fused, plain = models.efficientnet.FusedMBConvConfig, models.efficientnet.MBConvConfig
    stages = [fused(1, 3, 1, 16, 16, 1), fused(4, 3, 2, 16, 24, 2), plain(4, 3, 2, 24, 32, 2)]
    return models.EfficientNet(stages, dropout=0.2, last_channel=128, **head)


def _regnet(models, **head):
    stages = models.regnet.BlockParams([1, 2, 2], [24, 48, 64], [8] * 3, [1.0] * 3, [2] * 3, se_ratio=0.25)
    return models.RegNet(stages, stem_width=16, **head)


def _convnext(models, **head):
    stage = models.convnext.CNBlockConfig
    return models.ConvNeXt([stage(32, 64, 2), stage(64, None, 2)], **head)


def _vit(models, **head):
    return models.VisionTransformer(12, 4, num_layers=4, num_heads=4, hidden_dim=64, mlp_dim=128, **head)


def _swin(models, **head):
    return models.SwinTransformer([2, 2], 32, depths=[2, 2], num_heads=[2, 4], window_size=[2, 2], **head)


def _maxvit(models, **head):
    sizes = {"stem_channels": 16, "block_channels": [32, 64], "block_layers": [1, 1], "head_dim": 16}
    return models.MaxVit((16, 16), partition_size=2, stochastic_depth_prob=0.2, **sizes, **head)


CASES = [
    _case("resnet", 120, 8, _resnet),
    _case("densenet", 300, 16, _densenet),
    _case("mnasnet", 120, 64, _mnasnet),
    _case("shufflenet_v2", 270, 32, _shufflenet),
    _case("mobilenet_v2", 300, 8, _mobilenet_v2),
    _case("mobilenet_v3", 130, 32, _mobilenet_v3),
    _case("efficientnet_v2", 290, 16, _efficientnet_v2),
    _case("regnet_y", 220, 16, _regnet),
    _case("convnext", 300, 16, _convnext),
    _case("vit", 300, 12, _vit),
    _case("swin", 300, 8, _swin),
    _case("maxvit", 160, 16, _maxvit),
]
