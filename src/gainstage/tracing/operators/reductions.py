"""Sums, means, maxima and pooling."""

import math
from collections.abc import Sequence

from torch import Tensor

from gainstage.graph import Node, Reduce, Statistic
from gainstage.tracing.builder import Builder
from gainstage.tracing.calls import Call, negative_axes
from gainstage.tracing.operators.elementwise import elementwise
from gainstage.tracing.operators.table import lowers

_STATISTICS: dict[str, tuple[Statistic, ...]] = {
    "mean": ("mean",), "nanmean": ("mean",), "median": ("mean",), "sum": ("sum",), "nansum": ("sum",),
    "max": ("max",), "amax": ("max",), "min": ("max",), "amin": ("max",), "logsumexp": ("max",),
    "var": ("variance",), "std": ("std",), "var_mean": ("variance", "mean"), "std_mean": ("std", "mean"),
    "norm": ("length",), "vector_norm": ("length",),
}  # fmt: skip


@lowers(" ".join(_STATISTICS))
def reduce(graph: Builder, call: Call) -> Node | Sequence[Node] | None:
    statistics = _STATISTICS[call.name]
    along = call.get(2 if statistics == ("length",) else 1, "dim", "axis", "other")
    if isinstance(along, Tensor):
        return elementwise(graph, call)
    source = graph.node(call.first)
    rank = len(source.shape)
    axes = negative_axes(None if isinstance(along, bool) else along, rank)
    count = math.prod(source.shape[axis] for axis in axes)
    kept = tuple(1 if axis - rank in axes else size for axis, size in enumerate(source.shape))
    reduced = [graph.add(Reduce(statistic, axes, count), (source,), kept) for statistic in statistics]
    return [graph.reshape(node, call.shape) for node in reduced]


@lowers("cumsum")
def running_sum(graph: Builder, call: Call) -> Node:
    axes = negative_axes(call.get(1, "dim", "axis"), len(call.shape))
    count = (math.prod(call.shape[axis] for axis in axes) + 1) / 2
    return graph.add(Reduce("sum", axes, count), (graph.node(call.first),), call.shape)


_POOLS = [
    f"{kind}_pool{rank}d{suffix}"
    for kind in ("avg", "max", "lp", "adaptive_avg", "adaptive_max", "fractional_max")
    for rank in (1, 2, 3)
    for suffix in ("", "_with_indices")
]


@lowers(" ".join(_POOLS))
def pool(graph: Builder, call: Call) -> Node:
    source, shape = graph.node(call.first), call.shape
    rank = int(call.name.partition("_pool")[2][0])
    if call.name.startswith(("adaptive", "lp")):
        count = math.prod(source.shape) / max(math.prod(shape), 1)
    else:
        window = call.get(1, "kernel_size")
        count = window**rank if isinstance(window, int) else math.prod(window)
    op = Reduce("mean" if "avg" in call.name else "max", tuple(range(-rank, 0)), max(count, 1))
    return graph.add(op, (source,), shape)
