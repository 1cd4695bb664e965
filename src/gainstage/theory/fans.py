"""How many inputs feed one output, and how many outputs one input feeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gainstage.errors import GainstageError


class Fans(NamedTuple):
    """Terms in one forward sum, and in one backward sum. A stride can make them fractions."""

    fan_in: float
    fan_out: float


def dense_fans(
    shape: Sequence[int], *, in_axes: int | Sequence[int] = -1, out_axes: int | Sequence[int] = -2
) -> Fans:
    """The fans of a weight whose `in_axes` are contracted. Any other axis counts separate matrices.

    >>> dense_fans((50, 200))
    Fans(fan_in=200, fan_out=50)
    >>> dense_fans((8, 200, 50), in_axes=1, out_axes=2)  # eight experts, stored [in, out]
    Fans(fan_in=200, fan_out=50)
    """
    inward, outward = _as_tuple(in_axes), _as_tuple(out_axes)
    axes, rank = inward + outward, len(shape)
    if any(not -rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
        raise GainstageError(
            f"in_axes={in_axes} and out_axes={out_axes} must be different axes of the shape {tuple(shape)}."
        )
    return Fans(math.prod(shape[axis] for axis in inward), math.prod(shape[axis] for axis in outward))


def convolution_fans(
    in_channels: int,
    out_channels: int,
    kernel: int | Sequence[int],
    *,
    groups: int = 1,
    stride: int | Sequence[int] = 1,
    transposed: bool = False,
) -> Fans:
    """(C_in/groups)·∏k and (C_out/groups)·∏k. If transposed, an output meets only 1/∏stride of the taps.

    `kernel` has one size for each spatial axis. A single `stride` holds for all of them.

    >>> convolution_fans(16, 32, (3, 3), groups=4)
    Fans(fan_in=36, fan_out=72)
    >>> convolution_fans(16, 32, (4, 4), stride=2, transposed=True).fan_in
    64.0
    """
    sizes, strides = _as_tuple(kernel), _as_tuple(stride)
    if len(strides) == 1:
        strides *= len(sizes)
    if len(strides) != len(sizes) or min(sizes + strides, default=1) < 1:
        raise GainstageError(f"kernel={kernel} and stride={stride} need one positive size for each axis.")
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise GainstageError(f"groups={groups} must divide both {in_channels} and {out_channels} channels.")
    taps = math.prod(sizes)
    fan_in, fan_out = in_channels // groups * taps, out_channels // groups * taps
    return Fans(fan_in / math.prod(strides) if transposed else fan_in, fan_out)


def _as_tuple(sizes: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
