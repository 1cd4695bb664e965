"""Architectures from timm, made narrow and shallow where their constructors allow it."""

from functools import partial

from benchmarks.zoo import tasks
from benchmarks.zoo.case import Case


def _create(variant, **sizes):
    import timm

    return timm.create_model(variant, num_classes=tasks.CLASSES, **sizes)


def _case(name, steps, side, variant, builder=_create, batch_size=16, **sizes):
    task = tasks.digits(side, batch_size=batch_size)
    return Case(f"timm/{name}", partial(builder, variant, **sizes), task, steps)


# Some named variants fix their sizes; the next two builders call the classes directly.
def _mixer(variant, **sizes):
    from timm.layers import GatedMlp
    from timm.models import mlp_mixer

    blocks = {
        "mixer": {},
        "gmlp": {"block_layer": mlp_mixer.SpatialGatingBlock, "mlp_layer": GatedMlp, "mlp_ratio": 6},
        "resmlp": {"block_layer": mlp_mixer.ResBlock, "norm_layer": mlp_mixer.Affine, "mlp_ratio": 4},
    }
    return mlp_mixer.MlpMixer(num_classes=tasks.CLASSES, num_blocks=4, **blocks[variant], **sizes)


def _construct(class_name, **sizes):
    import timm

    return getattr(timm.models, class_name)(num_classes=tasks.CLASSES, **sizes)


PATCHES = {"img_size": 12, "patch_size": 4, "embed_dim": 64}
VIT = dict(depth=4, num_heads=4, **PATCHES)
WIDTHS, DEPTHS = (16, 32, 48, 64), (1, 1, 2, 1)
RESNET = {"layers": (1, 1, 1, 1), "channels": (16, 16, 32, 32)}

# fmt: off
CASES = [
    _case("vit", 300, 12, "vit_tiny_patch16_224", **VIT),
    _case("deit3", 300, 12, "deit3_small_patch16_224", **VIT),
    _case("eva02", 300, 12, "eva02_tiny_patch14_224", **VIT),
    _case("cait", 300, 12, "cait_xxs24_224", **VIT | {"depth": 2}),
    _case("xcit", 240, 24, "xcit_nano_12_p8_224", img_size=24, embed_dim=64, depth=2),
    _case("convit", 290, 12, "convit_tiny", local_up_to_layer=3, **VIT | {"embed_dim": 16}),
    _case("pit", 300, 8, "pit_ti_224", img_size=8, patch_size=2, stride=2, base_dims=[16] * 3,
          depth=[1, 2, 1], heads=[2, 4, 4]),
    _case("swinv2", 290, 16, "swinv2_tiny_window8_256", img_size=16, window_size=2, embed_dim=32,
          depths=(2, 2), num_heads=(2, 4)),
    _case("pvt_v2", 270, 32, "pvt_v2_b0", depths=(1, 1, 1, 1), embed_dims=WIDTHS, num_heads=(1, 2, 3, 4)),
    _case("levit", 300, 64, "levit_128s", img_size=64, embed_dim=(32, 48, 64), num_heads=(2, 3, 4),
          depth=(1, 1, 1)),
    _case("efficientvit", 140, 32, "efficientvit_b0", widths=(8, *WIDTHS), depths=(1, 1, 1, 1, 1),
          head_widths=(128, 128)),
    _case("edgenext", 180, 32, "edgenext_xx_small", depths=(1, 2, 2, 2), dims=WIDTHS),
    _case("focalnet", 230, 16, "FocalNet", _construct, depths=(2, 2), embed_dim=32),
    _case("mambaout", 300, 32, "mambaout_femto", depths=DEPTHS, dims=WIDTHS),
    _case("sequencer", 250, 8, "sequencer2d_s", img_size=8, layers=[1, 2], patch_sizes=[2, 2],
          embed_dims=[32, 64], hidden_sizes=[8, 16], mlp_ratios=[3, 3]),
    _case("mlp_mixer", 300, 12, "mixer", _mixer, **PATCHES),
    _case("gmlp", 300, 12, "gmlp", _mixer, **PATCHES),
    _case("resmlp", 300, 12, "resmlp", _mixer, **PATCHES),
    _case("metaformer", 300, 32, "MetaFormer", _construct, depths=DEPTHS, dims=WIDTHS),
    _case("convmixer", 300, 8, "ConvMixer", _construct, dim=64, depth=4, kernel_size=3, patch_size=2),
    _case("convnextv2", 230, 32, "convnextv2_atto", depths=DEPTHS, dims=WIDTHS),
    _case("inception_next", 230, 32, "inception_next_atto", depths=DEPTHS, dims=WIDTHS),
    _case("starnet", 130, 32, "starnet_s050", base_dim=8),
    _case("fasternet", 300, 32, "fasternet_t0", embed_dim=16, depths=DEPTHS, feature_dim=128),
    _case("repvit", 120, 32, "repvit_m0_9", embed_dim=WIDTHS, depth=DEPTHS),
    _case("seresnext", 260, 16, "seresnext26d_32x4d", cardinality=4, base_width=16, stem_width=16, **RESNET),
    _case("res2net", 270, 16, "res2net50_26w_4s", **RESNET),
    _case("resnest", 200, 32, "resnest14d", stem_width=8, **RESNET),
    _case("skresnet", 280, 16, "skresnet18", **RESNET | {"channels": WIDTHS}),
    _case("resnetv2", 300, 16, "resnetv2_50d_gn", layers=(1, 1, 1), channels=(128, 128, 256), stem_chs=64),
    _case("nfnet", 190, 16, "test_nfnet"),
    _case("efficientnet_groupnorm", 300, 16, "test_efficientnet_gn"),
    # Many BatchNorms over a single pixel: these two learn little from batches of 16.
    _case("dla", 120, 32, "dla46_c", levels=[1, 1, 1, 2, 1, 1], channels=[8, 8, *WIDTHS], batch_size=48),
    _case("lcnet", 120, 32, "lcnet_035", batch_size=48),
]
# fmt: on
