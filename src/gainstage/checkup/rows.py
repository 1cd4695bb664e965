"""The tables of a report."""

import math
from collections import Counter
from contextlib import suppress

import numpy as np
import torch

from gainstage import graph as ops
from gainstage.anatomy import Flow, Moments
from gainstage.checkup.evidence import Evidence
from gainstage.checkup.probes import Probe
from gainstage.checkup.results import LayerRow, ParameterRow, RowRole
from gainstage.checkup.statistics import Stats
from gainstage.graph import Node
from gainstage.tracing.torch_internals import local_part


def layer_rows(evidence: Evidence) -> list[tuple[int, LayerRow]]:
    """Each row, in execution order, with the last node that had been made by then."""
    measured, predicted = evidence.measured, _predicted(evidence)
    named = [
        (float(call.order), call.name, type(call.module).__name__, call.probe) for call in measured.calls
    ]
    steps = [
        (n, probe)
        for n, probe in evidence.probes()
        if _role(evidence, probe) in ("layer", "activation", "residual")
    ]
    # A leaf that does one such thing has its row already.
    unseen = Counter(node.module for node, _ in steps) - Counter(call.name for call in measured.calls)
    returned = {call.probe for call in measured.calls}
    for node, probe in steps:
        if node.module in unseen and probe not in returned:
            kind = node.op.curve.name if isinstance(node.op, ops.Pointwise) else node.call
            named.append((node.id - 0.5, f"{node.module}:{kind}".lstrip(":"), kind, probe))
    return [
        (math.ceil(order), _row(name, kind, _role(evidence, probe), probe, probe.values, predicted))
        for order, name, kind, probe in sorted(named, key=lambda entry: entry[0])
        if probe.values is not None
    ]


def _row(
    name: str, kind: str, role: RowRole, probe: Probe, values: Stats, predicted: dict[int, Moments]
) -> LayerRow:
    node, sketch = probe.node, probe.sketch
    return LayerRow(
        name,
        kind,
        role,
        probe.shape,
        values.mean,
        values.std,
        zero_fraction=values.zeros / max(values.size, 1),
        max_abs=values.max_abs,
        finite=values.finite,
        grad_std=probe.gradient.std if probe.gradient else None,
        signal_std=sketch.signal if sketch else None,
        predicted_std=predicted[node.id].std if node and node.id in predicted else None,
        saturated_fraction=probe.saturated,
        dead_fraction=probe.dead,
        correlation=sketch.correlation if sketch else None,
        histogram=sketch.histogram if sketch else None,
        source=node.source if node else None,
    )


def _role(evidence: Evidence, probe: Probe) -> RowRole:
    if (node := probe.node) is None or node.static:
        return "other"
    if node.id in evidence.anatomy.residuals:
        return "residual"
    if isinstance(node.op, ops.Pointwise):
        return "activation" if node.op.curve.slope is None else "other"
    # A call's nodes are made one after another: the product or norm, then its gain, then its bias.
    made = [node]
    while len(made) < 4 and (earlier := _earlier_in_call(evidence, made[-1])):
        made.append(earlier)
    if any(at.id in evidence.anatomy.layers or isinstance(at.op, ops.Lookup | ops.Recurrent) for at in made):
        return "layer"
    return "norm" if any(isinstance(at.op, ops.Norm) for at in made) else "other"


def _earlier_in_call(evidence: Evidence, node: Node) -> Node | None:
    sources = evidence.graph.signals(node)
    passes_on = len(sources) == 1 and isinstance(node.op, ops.Add | ops.Multiply | ops.Move)
    return sources[0] if passes_on and sources[0].module == node.module else None


def _predicted(evidence: Evidence) -> dict[int, Moments]:
    """What mean-field theory expects, as far as its numbers stay finite."""

    def moments(stats: Stats) -> Moments:
        # The mean of a finite draw is noise, which a wide layer would multiply by its fan.
        significant = abs(stats.mean) > 4 * stats.std / math.sqrt(stats.size or 1)
        return Moments.of(stats.mean if significant else 0.0, stats.rms * stats.rms)

    inputs = {
        node.op.name: moments(probe.values)
        for node, probe in evidence.probes()
        if isinstance(node.op, ops.Input) and probe.values
    }
    parameters = {name: moments(stats) for name, stats in evidence.values.items()}
    mirrored = {name for name in evidence.anatomy.applied if _is_mirrored(evidence, name)}
    flow = Flow(evidence.graph, evidence.anatomy.layers, parameters, inputs, mirrored=mirrored)
    with suppress(ArithmeticError, ValueError), np.errstate(all="ignore"):
        flow.run()
    return {at: found for at, found in flow.moments.items() if 0 <= found.variance < math.inf}


def _is_mirrored(evidence: Evidence, name: str) -> bool:
    """Its columns come in opposite pairs. Only such a weight sums to zero, which saves reading the others."""
    stats, axes = evidence.values[name], evidence.anatomy.applied[name][0].weights[0].in_axes
    if not axes or not abs(stats.mean) < 1e-9 * stats.std:
        return False
    columns = local_part(evidence.parameters[name]).detach().movedim(axes[0], 0)
    return len(columns) > 1 and torch.equal(columns[0], -columns[1])


def parameter_rows(evidence: Evidence) -> dict[str, ParameterRow]:
    rows = {}
    for name, values in evidence.values.items():
        gradient, parameter = evidence.measured.gradients.get(name), evidence.parameters[name]
        rows[name] = ParameterRow(
            name,
            tuple(parameter.shape),
            parameter.requires_grad,
            values.mean,
            values.std,
            grad_std=gradient.std if gradient else None,
            grad_norm=gradient.norm if gradient else None,
            update_ratio=update_ratio(evidence, name),
        )
    return rows


def update_ratio(evidence: Evidence, name: str) -> float | None:
    """‖step‖/‖parameter‖, which a parameter of zeros does not have."""
    step, size = evidence.measured.updates.get(name), evidence.values[name].rms
    return step.rms / size if step and size else None
