"""One formula, Var(W) = gain² / fan, of which every scheme is a preset."""

import math
from typing import NamedTuple

from gainstage.errors import GainstageError
from gainstage.theory.choices import require_choice


class Scheme(NamedTuple):
    """A scheme's usual fan and gain, and whether it heeds another gain."""

    mode: str
    gain: float
    takes_gain: bool = True


SCHEMES = {
    "he": Scheme("fan_in", math.sqrt(2)),
    "xavier": Scheme("fan_avg", 1.0),
    "lecun": Scheme("fan_in", 1.0, takes_gain=False),
    "orthogonal": Scheme("fan_in", 1.0),
}

# The share of fan_in in each mode's fan. The rest is fan_out.
MODES = {"fan_in": 1.0, "fan_out": 0.0, "fan_avg": 0.5}


def variance(
    scheme: str | float,
    fan_in: float,
    fan_out: float,
    *,
    gain: float | None = None,
    slope: float | None = None,
    mode: str | None = None,
) -> float:
    """The variance of one weight, gain² / fan. A number in place of a scheme is a fixed std.

    - "he": 2 / ((1 + slope²) · fan_in) (He et al. 2015). A `slope` says gain² = 2 / (1 + slope²).
    - "xavier": gain² · 2 / (fan_in + fan_out) (Glorot and Bengio 2010).
    - "lecun": 1 / fan_in, whatever the gain (LeCun et al. 1998).
    - "orthogonal": gain² / fan_in, as the mean square of the entries (Saxe et al. 2014).

    >>> round(variance("he", 200, 50) ** 0.5, 4), round(variance("xavier", 200, 50) ** 0.5, 4)
    (0.1, 0.0894)
    """
    if isinstance(scheme, int | float):
        require_std(scheme)
        return float(scheme) ** 2
    require_choice("scheme", scheme, SCHEMES)
    preset = SCHEMES[scheme]
    if slope is not None:
        if gain is not None:
            raise GainstageError("slope= is another way to give the gain. Pass gain= or slope=, not both.")
        gain = math.sqrt(2 / (1 + slope**2))
    if gain is None or not preset.takes_gain:
        gain = preset.gain
    return gain**2 / _fan(preset.mode if mode is None else mode, fan_in, fan_out)


def require_std(std: float) -> None:
    """Raise unless `std` can be a standard deviation."""
    if not 0 <= std < math.inf:
        raise GainstageError(f"std must be a finite number, 0 or more, such as std=0.02; got {std!r}.")


def _fan(mode: str, fan_in: float, fan_out: float) -> float:
    require_choice("mode", mode, MODES)
    fan = MODES[mode] * fan_in + (1 - MODES[mode]) * fan_out
    if not fan > 0 or min(fan_in, fan_out) < 0:
        raise GainstageError(f"Fans must be positive; got fan_in={fan_in} and fan_out={fan_out}.")
    return fan
