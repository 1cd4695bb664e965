"""Random architectures: the start passes the check-up, and the planned fans are those autograd measures."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gainstage as gs
from tests.building import Net, Residual

ACTIVATIONS = [
    nn.ReLU,
    nn.GELU,
    nn.SiLU,
    nn.Tanh,
    nn.Sigmoid,
    nn.ELU,
    nn.SELU,
    nn.Mish,
    nn.PReLU,
    nn.Softplus,
]
LENGTH = 12


def per_position(product, shape):
    return Net(lambda m, x: product(x.mT, m.weight).mT, weight=torch.full(shape, torch.nan))


# Each maps [batch, a, LENGTH] to [batch, b, LENGTH].
LAYERS = [
    lambda a, b: nn.Conv1d(a, b, 1),
    lambda a, b: nn.Conv1d(a, b, 3, padding=1, bias=False),
    lambda a, b: nn.Conv1d(a, b, 3, padding=2, dilation=2, groups=2),
    lambda a, b: nn.ConvTranspose1d(a, b, 3, padding=1),
    lambda a, b: nn.Sequential(nn.ConvTranspose1d(a, b, 4, 2, 1, groups=2), nn.AvgPool1d(2)),
    lambda a, b: per_position(F.linear, (b, a)),
    lambda a, b: per_position(torch.matmul, (a, b)),
    lambda a, b: per_position(
        lambda x, w: torch.einsum("blhd,hod->blo", x.unflatten(-1, (2, -1)), w), (2, b, a // 2)
    ),
]
NORMS = [lambda width: nn.Identity(), nn.BatchNorm1d, lambda width: nn.GroupNorm(2, width)]


def along_time(module):
    return Net(lambda m, x: m.inner(x.mT).mT, inner=module)


@st.composite
def architectures(draw):
    def pick(choices):
        return draw(st.sampled_from(choices))

    def plain(inputs, outputs):
        return [pick(LAYERS)(inputs, outputs), pick(NORMS)(outputs), pick(ACTIVATIONS)()]

    width, blocks = 16, []
    for kind in draw(st.lists(st.sampled_from("pppprrrctl"), min_size=1, max_size=14)):
        other = pick([16, 24, 40])
        if kind == "p":
            blocks += plain(width, other)
            width = other
        elif kind == "r":
            blocks.append(Residual(pick(NORMS)(width), *plain(width, other), pick(LAYERS)(other, width)))
        elif kind == "c":
            blocks.append(
                Net(lambda m, x: torch.cat([x, m.new(x)], 1), new=nn.Sequential(*plain(width, other)))
            )
            width += other
        elif kind == "t":
            options = {"batch_first": True, "norm_first": draw(st.booleans())}
            blocks.append(along_time(nn.TransformerEncoderLayer(width, 2, other, 0.0, **options)))
        else:
            recurrent = pick([nn.LSTM, nn.GRU])(width, other, batch_first=True)
            blocks.append(along_time(Net(lambda m, x: m.cell(x)[0], cell=recurrent)))
            width = other
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(width * LENGTH, 10))


def measured_fans(layer, shape):
    """With weights of 1, the gradient of an output counts its inputs, and that of an input its outputs."""
    x = torch.ones(1, *shape, requires_grad=True)
    ones = {name: torch.ones_like(parameter) for name, parameter in layer.named_parameters()}
    output = torch.func.functional_call(layer, ones, x)
    (reach,) = torch.autograd.grad(output[0, 0, output.shape[-1] // 2], x, retain_graph=True)
    (spread,) = torch.autograd.grad(output.sum(), x)
    return reach.sum().item(), spread[0, 0, LENGTH // 2].item()


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(architectures())
def test_a_random_architecture_is_placed_whole_and_passes_the_check_up(model):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(32, 16, LENGTH, generator=generator), torch.randint(10, (32,), generator=generator)
    shapes = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv1d | nn.ConvTranspose1d) or (
            isinstance(module, Net) and hasattr(module, "weight")
        ):
            module.register_forward_pre_hook(
                lambda _, args, name=name: shapes.update({name: args[0].shape[1:]})
            )

    plan = gs.init(model, x, y, loss=F.cross_entropy, seed=0, overwrite=True)
    assert not plan.unknown
    gs.check(model, x, y, loss=F.cross_entropy).raise_for_errors()
    for name, shape in list(shapes.items()):
        entry = plan[f"{name}.weight"]
        assert (entry.fan_in, entry.fan_out) == pytest.approx(measured_fans(model.get_submodule(name), shape))
