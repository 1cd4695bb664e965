import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import integrate, stats
from torch import nn

from gainstage import theory
from gainstage.api.gains import gain
from gainstage.errors import GainstageError


@pytest.mark.parametrize("name", sorted(set(theory.ACTIVATIONS) - {"linear", "identity"}))
def test_named_gains_match_scipy_on_torch_functions(name):
    function = getattr(F, name)

    def integrand(z):
        return function(torch.tensor(z, dtype=torch.float64)).item() ** 2 * stats.norm.pdf(z)

    mean_square, _ = integrate.quad(integrand, -10, 10, points=[-3, -1, 0, 1, 3, 6])
    assert gain(name) == pytest.approx(mean_square**-0.5, rel=1e-7)
    assert gain(function) == pytest.approx(gain(name), rel=1e-7)


@pytest.mark.parametrize(
    ("activation", "slope"),
    [
        ("linear", 1),
        (nn.ReLU(inplace=True), 0),
        (torch.relu_, 0),
        (nn.LeakyReLU(0.2), 0.2),
        (nn.PReLU().bfloat16(), 0.25),
        (nn.RReLU(0.1, 0.3), 0.2),
        (lambda x: x.clamp(min=0), 0),
        (lambda x: F.prelu(x, torch.tensor([0.5])), 0.5),
        (lambda z: np.where(z > 0, z, 0.3 * z), 0.3),
        (lambda z: np.maximum(z, 0, out=z), 0),
    ],
)
def test_rectifiers_have_hes_gain(activation, slope):
    assert gain(activation) == pytest.approx(math.sqrt(2 / (1 + slope**2)))


def test_a_slope_for_each_channel_is_averaged_and_the_module_left_alone():
    module = nn.PReLU(2)
    module.weight.data = torch.tensor([0.0, 1.0])
    assert gain(module) == pytest.approx(0.75**-0.5)
    assert module.training
    assert module.weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        ("rleu", "'relu'"),
        (3, "'relu'"),
        (nn.ReLU, r"gain\(ReLU\(\)\)"),
        (nn.Softmax(0), "Softmax"),
        (F.dropout, "dropout"),
        (np.sum, "one number"),
        (torch.log, "finite"),
        (lambda x: 0 * x, "not always zero"),
        (lambda x, y: x, "one argument"),
    ],
)
def test_what_has_no_gain_is_refused(activation, message):
    state = torch.get_rng_state()
    with pytest.raises(GainstageError, match=message):
        gain(activation)
    assert torch.equal(state, torch.get_rng_state())
