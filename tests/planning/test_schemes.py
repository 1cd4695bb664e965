"""The textbook schemes, and the options that every scheme shares."""

import json
import math

import pytest
import torch
from torch import nn

import gainstage as gs
from tests.building import changed, mlp, rms, state

SCHEMES = ["auto", "matched", "he", "xavier", "lecun", "orthogonal"]
X = torch.randn(8, 200)


def two_layers(activation=nn.ReLU):
    return nn.Sequential(nn.Linear(200, 50), activation(), nn.Linear(50, 10))


@pytest.mark.parametrize(
    ("activation", "options", "std"),
    [
        (nn.ReLU, {"scheme": "he"}, 0.1),
        (nn.ReLU, {"scheme": "he", "mode": "fan_out"}, 0.2),
        (nn.ReLU, {"scheme": "matched"}, 0.1),
        (nn.ReLU, {"scheme": "xavier"}, math.sqrt(2) * 0.0894),
        (nn.ReLU, {"scheme": "lecun"}, 200**-0.5),
        (nn.ReLU, {"scheme": "orthogonal"}, 0.1),
        (lambda: nn.LeakyReLU(0.5), {"scheme": "matched"}, math.sqrt(2 / 1.25 / 200)),
        (nn.Identity, {"scheme": "xavier"}, 0.0894),
        (nn.Identity, {"scheme": "matched"}, 0.0894),
        (nn.Sigmoid, {"scheme": "matched"}, 0.0894),
        (nn.Tanh, {"scheme": "matched"}, 5 / 3 * 0.0894),
        (nn.SELU, {"scheme": "matched"}, 200**-0.5),
        (nn.SELU, {"scheme": "auto"}, 200**-0.5),
    ],
)
@pytest.mark.parametrize("distribution", [None, "uniform", "truncated_normal"])
def test_each_scheme_delivers_its_formula(activation, options, std, distribution):
    model = two_layers(activation)
    plan = gs.init(model, X, seed=0, distribution=distribution, **options)
    assert plan["0.weight"].std == pytest.approx(std, rel=1e-3)
    assert rms(model[0].weight) == pytest.approx(std, rel=0.03)
    assert not model[0].bias.any()


def test_he_uniform_reaches_its_bound():
    model = two_layers()
    gs.init(model, X, scheme="he", distribution="uniform")
    assert model[0].weight.abs().max().item() == pytest.approx(0.1732, abs=5e-4)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid(), nn.Tanh(), nn.LogSoftmax(1)])
def test_the_output_layer_gets_xavier_with_gain_one(last):
    entry = gs.plan(two_layers().append(last), X, scheme="matched")["2.weight"]
    assert (entry.role, entry.scheme, entry.std) == ("output", "xavier", pytest.approx(math.sqrt(2 / 60)))


def test_orthogonal_rows_have_the_length_of_the_gain():
    model = two_layers()
    gs.init(model, X, scheme="orthogonal")
    torch.testing.assert_close(model[0].weight @ model[0].weight.T, 2 * torch.eye(50), atol=1e-4, rtol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_positive_bias_goes_before_relu_alone(scheme):
    model = two_layers()
    gs.init(model, X, scheme=scheme, relu_bias=0.01)
    assert torch.equal(model[0].bias, torch.full((50,), 0.01))
    assert not model[2].bias.any()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_seeds_decide_everything_and_each_tensor_has_its_own_stream(scheme):
    first, second, third = mlp(6), mlp(6), mlp(6)
    for model, seed in ((first, 1), (second, 1), (third, 2)):
        torch.manual_seed(seed)
        gs.init(model, scheme=scheme)
    assert not changed(second, state(first))
    assert changed(third, state(first)) == {f"{index}.weight" for index in range(0, 11, 2)}
    assert abs(torch.corrcoef(torch.stack([first[2].weight.ravel(), first[4].weight.ravel()]))[0, 1]) < 0.15


def test_a_tensor_does_not_depend_on_which_others_are_written():
    whole, part = mlp(4), mlp(4)
    before = state(part)
    gs.init(whole, scheme="he", seed=3)
    plan = gs.init(part, scheme="he", seed=3, only=["2.*", "4.*"], skip="*.bias")
    assert changed(part, before) == set(plan) == {"2.weight", "4.weight"}
    assert set(plan.kept) == set(before) - set(plan)
    assert torch.equal(part[4].weight, whole[4].weight)


def test_overrides_take_schemes_numbers_constants_and_dicts():
    model = mlp(5)
    overrides = {
        "*": "lecun",
        "0.weight": 0.02,
        "2.weight": {"scheme": "xavier", "gain": 3, "distribution": "uniform"},
        "8.weight": "zeros",
        "8.bias": {"value": -2},
    }
    gs.init(model, overrides=overrides, seed=0)
    assert [rms(model[index].weight) for index in (0, 2, 4, 8)] == pytest.approx(
        [0.02, 3 / 8, 1 / 8, 0], rel=0.04
    )
    assert model[2].weight.abs().max() <= 3 / 8 * math.sqrt(3)
    assert (model[8].bias == -2).all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_plan_describes_what_is_written(scheme):
    model = mlp(8, nn.GELU, width=128)
    before = state(model)
    plan = gs.plan(model, scheme=scheme, seed=0)
    assert not changed(model, before)
    plan.apply(model)
    for name, parameter in model.named_parameters():
        assert rms(parameter) == pytest.approx(plan[name].std, rel=0.06)
    assert json.loads(json.dumps(plan.to_dict()))["parameters"]["0.weight"]["activation"] == "gelu"
    assert "gelu" in str(plan)
