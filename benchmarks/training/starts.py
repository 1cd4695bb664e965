"""The contenders. Each sets a freshly built model's parameters in place."""

import copy
from functools import lru_cache

import torch
from torch import nn

import gainstage as gs
from benchmarks import peers
from benchmarks.training.models import Residual

OURS = "gainstage"
STARTS = ("default", "he-xavier", "recipe", "lsuv", "anyinit", "anyinit-analytic", OURS)
CALIBRATION_BATCH = 128
WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d)


def started(case, start, seed):
    """A new model of the case at the given start."""
    return copy.deepcopy(_started(case, start, seed))


# A sweep asks for one start many times, and the peers' cost grows with the square of the depth.
@lru_cache(maxsize=3)
def _started(case, start, seed):
    torch.manual_seed(seed)
    model = case.build()
    inputs, target = case.task.batch(torch.Generator().manual_seed(seed), CALIBRATION_BATCH)
    {
        "default": lambda: None,
        "he-xavier": lambda: he_xavier(model),
        "recipe": lambda: case.recipe(model),
        "lsuv": lambda: peers.lsuv(model, inputs),
        "anyinit": lambda: peers.anyinit(model, inputs),
        "anyinit-analytic": lambda: peers.anyinit(model, inputs, mode="analytic"),
        OURS: lambda: gs.init(model, inputs, target, loss=case.task.loss, seed=seed),
    }[start]()
    return model


def _layers(model, kinds=WEIGHTED):
    return [module for module in model.modules() if isinstance(module, kinds)]


def _zero_biases(model):
    for name, parameter in model.named_parameters():
        if "bias" in name:
            nn.init.zeros_(parameter)


def he_xavier(model):
    """He before the ReLU family, otherwise Xavier with the conventional gain; zero biases."""
    leaves = [module for module in model.modules() if not any(module.children())]
    leaves = [leaf for leaf in leaves if not isinstance(leaf, nn.BatchNorm1d)]
    for layer, following in zip(leaves, [*leaves[1:], None], strict=True):
        if isinstance(layer, nn.LSTM):
            for weight in (parameter for parameter in layer.parameters() if parameter.ndim == 2):
                nn.init.xavier_normal_(weight)
        elif not isinstance(layer, (*WEIGHTED, nn.Embedding)):
            continue
        elif isinstance(following, (nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU)):
            nn.init.kaiming_normal_(layer.weight, a=getattr(following, "negative_slope", 0))
        else:
            nn.init.xavier_normal_(layer.weight, gain=5 / 3 if isinstance(following, nn.Tanh) else 1)
    _zero_biases(model)


def small_normal(model):
    """BERT's, Llama's and ViT's recipe: std 0.02 everywhere."""
    for layer in _layers(model, (*WEIGHTED, nn.Embedding)):
        nn.init.normal_(layer.weight, std=0.02)
    _zero_biases(model)


def gpt2(model):
    """Std 0.02, divided by √branches for each branch's last weight (Radford et al. 2019)."""
    small_normal(model)
    blocks = _layers(model, Residual)
    for block in blocks:
        nn.init.normal_(_layers(block)[-1].weight, std=0.02 / len(blocks) ** 0.5)


def fixup(model):
    """Fixup's weights (Zhang et al. 2019); its extra scalars would change the architecture."""
    he_xavier(model)
    blocks = _layers(model, Residual)
    for first, last in map(_layers, blocks):
        first.weight.data /= len(blocks) ** 0.5
        nn.init.zeros_(last.weight)
    nn.init.zeros_(_layers(model)[-1].weight)


def open_forget_gate(model):
    """Xavier inputs, an orthogonal recurrence and a forget bias of 1 (Jozefowicz et al. 2015)."""
    _zero_biases(model)
    nn.init.xavier_uniform_(model.head.weight)
    for intake, recurrence, bias, _ in model.lstm.all_weights:
        nn.init.xavier_uniform_(intake)
        nn.init.orthogonal_(recurrence)
        nn.init.ones_(bias.data.chunk(4)[1])


def zero_last_gain(model):
    """He by fan-out, and a zero gain at the end of each branch (Goyal et al. 2017)."""
    for layer in _layers(model, nn.Conv1d):
        nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    for block in _layers(model, Residual):
        nn.init.zeros_(block.branch[-1].weight)
