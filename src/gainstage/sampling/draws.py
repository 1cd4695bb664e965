"""Independent values into a shard, by the fastest route that its device and layout allow."""

import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import TypeAlias

import torch

from gainstage.sampling import cpu_kernel
from gainstage.sampling.shards import Shard
from gainstage.sampling.stream import LAWS, Rows
from gainstage.sampling.threads import run_each

Launch: TypeAlias = Callable[[torch.Tensor, Rows, int, float | None, float], None]

# Fewer values than this do not pay for waking a thread.
_GRAIN = 1 << 18
# The most values held in a temporary at once.
_STAGE_ON_CPU, _STAGE_ON_GPU = 1 << 20, 1 << 24


def draw(shard: Shard, key: int, std: float, distribution: str = "normal") -> None:
    """Write the stream's values at the positions of a shard that is not empty."""
    values, (factor, mass) = shard.values, LAWS[distribution]
    gpu = _gpu_launch(values.device) if values.is_cuda else None
    if (gpu or values.is_cpu) and _is_plain_memory(values):
        _launch(shard, gpu, key, mass, std * factor)
        return
    # Float64 has a wider range than the kernels' scale, so it is scaled afterwards.
    wide = values.dtype == torch.float64
    for piece in shard.pieces(_STAGE_ON_GPU if gpu else _STAGE_ON_CPU):
        stage = torch.empty(piece.values.shape, dtype=torch.float32, device=values.device if gpu else "cpu")
        _launch(piece._replace(values=stage), gpu, key, mass, factor if wide else std * factor)
        piece.values.copy_(stage)
        if wide:
            piece.values.mul_(std)


def _is_plain_memory(values: torch.Tensor) -> bool:
    # A subclass may keep its numbers elsewhere, or in another form.
    return (
        type(values) in (torch.Tensor, torch.nn.Parameter)
        and values.dtype in cpu_kernel.dtypes()
        and values.is_contiguous()
        and not values.is_neg()
    )


def _launch(shard: Shard, gpu: Launch | None, key: int, mass: float | None, scale: float) -> None:
    def fill(piece: Shard) -> None:
        for values, rows in piece.runs():
            (gpu or cpu_kernel.launch)(values, rows, key, mass, scale)

    count = shard.values.numel()
    if gpu or count < 2 * _GRAIN or (threads := torch.get_num_threads()) == 1:
        fill(shard)
        return
    # Compile here, not in every thread at once. Several pieces a thread even out a busy core.
    cpu_kernel.launch(shard.values, Rows(0, 0), key, mass, scale)
    run_each(fill, list(shard.pieces(max(_GRAIN, count // (4 * threads)))), threads)


@cache
def _gpu_launch(device: torch.device) -> Launch | None:
    """Triton's kernel, if it runs on this device and gives the CPU's values. It needs a C compiler."""
    if find_spec("triton") is None:
        return None
    try:
        from gainstage.sampling import cuda_kernel

        found, expected = (torch.empty(256, dtype=torch.float32, device=place) for place in (device, "cpu"))
        for launch, values in (cuda_kernel.launch, found), (cpu_kernel.launch, expected):
            launch(values, Rows(0, len(values)), 2**64 - 59, 1.0, 1.0)
        torch.testing.assert_close(found.cpu(), expected, rtol=1e-5, atol=1e-5)
    except Exception as failure:
        warnings.warn(f"Triton does not work on {device}, so the CPU draws for it: {failure}", stacklevel=2)
        return None
    return cuda_kernel.launch
