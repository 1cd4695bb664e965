"""Values that someone chose on purpose, and that a start must leave alone."""

import math
from collections.abc import Mapping

from gainstage.anatomy import Anatomy, Layer, Use
from gainstage.anatomy.walks import affine_run, before_affine
from gainstage.graph import Add, Pointwise
from gainstage.planning.values import Values

_OWN_SCALE = {
    "scale": "a learned scale, whose size is the architecture's choice",
    "slope": "an activation's slope",
    "function argument": "enters through a function, so its values are the architecture's choice",
}


class Keeper:
    def __init__(self, anatomy: Anatomy, values: Mapping[str, Values]) -> None:
        self._anatomy = anatomy
        self._values = values
        drawn = [
            not (values[name].constant or values[name].garbage) for name in anatomy.applied if name in values
        ]
        # In a model that was never given a start, or one constant throughout, no value was chosen.
        self._started = 3 * sum(drawn) > len(drawn) or not drawn

    def reason(self, name: str) -> str | None:
        """Why the parameter is to be kept, if it is."""
        uses, layers = self._anatomy.uses.get(name, []), self._anatomy.applied.get(name, [])
        values = self._values.get(name)
        if uses and not layers and all(use.role in _OWN_SCALE for use in uses):
            return None if values and values.garbage else _OWN_SCALE[uses[0].role]
        if values is None or values.garbage or not self._started:
            return None
        if layers:
            deliberate = values.zero and not uses and all(map(self._may_start_at_zero, layers))
            return "starts at zero on purpose, and learns from there" if deliberate else None
        return self._reason_for_use(uses[0], values) if uses else None

    def _may_start_at_zero(self, layer: Layer) -> bool:
        if any(
            o.role in ("branch end", "adapter out", "modulation", "output")
            for o in self._anatomy.outlets[layer]
        ):
            return True
        graph = self._anatomy.graph
        after = graph.consumers(affine_run(graph, layer.node)[-1])
        # As with a zero convolution beside a trunk: the other side of the sum keeps the signal alive.
        sides = [side for total in after if isinstance(total.op, Add) for side in graph.signals(total)]
        return sum(not self._is_zero(before_affine(graph, side).id) for side in sides) > 0 and len(sides) > 1

    def _is_zero(self, node: int) -> bool:
        layer = self._anatomy.layers.get(node)
        values = layer and self._values.get(layer.weights[0].name)
        return bool(values and values.zero)

    def _reason_for_use(self, use: Use, values: Values) -> str | None:
        if use.role == "norm gain" and use.node.id in self._anatomy.branch_ends:
            faint = values.constant and abs(use.offset + use.factor * values.mean) < 0.02
            return "switches its branch off on purpose" if faint else None
        if use.role in ("embedding", "position", "attention bias") and values.designed:
            return "a table that follows a formula"
        if use.role == "bias" and not values.zero:
            return self._reason_for_bias(use, values)
        return None

    def _reason_for_bias(self, use: Use, values: Values) -> str | None:
        layer = self._anatomy.layers.get(use.owner.id) if use.owner else None
        default = 1 / math.sqrt(layer.fan_in) if layer else 0.0
        if values.largest <= max(1.02 * default, 0.5):
            return None
        outlets = self._anatomy.outlets[layer] if layer else []
        if any(outlet.role == "output" for outlet in outlets):
            return "a prior on the output"
        return "sets a gate or a rate" if _sets_a_gate(self._anatomy, use, values.constant) else None


def _sets_a_gate(anatomy: Anatomy, bias: Use, constant: bool) -> bool:
    sink = anatomy.sinks[bias.node]
    if sink.kind == "activation" and isinstance(sink.node.op, Pointwise):
        # A function of one sign that feeds no layer is a gate, a rate or a step size.
        curve, after = sink.node.op.curve, anatomy.sinks[sink.node]
        return (
            curve.at(-3) * curve.at(3) > 0 and after.kind != "output" and after.node.id not in anatomy.layers
        )
    return sink.kind == "modulation" and constant


def value_matters(anatomy: Anatomy, name: str) -> bool:
    """The plan depends on what this small parameter holds."""
    uses = anatomy.uses.get(name, ())
    return any(
        use.role == "scale" or (use.role == "bias" and _sets_a_gate(anatomy, use, True)) for use in uses
    )
