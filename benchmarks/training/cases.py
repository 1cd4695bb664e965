"""The networks, their budgets and goals, and the target that each family is held to."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from benchmarks.training import models, starts
from benchmarks.training.tasks import Classify, Denoise, NextByte

OPTIMIZERS = ("adam", "sgd")

PLAIN = "Plain chains"
VERY_DEEP = "Very deep chains"
PRE_NORM = "Pre-norm transformers"
DELICATE = "Post-norm, norm-free, recurrent and U-Net"
CONVERGED = "Trained to convergence"


@dataclass(frozen=True)
class Case:
    """`rates` holds the middle of the sweep for each optimiser. `goal` is the held-out error to reach."""

    name: str
    family: str
    build: Callable
    task: object
    steps: int
    rates: tuple[float, float]
    goal: float | None = None
    recipe: Callable | None = None
    transformer: bool = False

    def offers(self, start):
        # Both packages take minutes to start 1,000 layers, and that target names no contender.
        if self.family == VERY_DEEP and start.startswith(("lsuv", "anyinit")):
            return False
        # Where a case has no recipe of its own, He or Xavier is the recipe.
        return start != "recipe" or self.recipe is not None


DIGITS = Classify("digits")
SIGNALS = Classify("mnist1d", batch_size=32)
ACTIVATIONS = {
    "relu": nn.ReLU,
    "leaky": partial(nn.LeakyReLU, 0.2),
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}


def _plain(shape, activation, depth, family=PLAIN, steps=300, rates=(3e-4, 3e-3)):
    build = partial(getattr(models, shape), depth, ACTIVATIONS[activation])
    task = DIGITS if shape == "mlp" else Classify("digits", batch_size=32)
    return Case(f"{shape}-{activation}-{depth}", family, build, task, steps, rates, goal=0.1)


def _pre_norm(name, build, task, steps, recipe):
    return Case(name, PRE_NORM, build, task, steps, (3e-3, 0.1), recipe=recipe, transformer=True)


def _delicate(name, build, task, steps, rates, goal, recipe=None, transformer=False):
    return Case(name, DELICATE, build, task, steps, rates, goal, recipe, transformer)


def _converged(name, build, steps, recipe=None):
    return Case(name, CONVERGED, build, SIGNALS, steps, (1e-2, 3e-2), recipe=recipe)


CASES = (
    _plain("mlp", "relu", 20, rates=(1e-3, 1e-2)),
    _plain("mlp", "relu", 100),
    _plain("mlp", "leaky", 50),
    _plain("mlp", "gelu", 100),
    _plain("mlp", "silu", 30, rates=(1e-3, 1e-2)),
    _plain("mlp", "elu", 50),
    _plain("mlp", "tanh", 100),
    _plain("mlp", "sigmoid", 20, rates=(1e-3, 1e-2)),
    _plain("cnn", "relu", 50),
    _plain("cnn", "gelu", 20, rates=(1e-3, 1e-2)),
    _plain("cnn", "tanh", 30, rates=(1e-3, 1e-2)),
    _plain("cnn", "sigmoid", 20, rates=(1e-3, 1e-2)),
    _pre_norm("gpt2", partial(models.gpt2, 4, 64, 32), NextByte(), 300, starts.gpt2),
    _pre_norm("llama", partial(models.llama, 4, 64), NextByte(), 300, starts.small_normal),
    _pre_norm(
        "vit", partial(models.VisionTransformer, 4, 32), Classify("digits", 32), 400, starts.small_normal
    ),
    _delicate(
        "post-norm-24",
        partial(models.post_norm, 24, 32, 16),
        NextByte(length=16, batch_size=8),
        steps=200,
        rates=(1e-3, 3e-2),
        goal=2.8,
        recipe=starts.small_normal,
        transformer=True,
    ),
    _delicate(
        "residual-200", partial(models.residual_mlp, 200), DIGITS, 100, (1e-3, 1e-2), 0.1, starts.fixup
    ),
    _delicate(
        "lstm-bytes",
        partial(models.Recurrent, 64, True),
        NextByte(),
        300,
        (1e-2, 1),
        2.3,
        starts.open_forget_gate,
    ),
    _delicate(
        "lstm-signals",
        partial(models.Recurrent, 32, False),
        SIGNALS,
        400,
        (1e-2, 0.1),
        0.5,
        starts.open_forget_gate,
    ),
    _delicate("unet", models.UNet, Denoise(), 300, (3e-3, 1e-2), 0.135),
    _converged("mlp-relu-3", partial(models.mlp, 3, nn.ReLU, features=40), 3000),
    _converged("cnn-relu-4", partial(models.cnn, 4, nn.ReLU, length=40), 1500),
    _converged("resnet-14", partial(models.resnet, 6), 700, starts.zero_last_gain),
    _plain("mlp", "relu", 1000, VERY_DEEP, steps=120, rates=(3e-5, 3e-4)),
    _plain("mlp", "tanh", 1000, VERY_DEEP, steps=120, rates=(3e-5, 3e-4)),
)
RECORD = _plain("mlp", "relu", 10_000, VERY_DEEP, steps=120, rates=(3e-6, 3e-5))
