"""A tanh or sigmoid is pushed onto its flat ends, where it passes almost no gradient.

Weights that are too large do this, and so does a large bias. A value counts as saturated where the slope is
under 2% of its peak: beyond ±0.99 for tanh. Gates, which are often held open or shut on purpose, are left
out.

Keep the pre-activation's std at 1 or less, and the bias at zero.
"""

from gainstage.checkup.evidence import Evidence, Feed
from gainstage.checkup.probes import Probe
from gainstage.checkup.scales import oversize, sizing_name, weight_sentence
from gainstage.checkup.suspicions import MEND, Repair, Suspicion
from gainstage.graph import Node

# One saturated layer slows training, and several in a row stop it.
_MANY, _MOST, _LAYERS_TO_FAIL = 0.33, 0.6, 3
_LARGE_BIAS = 1.5


def find(evidence: Evidence) -> Suspicion | None:
    faults = [(node, probe) for node, probe in evidence.probes() if _is_saturated(evidence, node, probe)]
    if not faults:
        return None
    node, probe = faults[0]
    feed, share = evidence.feed(node), probe.saturated or 0.0
    before = evidence.sketch_of(evidence.graph[node.inputs[0]])
    rms = before.rms if before else 0.0
    lines = [
        f"{share:.0%} of the values lie on the flat ends of `{node.call}`, whose input has rms {rms:.3g}."
    ]
    if bias := _large_bias(evidence, feed):
        lines.append(f"{bias} has rms {evidence.values[bias].rms:.3g}.")
    elif feed.layer:
        lines.append(weight_sentence(evidence, feed.layer))
    # Later layers that are only nearly as bad have the same cause.
    nearly = [
        at for at, found in evidence.probes() if (found.saturated or 0) > 0.1 and _carries(evidence, at)
    ]
    return Suspicion(
        "error"
        if sum((found.saturated or 0) > _MOST for _, found in faults) >= _LAYERS_TO_FAIL
        else "warning",
        feed.layer.node if feed.layer else node,
        "\n".join(lines),
        MEND
        if evidence.began is None
        else "Lower the learning rate, or add weight decay or a norm before it.",
        evidence.where(feed.layer) if feed.layer else None,
        {"saturated": share, "rms": rms},
        {"rms": 1.0},
        [repair for at in nearly for repair in _repairs(evidence, evidence.feed(at))],
    )


def _is_saturated(evidence: Evidence, node: Node, probe: Probe) -> bool:
    share = probe.saturated or 0.0
    if (
        share < _MANY
        or probe.observations * probe.shape[probe.unit_axis] < 16
        or not _carries(evidence, node)
    ):
        return False
    if evidence.began is not None:
        first = evidence.began.get((node.module, node.call))
        hidden = evidence.anatomy.sinks.feeds_weights(node)
        return hidden and share > 0.9 and first is not None and share > (first.saturated or 0) + 0.25
    return not evidence.is_trained(evidence.feed(node).layer)


def _carries(evidence: Evidence, node: Node) -> bool:
    """The activation hands on a signal, and is neither a gate nor a probability that the loss will judge."""
    sink = evidence.anatomy.sinks[node]
    judged = sink.kind == "output" and any(loss.expects == "probabilities" for _, loss in evidence.criteria)
    in_model = node.id <= max(evidence.graph.outputs, default=node.id)
    return (
        in_model and node.id in evidence.judged and sink.kind not in ("product", "modulation") and not judged
    )


def _large_bias(evidence: Evidence, feed: Feed) -> str | None:
    return next((name for name in feed.biases if evidence.values[name].rms > _LARGE_BIAS), None)


def _repairs(evidence: Evidence, feed: Feed) -> list[Repair]:
    repairs = [Repair(bias, "set", 0.0)] if (bias := _large_bias(evidence, feed)) else []
    if feed.layer and not feed.normalised:
        excess = oversize(evidence, feed.layer)
        repairs += [Repair(sizing_name(feed.layer), "scale", 1 / excess)] if excess > 2 else []
    return repairs
