import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy import stats

from gainstage import theory
from gainstage.theory.activations import derivative


@pytest.mark.parametrize("activation", ["relu", "tanh", "linear"])
@pytest.mark.parametrize("scheme", [0.01, "xavier", "he"])
def test_twenty_simulated_layers_follow_the_prediction(activation, scheme):
    widths = [256] * 21
    predicted = theory.predict(widths, activation, scheme)
    measured = theory.simulate(widths, activation, scheme, batch=512)
    for depth, (expected, found) in enumerate(zip(predicted, measured, strict=True), start=1):
        # Under ReLU each layer of width n adds 5/n to the variance of log Var(z) (Hanin and Nica 2020).
        scatter = math.sqrt(5 / 256) if activation == "relu" else 0.012
        forwards, backwards = (2.5 * scatter * math.sqrt(layers) for layers in (depth, 21 - depth))
        assert abs(math.log(found.variance / expected.variance)) < forwards
        assert abs(math.log(found.std / expected.std)) < forwards
        assert abs(math.log(found.gradient_variance / expected.gradient_variance)) < backwards
        assert found.mean / found.std == pytest.approx(expected.mean / expected.std, abs=0.15)
        assert found.zero_fraction == pytest.approx(expected.zero_fraction, abs=0.08)
        assert found.saturated_fraction == pytest.approx(expected.saturated_fraction, abs=0.01)


@pytest.mark.parametrize(("activation", "growth"), [("gelu", 32), ("tanh", 3600), ("relu", 1)])
def test_unit_forward_variance_does_not_hold_the_gradient(activation, growth):
    gain = theory.gain(activation)
    # The layer's input is an activation's output, so z has unit variance before the gain restores it.
    (layer,) = theory.predict([64, 64], activation, "lecun")
    assert (gain**2 * layer.gradient_variance) ** (100 / 2) == pytest.approx(growth, rel=0.02)


def test_each_relu_layer_keeps_a_sixth_at_pytorchs_default():
    torch.manual_seed(0)
    std = torch.nn.Linear(1024, 1024).weight.std().item()
    assert std**2 == pytest.approx(1 / (3 * 1024), rel=0.01)
    for before, after in pairwise(theory.predict([1024] * 40, "relu", std)):
        assert after.variance / before.variance == pytest.approx(1 / 6, rel=0.01)
        assert before.gradient_variance / after.gradient_variance == pytest.approx(1 / 6, rel=0.01)


@pytest.mark.parametrize("run", [theory.predict, theory.simulate])
def test_the_mode_picks_the_direction_that_stays_level(run):
    first, last = run([64, 512, 128], "linear", "lecun")
    assert (last.variance, first.gradient_variance) == pytest.approx((1, 0.25), rel=0.05)
    first, last = run([64, 512, 128], "linear", "lecun", mode="fan_out")
    assert (last.variance, first.gradient_variance) == pytest.approx((0.5, 1), rel=0.05)


def test_orthogonal_layers_keep_the_norm_exactly():
    layers = theory.simulate([32] * 30, "linear", "orthogonal", batch=16)
    assert layers[-1].variance == pytest.approx(layers[0].variance, rel=1e-9)


def test_saturation_is_the_mass_beyond_the_flat_ends():
    (layer,) = theory.predict([100, 1], "tanh", 0.3)
    assert layer.saturated_fraction == pytest.approx(2 * stats.norm.sf(math.atanh(0.99) / 3), abs=0.01)
    assert theory.predict([100, 1], "gelu", 0.3)[0].saturated_fraction == 0


@pytest.mark.parametrize("name", ["relu", "sigmoid", "tanh", "gelu", "softplus", "selu"])
@pytest.mark.parametrize("scale", [1e-30, 1e-8, 1, 1e20])
def test_slopes_match_autograd_at_any_scale(name, scale):
    z = torch.tensor([-2.5, -0.3, 0.1, 4.0], dtype=torch.float64).mul(scale).requires_grad_()
    getattr(torch.nn.functional, name)(z).sum().backward()
    slopes = derivative(theory.ACTIVATIONS[name])(z.detach().numpy())
    np.testing.assert_allclose(slopes, z.grad, atol=1e-5)
