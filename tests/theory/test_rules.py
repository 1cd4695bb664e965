import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from gainstage import theory
from gainstage.errors import GainstageError
from gainstage.theory.distributions import TRUNCATED_STD


def test_importing_theory_leaves_torch_out():
    code = "import sys, gainstage.theory; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_layer_of_200_inputs_and_50_outputs():
    fans = theory.dense_fans(nn.Linear(200, 50).weight.shape)
    he = math.sqrt(theory.variance("he", *fans))
    assert he == pytest.approx(0.1)
    assert theory.bound("uniform", he) == pytest.approx(0.1732, abs=5e-5)
    assert math.sqrt(theory.variance("xavier", *fans)) == pytest.approx(0.0894, abs=5e-5)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(1, 10**5), st.integers(1, 10**5), st.floats(0, 1), st.floats(0.1, 5))
def test_schemes_match_their_papers(fan_in, fan_out, slope, gain):
    def variance(scheme, **options):
        return pytest.approx(theory.variance(scheme, fan_in, fan_out, **options))

    assert variance("he", slope=slope) == 2 / ((1 + slope**2) * fan_in)
    assert variance("he", slope=slope, mode="fan_out") == 2 / ((1 + slope**2) * fan_out)
    assert variance("he", gain=gain, mode="fan_avg") == variance("xavier", gain=gain).expected
    assert variance("xavier", gain=gain) == gain**2 * 2 / (fan_in + fan_out)
    assert variance("lecun", gain=gain) == 1 / fan_in
    assert variance("orthogonal", gain=gain) == gain**2 / fan_in
    assert variance(gain) == gain**2


@pytest.mark.parametrize(
    ("kind", "kernel", "options"),
    [
        (nn.Conv1d, (5,), {}),
        (nn.Conv2d, (3, 2), {"groups": 2, "stride": 2}),
        (nn.Conv3d, (3, 3, 3), {"groups": 4}),
        (nn.ConvTranspose1d, (3,), {"stride": 2}),
        (nn.ConvTranspose2d, (4, 4), {"stride": 2, "groups": 2}),
        (nn.ConvTranspose2d, (4, 3), {"stride": (2, 3)}),
    ],
)
def test_fan_in_counts_the_terms_of_a_real_convolution(kind, kernel, options):
    layer = kind(4, 8, kernel, bias=False, **options)
    nn.init.ones_(layer.weight)
    terms = layer(torch.ones(1, 4, *[24] * len(kernel)))
    interior = terms[(0, slice(None), *[slice(4, 10)] * len(kernel))]
    fans = theory.convolution_fans(4, 8, kernel, transposed=layer.transposed, **options)
    assert fans.fan_in == pytest.approx(interior.mean().item())
    assert fans.fan_out == 8 / layer.groups * math.prod(kernel)


def test_fans_follow_the_contracted_axes():
    assert theory.dense_fans((200, 50), in_axes=0, out_axes=1) == (200, 50)
    assert theory.dense_fans((3, 8, 16, 64), in_axes=(1, 2), out_axes=-1) == (128, 64)


def test_truncation_narrows_a_normal_as_scipy_says():
    assert pytest.approx(0.87962566, abs=1e-8) == TRUNCATED_STD
    assert stats.truncnorm(-2, 2).std() == pytest.approx(TRUNCATED_STD)


@pytest.mark.parametrize(
    ("distribution", "truth"),
    [
        ("normal", stats.norm(0, 0.3)),
        ("uniform", stats.uniform(-0.3 * 3**0.5, 0.6 * 3**0.5)),
        ("truncated_normal", stats.truncnorm(-2, 2, scale=0.3 / 0.87962566)),
    ],
)
def test_each_distribution_delivers_the_std_asked(distribution, truth):
    values = theory.sample((100_000,), std=0.3, distribution=distribution, seed=0)
    assert values.std() == pytest.approx(0.3, rel=0.01)
    assert stats.kstest(values, truth.cdf).pvalue > 0.01
    assert theory.bound(distribution, 0.3) == pytest.approx(truth.support()[1])


@pytest.mark.parametrize(("rows", "columns"), [(8, 8), (4, 16), (16, 4)])
def test_orthogonal_is_widened_when_it_fans_out(rows, columns):
    weight = theory.orthogonal(rows, columns, gain=2, seed=0)
    assert np.linalg.svdvals(weight) == pytest.approx(2 * max(1, math.sqrt(rows / columns)))
    assert np.mean(weight**2) == pytest.approx(theory.variance("orthogonal", columns, rows, gain=2))


def test_orthogonal_is_uniform():
    # One coordinate of a uniform point on the sphere in three dimensions is uniform.
    corners = [theory.orthogonal(3, 3, seed=seed)[0, 0] for seed in range(500)]
    assert stats.kstest(corners, stats.uniform(-1, 2).cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.variance("kaiming", 4, 4), "'he'"),
        (lambda: theory.variance("he", 4, 4, mode="in"), "'fan_in'"),
        (lambda: theory.variance("he", 0, 4), "positive"),
        (lambda: theory.variance("he", 4, 4, gain=1, slope=0), "not both"),
        (lambda: theory.variance(-1, 4, 4), "std must"),
        (lambda: theory.dense_fans((4,)), "different axes"),
        (lambda: theory.dense_fans((4, 4), in_axes=0), "different axes"),
        (lambda: theory.convolution_fans(4, 6, 3, groups=4), "must divide"),
        (lambda: theory.convolution_fans(4, 4, (3, 3), stride=(1, 1, 1)), "each axis"),
        (lambda: theory.sample((4,), std=1, distribution="gaussian"), "'normal'"),
        (lambda: theory.predict([4]), "widths"),
        (lambda: theory.simulate([4, 4], batch=0), "batch"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(GainstageError, match=message):
        call()
