"""A signal that shrinks or grows along the spine, and the weights that are to blame."""

import math
import statistics
from dataclasses import dataclass
from itertools import accumulate

from gainstage.anatomy import Layer
from gainstage.checkup.evidence import Evidence
from gainstage.checkup.results import Severity
from gainstage.checkup.spine import Block, Stretch, is_fresh_and_frozen
from gainstage.checkup.suspicions import MEND, RESTART, Repair, Suspicion, graded
from gainstage.graph import Input, Multiply, Norm, Pointwise
from gainstage.theory.curves import Curve

# The total factor at which a warning, and then an error, begins. benchmarks/faults grounds them in training.
_SHRINKING, _GROWING = (4e-4, 2e-5), (25.0, 1e3)
_SHRINKING_INTO_A_NORM, _GROWING_INTO_A_NORM = (1e-4, 1e-7), (1e3, 1e8)
_GROWING_IN_A_STREAM = (25.0, 1e4)
_TRAINED = {True: (1e-7, 1e-10), False: (1e5, 1e8)}
_ONE_LAYER_SHRINKING, _BELOW_ADAM_S_EPSILON = 0.025, 1e-8
# A longer chain trains poorly even at the right variance, so it is started afresh as an isometry.
_LONG_CHAIN = 12
_FLOOR = 1e-300


@dataclass(frozen=True)
class Drift:
    """`blocks` change the signal by `total`. One block alone is far off, or else each adds its share."""

    stretch: Stretch
    blocks: list[Block]
    total: float
    factor: float
    severity: Severity

    @property
    def layers(self) -> list[Layer]:
        return [block.layer for block in self.blocks if block.layer]


def find_drift(evidence: Evidence, *, shrinking: bool) -> Drift | None:
    """The first stretch that takes the signal out of its healthy range."""
    for stretch in evidence.spine.stretches:
        drift = drift_in(stretch, shrinking=shrinking)
        severity = drift and _severity(evidence, drift, shrinking)
        if drift and severity:
            return Drift(stretch, drift.blocks, drift.total, drift.factor, severity)
    return None


def drift_in(stretch: Stretch, *, shrinking: bool) -> Drift | None:
    """How a stretch changes the signal in one direction, however little."""
    sign = -1 if shrinking else 1
    logs = [
        sign * math.log(max(block.gain if shrinking else block.growth, _FLOOR)) for block in stretch.blocks
    ]
    totals = list(accumulate(logs))
    # Past the precision of the numbers, the differences between samples are noise, and tell nothing.
    end = next((at for at, total in enumerate(totals) if shrinking and total > 14), len(logs) - 1)
    logs, blocks = logs[: end + 1], stretch.blocks[: end + 1]
    if not totals[end] > 0:
        return None
    total = math.exp(sign * min(max(totals[end], totals[-1]), 700))
    worst = max(range(len(logs)), key=logs.__getitem__)
    usual = statistics.median([*logs[:worst], *logs[worst + 1 :]] or [0.0])
    if (
        logs[worst] - max(usual, 0) > 2.3
        and logs[worst] < 100
        and sum(log > logs[worst] / 2 for log in logs) == 1
    ):
        return Drift(stretch, [blocks[worst]], total, math.exp(sign * logs[worst]), "note")
    typical = statistics.median(log for log in logs if log > 0)
    first = next(
        at for at, log in enumerate(logs) if log >= 0.4 * min(max(typical, max(logs) / 2), 2 * typical + 2)
    )
    factor = math.exp(sign * statistics.mean(min(log, 3 * typical + 2) for log in logs[first:]))
    return Drift(stretch, stretch.blocks[first:], total, factor, "note")


def _severity(evidence: Evidence, drift: Drift, shrinking: bool) -> Severity | None:
    stretch = drift.stretch
    if shrinking:
        severity = graded(drift.total, *(_SHRINKING_INTO_A_NORM if stretch.normalised else _SHRINKING))
        if (severity and len(drift.blocks) == 1 and drift.layers) or _is_one_faint_layer(evidence, drift):
            # One faint layer soon grows, since its own gradient is of the usual size.
            severity = "error" if drift.total < _BELOW_ADAM_S_EPSILON else "warning"
    else:
        in_stream = any(step.kind == "residual" for step in stretch.steps)
        limits = (
            (_GROWING_IN_A_STREAM if in_stream else _GROWING_INTO_A_NORM) if stretch.normalised else _GROWING
        )
        # Growth that only brings a faint signal up to size does no harm.
        severity = graded(min(drift.total, max(step.sketch.rms for step in stretch.steps[-3:]) * 2), *limits)
        if not drift.layers and drift.total < 200:
            return None
    if severity and evidence.is_trained(next(iter(drift.layers), None)):
        return graded(drift.total, *_TRAINED[shrinking])
    if severity and is_evaluating_fresh(evidence, stretch):
        return "note"
    return severity


def _is_one_faint_layer(evidence: Evidence, drift: Drift) -> bool:
    if len(drift.blocks) > 1 or not drift.layers or drift.stretch.normalised:
        return False
    layer = drift.layers[0]
    # A first layer is faint on purpose where a long chain has to stay linear.
    limit = _ONE_LAYER_SHRINKING / (5 if drift.blocks[0] is drift.stretch.blocks[0] else 1)
    return max(drift.factor, found_std(evidence, layer) / wanted_std(evidence, layer)) < limit


def is_evaluating_fresh(evidence: Evidence, stretch: Stretch) -> bool:
    """The whole model is in evaluation mode, where fresh batch norms do nothing."""
    nodes = (node for step in stretch.steps for node in step.nodes)
    return not evidence.subject.model.training and any(map(is_fresh_and_frozen, nodes))


def activation_of(evidence: Evidence, layer: Layer) -> Curve | None:
    return evidence.anatomy.outlets[layer][0].activation


def found_std(evidence: Evidence, layer: Layer) -> float:
    """Of the tensor that sets a layer's size, which under weight norm is the magnitude."""
    return evidence.values[sizing_name(layer)].rms


def sizing_name(layer: Layer) -> str:
    return layer.weights[0].magnitude or layer.weights[0].name


def wanted_std(evidence: Evidence, layer: Layer) -> float:
    """The std that keeps the signal level through this layer and its activation."""
    curve = activation_of(evidence, layer)
    if curve is None:
        gain = 1.0
    elif curve.bounded:
        gain = min(2e-3 / (abs(curve.at(1e-3) - curve.at(-1e-3)) or 2e-3), 1.0)
    else:
        gain = curve.gain
    return gain / math.sqrt(max(layer.fan_in, 1e-9)) / (layer.weights[0].factor or 1.0)


def is_default(evidence: Evidence, layer: Layer) -> bool:
    """Uniform within 1/√fan_in, as PyTorch starts dense layers and convolutions."""
    stats, shape = evidence.values[layer.weights[0].name], layer.weights[0].shape
    bound = math.prod(shape[1:]) ** -0.5
    return 0.9 * bound < stats.max_abs <= 1.01 * bound and 1.5 * stats.std < stats.max_abs < 2 * stats.std


def weight_sentence(evidence: Evidence, layer: Layer) -> str:
    curve = activation_of(evidence, layer)
    origin = ", PyTorch's default" if is_default(evidence, layer) else ""
    before = f"Before {curve.name}" if curve else "With no activation after it, and"
    return (
        f"{sizing_name(layer)} has std {found_std(evidence, layer):.3g}{origin}. "
        f"{before} with fan_in {layer.fan_in:.4g} it needs {wanted_std(evidence, layer):.3g}."
    )


def rescaled(evidence: Evidence, drift: Drift, *, shrinking: bool) -> list[Repair]:
    """Brings to size the weights that are off, and any elsewhere that were drawn by the same mistake."""

    def excess(layer: Layer) -> float:
        ratio = found_std(evidence, layer) / wanted_std(evidence, layer)
        return (1 / ratio if shrinking else ratio) if ratio else 0.0

    off = [layer for layer in drift.layers if excess(layer) > 1.07]
    if off and (len(drift.blocks) > 1 or not shrinking):
        std = found_std(evidence, off[0])
        everywhere = evidence.anatomy.layers.values()
        off += [x for x in everywhere if excess(x) > 4 and abs(found_std(evidence, x) / std - 1) < 0.15]
    names = {sizing_name(layer): layer for layer in off}
    usual = evidence.peer_stds(lambda name: name not in names)
    if len(drift.blocks) > (_LONG_CHAIN if names else 1) and all(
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
    verb, times = ("shrinks", 1 / max(drift.factor, _FLOOR)) if shrinking else ("grows", drift.factor)
    count, repairs = len(drift.blocks), rescaled(evidence, drift, shrinking=shrinking)
    pace = f"at each of {count} layers" if count > 1 else "here"
    total = f"{drift.total:.1e} of its size" if shrinking else f"{drift.total:.3g} times its size"
    if drift.total < 1e-7:
        # Rounding may be all that was measured.
        total += " or less"
    lines = [f"The signal {verb} {times:.3g}x {pace}, to {total if drift.total > 1e-40 else 'nothing'}."]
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


def gradient_growth(evidence: Evidence) -> tuple[list[Block], float] | None:
    """The layers on the spine that have a gradient, and the factor on it from the last back to the first.

    The gradient's norm is taken times the values' rms, which a norm or a rescaling leaves as it was.
    """
    steps = evidence.spine.steps
    if has_tiny_batch_norm(evidence):
        return None
    reached = [step for step in steps if step.layer and step.probe.gradient and step.probe.gradient.finite]
    sizes = [step.probe.gradient.norm * step.sketch.rms for step in reached if step.probe.gradient]
    if len(reached) < 4 or not sizes[-1] > 0:
        return None
    first = next(at for at, size in enumerate(sizes) if size > 0)
    return [Block([step]) for step in reached[first:]], sizes[first] / sizes[-1]


def has_tiny_batch_norm(evidence: Evidence) -> bool:
    """Normalising a handful of values leaves little but their order, and a gradient of any size."""
    return any(
        isinstance(node.op, Norm) and node.op.frozen is None and math.prod(node.shape) < 8 * node.shape[1]
        for node in evidence.graph
        if node.call == "batch_norm"
    )


def is_sigmoid(curve: Curve | None) -> bool:
    """Bounded, and with too little slope to pass a small difference on."""
    return curve is not None and curve.bounded and abs(curve.at(0.1) - curve.at(-0.1)) < 0.1


def is_squashed(evidence: Evidence, drift: Drift) -> bool:
    """Sigmoids are the cause, since the weights before them are of any usual size."""
    squashed = [
        layer
        for layer in drift.layers
        if is_sigmoid(activation_of(evidence, layer))
        and found_std(evidence, layer) > 0.3 * wanted_std(evidence, layer)
    ]
    return len(drift.blocks) > 1 and 2 * len(squashed) > len(drift.layers)


def restarted(evidence: Evidence, layers: list[Layer]) -> list[Repair]:
    """New starts for a whole chain: its weights, biases and norms, and the head that has to read it."""
    head = evidence.spine.head
    last = next((step.layer for step in reversed(evidence.spine.steps) if step.layer), None)
    chain = [*layers, *([head.layer] if head and head.layer and last in layers else [])]
    biases = [evidence.anatomy.biases[layer][0] for layer in chain if layer in evidence.anatomy.biases]
    span = range(chain[0].node.id, chain[-1].node.id) if chain else ()
    norms = [
        name
        for name, uses in evidence.anatomy.uses.items()
        if any(use.role in ("norm gain", "norm bias") and use.node.id in span for use in uses)
    ]
    return [Repair(name, "restart") for name in dict.fromkeys([*map(sizing_name, chain), *biases, *norms])]
