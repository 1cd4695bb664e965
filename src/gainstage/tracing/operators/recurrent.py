"""Torch's fused recurrent layers and cells."""

from typing import Any

from torch import Tensor

from gainstage.graph import Cell, Gather, Node, Recurrent
from gainstage.tracing.builder import Builder
from gainstage.tracing.calls import Call, tensors_in
from gainstage.tracing.operators.table import lowers


def _nodes(graph: Builder, call: Call, weights: list[Node], cells: list[Cell], state: Any) -> list[Node]:
    kind: Any = call.name.removesuffix("_cell")
    inputs = [graph.node(call.first), *map(graph.node, tensors_in(state)), *weights]
    output = graph.add(Recurrent(kind, tuple(cells)), inputs, call.shape)
    states = list(tensors_in(call.result))[1:]
    return [output, *(graph.add(Gather(frozenset()), (output,), tuple(part.shape)) for part in states)]


@lowers("lstm gru rnn_tanh rnn_relu")
def layers(graph: Builder, call: Call) -> list[Node]:
    # A packed sequence puts its batch sizes second.
    packed = isinstance(call.args[1], Tensor) and not call.args[1].is_floating_point()
    state, tensors, has_biases, depth, _, _, bidirectional = call.args[1 + packed : 8 + packed]
    weights = [graph.node(tensor) for tensor in tensors]
    directions = 1 + bidirectional
    each = len(weights) // (depth * directions)
    cells = []
    for position in range(depth * directions):
        ids = [weight.id for weight in weights[position * each : (position + 1) * each]]
        biases = tuple(ids[2:4]) if has_biases else ()
        cells.append(Cell(position // directions, ids[0], ids[1], biases, ids[-1] if each % 2 else None))
    return _nodes(graph, call, weights, cells, state)


@lowers("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def cell(graph: Builder, call: Call) -> list[Node]:
    weights = [graph.node(tensor) for tensor in tensors_in(call.args[2:])]
    first, second, *biases = (weight.id for weight in weights)
    return _nodes(graph, call, weights, [Cell(0, first, second, tuple(biases), None)], call.args[1])
