"""One pass over the graph, deciding each parameter as the signal reaches it."""

from collections.abc import Mapping
from typing import NamedTuple

from gainstage.anatomy import Flow, Layer, Moments
from gainstage.graph import Parameter, Recurrent
from gainstage.planning.auto import Auto
from gainstage.planning.entries import Entry
from gainstage.planning.ledger import Ledger
from gainstage.planning.mirrors import Chains
from gainstage.planning.recurrent import recurrent_entries
from gainstage.planning.ties import Correction
from gainstage.planning.vectors import entry_by_use
from gainstage.planning.weights import Weights

# What is left of the values' spread once attention has averaged them.
_AFTER_AVERAGING = 0.3


class Pass(NamedTuple):
    """The entries, the signal expected of them, and the mean square that calibration aims each layer at."""

    entries: dict[str, Entry]
    flow: Flow
    wanted: dict[Layer, float]


def plan_once(ledger: Ledger, inputs: Mapping[str, Moments], chains: Chains, correction: Correction) -> Pass:
    anatomy, graph = ledger.anatomy, ledger.anatomy.graph
    flow = Flow(graph, anatomy.layers, ledger.moments, inputs, planning=True, mirrored=chains.readers)
    biased = {layer for layer, (name, _) in anatomy.biases.items() if name not in ledger.fixed}
    weights = Weights(ledger, flow, Auto(anatomy, flow, chains, biased, correction.growth))
    factors = {at.mix.id: _AFTER_AVERAGING for at in anatomy.attentions if at.mix.id in anatomy.enclosing}

    for node in graph:
        if isinstance(node.op, Parameter) and ledger.is_open(node.op.name):
            if entry := entry_by_use(ledger, flow, node.op.name, correction):
                ledger.record(node.op.name, entry)
        elif isinstance(node.op, Recurrent):
            for weight, entry in recurrent_entries(graph, flow, node, node.op, ledger.options.style_of):
                if ledger.is_open(weight.name):
                    ledger.record_weight(weight, entry)
        elif layer := anatomy.layers.get(node.id):
            factors.update(weights.decide(layer))
            if node.id in anatomy.branch_ends and (received := flow.received(layer)) > 1:
                # Theory overrates what comes out of a long recurrence. The stream must not rest on that.
                factors[node.id] = received**-0.5
        flow.advance(node)
        if node.id in factors:
            flow.moments[node.id] = flow[node].scaled(factors[node.id])
    weights.finish()
    return Pass(ledger.entries, flow, {layer: weights.wanted(layer) for layer in anatomy.layers.values()})
