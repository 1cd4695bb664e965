"""A scheme gives a variance; a distribution delivers it."""

import math
from typing import TypeAlias

import numpy as np

from gainstage.theory.choices import require_choice
from gainstage.theory.quadrature import Array
from gainstage.theory.schemes import require_std

Seed: TypeAlias = int | np.random.Generator | None

# The truncated normal is cut at this many standard deviations of the normal that it comes from.
CUT = 2.0
MASS_WITHIN_CUT = math.erf(CUT / math.sqrt(2))
TRUNCATED_STD = math.sqrt(1 - CUT * math.sqrt(2 / math.pi) * math.exp(-(CUT**2) / 2) / MASS_WITHIN_CUT)

_UNIT_BOUNDS = {"normal": math.inf, "uniform": math.sqrt(3), "truncated_normal": CUT / TRUNCATED_STD}
DISTRIBUTIONS = tuple(_UNIT_BOUNDS)


def bound(distribution: str, std: float = 1.0) -> float:
    """The largest magnitude that a distribution reaches when it delivers `std`.

    >>> round(bound("uniform", 0.1), 4), round(bound("truncated_normal", 0.1), 4)
    (0.1732, 0.2274)
    """
    require_choice("distribution", distribution, DISTRIBUTIONS)
    require_std(std)
    return _UNIT_BOUNDS[distribution] * std if std else 0.0


def sample(shape: tuple[int, ...], *, std: float, distribution: str = "normal", seed: Seed = None) -> Array:
    """Independent values of mean 0 and standard deviation `std`, whichever the distribution.

    >>> round(float(sample((500, 500), std=0.1, distribution="truncated_normal", seed=0).std()), 3)
    0.1
    """
    limit = bound(distribution, std)
    generator = np.random.default_rng(seed)
    if distribution == "uniform":
        return generator.uniform(-limit, limit, shape)
    values = generator.standard_normal(shape)
    if distribution == "normal":
        return std * values
    while (outside := np.abs(values) > CUT).any():
        values[outside] = generator.standard_normal(int(outside.sum()))
    return values * (std / TRUNCATED_STD)


def orthogonal(rows: int, columns: int, *, gain: float = 1.0, seed: Seed = None) -> Array:
    """A uniformly random [out, in] matrix with orthogonal rows or columns, of mean square gain² / in.

    QR alone is not uniform: the signs of R's diagonal must move into Q (Mezzadri 2007).

    >>> weight = orthogonal(3, 5, seed=0)
    >>> np.allclose(weight @ weight.T, np.eye(3))
    True
    """
    q, r = np.linalg.qr(sample((max(rows, columns), min(rows, columns)), std=1.0, seed=seed))
    tall: Array = q * np.copysign(gain * max(1.0, math.sqrt(rows / columns)), np.diagonal(r))
    return tall if rows >= columns else tall.T
