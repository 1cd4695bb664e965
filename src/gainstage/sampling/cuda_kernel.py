"""The stream as one fused pass on a GPU. It agrees with the CPU's to rounding."""

# Triton reads annotations as its own types, and is installed only beside a GPU.
# mypy: ignore-errors

import torch
import triton
import triton.language as tl

from gainstage.sampling import stream

_TILES = tl.constexpr(32)
_TILE = tl.constexpr(stream.TILE)
_LANES = tl.constexpr(stream.LANES)
_ROUNDS = tl.constexpr(stream.ROUNDS)
_CENTRE = tl.constexpr(stream.CENTRE)
_QUANTILE = tl.constexpr(stream.QUANTILE)
_TERMS = tl.constexpr(len(stream.QUANTILE))


def launch(values: torch.Tensor, rows: stream.Rows, key: int, mass: float | None, scale: float) -> None:
    """Write the stream's `rows` into the contiguous `values`."""
    # A row may begin anywhere in its first tile.
    blocks = triton.cdiv(rows.length + stream.TILE - 1, _TILES.value * stream.TILE)
    with torch.cuda.device_of(values):
        draw[(rows.height * blocks,)](values, rows.start, rows.length, rows.step, blocks, key, scale, mass)


@triton.jit(do_not_specialize=["blocks", "key"])
def draw(values, start, length, step, blocks, key: tl.uint64, scale, mass: tl.constexpr):
    row = (tl.program_id(0) // blocks).to(tl.int64)
    first = start + row * step
    tile = first // _TILE + (tl.program_id(0) % blocks).to(tl.int64) * _TILES + tl.arange(0, _TILES)[:, None]
    lane = tl.arange(0, _LANES)[None, :]
    counter = tile * _LANES + lane
    low, high = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    words = tl.philox(key, low, high, low * 0, low * 0, _ROUNDS)
    for word in tl.static_range(4):
        column = tile * _TILE - first + word * _LANES + lane
        drawn = _unit_values(words[word], mass) * scale
        tl.store(values + row * length + column, drawn, mask=(column >= 0) & (column < length))


@triton.jit
def _unit_values(words, mass: tl.constexpr):
    x = (words | 1).to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-31
    if mass is not None:
        x *= mass
        if mass < 1:
            tail = 1 - tl.abs(x)
        else:
            tail = tl.abs(((words | 1) ^ 0x80000000).to(tl.int32, bitcast=True).to(tl.float32)) * 2.0**-31
        depth = tl.sqrt(tl.abs(tl.log2(tail * (2 - tail)))) - _CENTRE
        total = depth * _QUANTILE[0] + _QUANTILE[1]
        for term in tl.static_range(2, _TERMS):
            total = total * depth + _QUANTILE[term]
        x *= total
    return x
