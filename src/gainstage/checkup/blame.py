"""From a drift to its finding, and to the repairs that end it."""

import math

from gainstage.anatomy import Layer
from gainstage.checkup.drifts import LONG_CHAIN, Drift
from gainstage.checkup.evidence import Evidence
from gainstage.checkup.scales import (
    found_std,
    oversize,
    restarted,
    sizing_name,
    wanted_std,
    weight_sentence,
)
from gainstage.checkup.suspicions import MEND, RESTART, Repair, Suspicion
from gainstage.graph import Input, Multiply, Pointwise


def rescaled(evidence: Evidence, drift: Drift, *, shrinking: bool) -> list[Repair]:
    """Brings to size the weights that are off, and any elsewhere that were drawn by the same mistake."""

    def excess(layer: Layer) -> float:
        ratio = oversize(evidence, layer)
        return (1 / ratio if shrinking else ratio) if ratio else 0.0

    off = [layer for layer in drift.layers if excess(layer) > 1.07]
    if off and (len(drift.blocks) > 1 or not shrinking):
        std = found_std(evidence, off[0])
        everywhere = evidence.anatomy.layers.values()
        off += [x for x in everywhere if excess(x) > 4 and abs(found_std(evidence, x) / std - 1) < 0.15]
    names = {sizing_name(layer): layer for layer in off}
    usual = evidence.peer_stds(lambda name: name not in names)
    if len(drift.blocks) > (LONG_CHAIN if names else 1) and all(
        step.kind != "residual" for step in drift.stretch.steps
    ):
        return restarted(evidence, _chain_of(evidence, drift))
    return [
        Repair(
            name,
            "scale",
            ((len(drift.blocks) == 1 and usual(name)) or wanted_std(evidence, layer))
            / found_std(evidence, layer),
        )
        for name, layer in names.items()
    ]


def _chain_of(evidence: Evidence, drift: Drift) -> list[Layer]:
    """The stretch's layers from the drift on, with any that lie past the point where the signal gave out."""
    blocks = drift.stretch.blocks
    start = blocks[0] if drift.blocks[0] in blocks[:2] else drift.blocks[0]
    end = blocks[-1].node.id if drift.stretch.normalised else math.inf
    return [
        step.layer
        for step in evidence.spine.steps
        if step.layer and start.node.id <= step.layer.node.id <= end
    ]


def as_suspicion(evidence: Evidence, drift: Drift, *, shrinking: bool) -> Suspicion:
    """The finding for a drift that nothing more particular explains."""
    count, repairs = len(drift.blocks), rescaled(evidence, drift, shrinking=shrinking)
    lines = [f"The signal {drift.pace()}."]
    layer = next(iter(drift.layers), None)
    node, where, fix = drift.blocks[0].node, None, RESTART if count > 1 else MEND
    measured, expected = {"factor": drift.factor, "total": drift.total}, {"factor": 1.0}
    if count == 1 and not repairs:
        step = (min if shrinking else max)(drift.blocks[0].steps, key=lambda step: step.growth)
        node = step.nodes[-1]
        if isinstance(node.op, Pointwise | Multiply) and not isinstance(step.nodes[0].op, Input):
            fix = f"Look at the factor in this `{node.call}`: no weight is to blame."
        else:
            names = [name for name, at in evidence.weights.items() if at in step.nodes]
            repairs = [Repair(name, "restart") for name in names]
    elif layer:
        lines.append(weight_sentence(evidence, layer))
        node, where = layer.node, evidence.where(layer)
        measured["std"], expected["std"] = found_std(evidence, layer), wanted_std(evidence, layer)
    if drift.severity == "note":
        lines[1:] = ["The model is in evaluation mode, where batch norms that have seen no data do nothing."]
        fix, repairs = "Check in the mode in which it trains: model.train().", []
    return Suspicion(
        drift.severity,
        node,
        "\n".join(lines),
        fix,
        where,
        measured,
        expected,
        repairs,
        capped=drift.severity == "note" or (shrinking and count == 1),
    )
