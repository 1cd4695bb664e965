"""Isometric starts for plain chains.

If a layer's units come in pairs z and −z, the next can read f(z) − f(−z), which for the ReLU family is z
again. With orthogonal weights between the pairs, any depth starts as one linear isometry (Balduzzi et al.
2017). An odd function such as tanh needs no pairs. Convolutions use their centre tap (Xiao et al. 2018).
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from gainstage.anatomy import Anatomy, Layer
from gainstage.anatomy.units import Labels, joined, moved, numbered
from gainstage.anatomy.walks import is_affine
from gainstage.graph import Concat, Convolution, Gather, Move, Node, Norm, Pointwise, Reduce
from gainstage.planning.fills import Orthogonal
from gainstage.theory.curves import Curve

# With fewer activations in a row, independent draws lose nothing.
_SHALLOWEST = 4
# The label of a concatenated unit that belongs to no pair of the layer being followed.
_FOREIGN = np.iinfo(np.int64).max


@dataclass
class Chains:
    """By layer: its structure, the depth of its chain, or why it could have no structure.

    `readers` are the weights that take the difference of each pair, and `paired` the layers that make pairs.
    """

    structures: dict[Layer, Orthogonal] = field(default_factory=dict)
    depths: dict[Layer, int] = field(default_factory=dict)
    obstacles: dict[Layer, str] = field(default_factory=dict)
    readers: set[str] = field(default_factory=set)
    paired: set[Layer] = field(default_factory=set)


def find_chains(anatomy: Anatomy, is_free: Callable[[str], bool]) -> Chains:
    """`is_free` says whether a parameter is this scheme's to decide."""
    chains = Chains(depths=_depths(anatomy))
    deep = [layer for layer, depth in chains.depths.items() if depth >= _SHALLOWEST]
    for layer in deep:
        if obstacle := _own_obstacle(anatomy, layer, is_free):
            chains.obstacles[layer] = obstacle
    able = set(deep) - set(chains.obstacles)

    read: dict[Layer, Labels] = {}
    start = 1
    for layer in (layer for layer in deep if layer in able):
        curve = anatomy.outlets[layer][0].activation
        if curve is None or not needs_pairs(curve) or anatomy.outlets[layer][0].role == "output":
            continue
        labels = _paired_up(layer.width, _groups(layer)).reshape(
            numbered(layer.node.shape, layer.unit_axes).shape
        )
        walk = _Walk(anatomy, able, is_free)
        if obstacle := walk.obstacle(layer, labels + np.sign(labels) * start):
            chains.obstacles[layer] = obstacle
        else:
            chains.paired.add(layer)
            for reader, seen in walk.read.items():
                read[reader] = np.where(seen == _FOREIGN, read.get(reader, seen), seen)
            start += layer.width

    for layer in (layer for layer in deep if layer in able):
        columns = read.get(layer)
        if columns is not None:
            chains.readers.add(layer.weights[0].name)
        if columns is not None or layer not in chains.obstacles:
            chains.structures[layer] = _structure(layer, columns, layer in chains.paired)
    return chains


def needs_pairs(curve: Curve) -> bool:
    """Pairs cancel the even part, at the cost of half the width. For tanh or ELU that gains too little."""
    odd = curve.odd_part
    even = abs(curve.at(0.1) + curve.at(-0.1))
    return even > 3 * abs(odd.at(0.1) - 100 * odd.at(0.001))


def _depths(anatomy: Anatomy) -> dict[Layer, int]:
    """For each layer off the residual branches, the most activations on a way through it with no skip."""
    graph = anatomy.graph
    nodes = [
        node for node in graph
        if not node.static and node.id not in anatomy.enclosing and node.id not in anatomy.residuals
    ]  # fmt: skip
    counts = {
        outlet.sink.node.id
        for outlets in anatomy.outlets.values()
        for outlet in outlets
        if outlet.activation and outlet.role == "hidden"
    }
    before: dict[int, int] = {}
    after: dict[int, int] = {}
    for node in nodes:
        before[node.id] = (node.id in counts) + max((before.get(at, 0) for at in node.inputs), default=0)
    for node in reversed(nodes):
        later = (after[at.id] + (at.id in counts) for at in graph.consumers(node) if at.id in after)
        after[node.id] = max(later, default=0)
    return {layer: before[at] + after[at] for at, layer in anatomy.layers.items() if at in before}


def _groups(layer: Layer) -> int:
    return layer.node.op.groups if isinstance(layer.node.op, Convolution) else 1


def _own_obstacle(anatomy: Anatomy, layer: Layer, is_free: Callable[[str], bool]) -> str | None:
    weight, outlets = layer.weights[0], anatomy.outlets[layer]
    if not is_free(weight.name) or anatomy.uses[weight.name]:
        return "its values are not this scheme's to choose"
    if len(anatomy.applied[weight.name]) > 1:
        return "it is used more than once"
    if len(layer.weights) > 1 or not (weight.whole and weight.in_axes and weight.out_axes):
        return "it is not a plain matrix"
    if len(outlets) > 1 or outlets[0].role not in ("hidden", "output"):
        return "it does not feed one plain activation"
    if (
        (curve := outlets[0].activation)
        and outlets[0].role == "hidden"
        and (curve.periodic or not curve.linear_reach)
    ):
        return f"{curve.name} has no linear part to pass on"
    op = layer.node.op
    if isinstance(op, Convolution) and op.groups > 1 and (op.transposed or layer.input_width < 2 * op.groups):
        return "its groups are too narrow to hold pairs"
    return None


def _paired_up(width: int, groups: int) -> Labels:
    """1, −1, 2, −2, … Neighbours pair up, so that groups keep their pairs. An odd unit out gets 0."""
    each = width // groups
    labels = np.zeros((groups, each), dtype=np.int64)
    first = np.arange(1, groups * (each // 2) + 1).reshape(groups, each // 2)
    labels[:, : each - each % 2 : 2], labels[:, 1::2] = first, -first
    return labels.ravel()


class _Walk:
    """Follows one layer's pairs to the layers that read them."""

    def __init__(self, anatomy: Anatomy, able: set[Layer], is_free: Callable[[str], bool]) -> None:
        self._anatomy, self._able, self._is_free = anatomy, able, is_free
        self.read: dict[Layer, Labels] = {}

    def obstacle(self, layer: Layer, labels: Labels) -> str | None:
        graph = self._anatomy.graph
        if np.count_nonzero(labels) < 8:
            return "it is too narrow to spend half its units on pairs"
        waiting = [(layer.node, labels, False)]
        for node, labels, activated in waiting:
            for consumer in graph.consumers(node):
                if (reader := self._anatomy.layers.get(consumer.id)) is not None:
                    if reader not in self._able or not _reads_pairs(reader, labels):
                        return "a layer that reads it cannot take its units in pairs"
                    self.read[reader] = _on_inputs(reader, labels)
                    continue
                bends = isinstance(consumer.op, Pointwise) and consumer.op.curve.slope is None
                carried = None if bends and activated else self._carry(labels, node, consumer)
                if carried is None:
                    return f"`{consumer.call}` would not keep its units in pairs"
                waiting.append((consumer, carried, activated or bends))
        return None

    def _carry(self, labels: Labels, source: Node, node: Node) -> Labels | None:
        graph = self._anatomy.graph
        axes = {axis - labels.ndim for axis, size in enumerate(labels.shape) if size > 1}
        match node.op:
            case Move():
                return moved(labels, node, source.shape)
            case Concat(axis):
                parts = graph.inputs(node)
                if axis not in axes:
                    return None
                blank = [labels if part is source else np.array(_FOREIGN) for part in parts]
                return joined(blank, [part.shape for part in parts], axis)
            case Gather(intact):
                return labels if axes <= intact and len(node.shape) == len(source.shape) else None
            case Reduce(statistic, reduced):
                return labels if statistic in ("mean", "max", "sum") and not axes & set(reduced) else None
            case Norm() | Pointwise():
                return labels
        learned = [
            name for side in graph.inputs(node) if side.static for name in graph.parameters_behind(side)
        ]
        return labels if is_affine(graph, node) and all(map(self._is_free, learned)) else None


def _on_inputs(layer: Layer, labels: Labels) -> Labels:
    """One label for each input unit of a layer, in the order of its weight's columns."""
    spread = np.broadcast_to(
        labels, np.broadcast_shapes(labels.shape, numbered(layer.signal.shape, layer.input_axes).shape)
    )
    return np.moveaxis(spread, layer.input_axes, range(len(layer.input_axes))).ravel()


def _reads_pairs(layer: Layer, labels: Labels) -> bool:
    axes = {axis - labels.ndim for axis, size in enumerate(labels.shape) if size > 1}
    if not axes <= set(layer.input_axes):
        return False
    groups = [_renumbered(group) for group in _on_inputs(layer, labels).reshape(_groups(layer), -1)]
    own = groups[0][_on_inputs(layer, labels)[: len(groups[0])] != _FOREIGN]
    return own.sum() == 0 and all(np.array_equal(group, groups[0]) for group in groups)


def _renumbered(labels: Labels) -> Labels:
    """Pairs numbered from 1. Flattening repeats a label for each position, and each is a pair of its own."""
    order = np.argsort(labels, kind="stable")
    ranked = labels[order]
    repeat = np.empty_like(labels)
    repeat[order] = np.arange(len(labels)) - np.searchsorted(ranked, ranked)
    identity = np.where(labels == _FOREIGN, -1 - repeat, np.abs(labels) * len(labels) + repeat)
    numbers = np.unique(identity[labels != 0], return_inverse=True)[1] + 1
    renumbered = np.zeros_like(labels)
    renumbered[labels != 0] = numbers * np.sign(labels[labels != 0])
    return renumbered


def _structure(layer: Layer, read: Labels | None, paired: bool) -> Orthogonal:
    weight, groups = layer.weights[0], _groups(layer)
    assert weight.in_axes
    assert weight.out_axes
    rows = _paired_up(layer.width // groups, 1) if paired else None
    each = layer.input_width // groups
    columns = np.arange(1, each + 1) if read is None else _renumbered(read[:each])
    if isinstance(layer.node.op, Convolution):
        outputs = layer.width // groups // (1 + paired)
        taps = _taps(layer, layer.node.op, room=outputs / columns.max())
        spread = np.abs(columns)[:, None] + (taps - 1) * columns.max()
        columns = (spread * np.sign(columns)[:, None] * (taps > 0)).ravel()
    plain = np.array_equal(columns, np.arange(1, len(columns) + 1))
    return Orthogonal(
        0.0,
        weight.out_axes,
        weight.in_axes,
        groups,
        None if rows is None else tuple(rows.tolist()),
        None if plain else tuple(columns.tolist()),
    )


def _taps(layer: Layer, op: Convolution, room: float) -> Labels:
    """A number for each tap of the kernel: 0 if it stays empty, and the same for taps that share a matrix."""
    kernel = layer.operand.shape[2:]
    padded = layer.signal.op.padding if isinstance(layer.signal.op, Gather) else ()
    padding = np.add(op.padding, ((0,) * len(kernel) + padded)[-len(kernel) :])
    first = np.minimum(padding // op.dilation, np.maximum(np.subtract(kernel, op.stride), 0))
    windows = [
        range(start, min(start + step, size))
        for start, step, size in zip(first, op.stride, kernel, strict=True)
    ]
    # An unpadded kernel needs every tap to reach the border, and a widening one has room for them all.
    sizes = zip(layer.node.shape[::-1], layer.signal.shape[::-1], op.stride[::-1], strict=False)
    if (
        whole := any(made > given * step for made, given, step in sizes)
        if op.transposed
        else not padding.any() or room >= 2
    ):
        windows = [range(size) for size in kernel]
    taps = np.zeros(kernel, dtype=np.int64)
    for number, tap in enumerate(product(*windows), start=1):
        taps[tap] = 1 if op.transposed and not whole else number
    return taps.ravel()
