"""The first loss is far above that of a model that knows nothing.

With C classes that is ln C. A head, or a tied embedding, drawn from N(0, 1) starts confidently wrong, and the
first steps are spent, at a large gradient, on undoing that. With rare positives, a bias of zero starts every
prediction at one half. In regression, the predictions should start near the targets' own size.

Start the head small, and its bias at the prior: ln(p/(1 − p)), or the targets' mean.
"""

import math
import statistics

from gainstage.anatomy import Layer, criterion_of
from gainstage.anatomy.sums import as_sum
from gainstage.checkup.drifts import is_evaluating_fresh
from gainstage.checkup.evidence import Evidence
from gainstage.checkup.probes import Probe
from gainstage.checkup.scales import found_std, oversize, sizing_name, wanted_std
from gainstage.checkup.suspicions import MEND, Repair, Suspicion, graded, pasteable
from gainstage.graph import Loss, Node, Softmax

_EXPLAINS = frozenset(["vanishing-gradient", "exploding-gradient", "update-ratio"])
_EXCESS = (3.0, 100.0)
_RARE = 0.03


def find(evidence: Evidence) -> Suspicion | None:
    if evidence.began is not None or any(is_evaluating_fresh(evidence, s) for s in evidence.spine.stretches):
        return None
    for node, loss in evidence.criteria:
        probe, prediction = evidence.measured.probes.get(node.id), evidence.graph[node.inputs[0]]
        if not (probe and probe.mean_loss is not None and math.isfinite(probe.mean_loss)):
            continue
        feed = evidence.feed(prediction)
        # A prediction may be a sum or an average of what the last layer puts out.
        before = (at for at in reversed(evidence.anatomy.layers.values()) if at.node.id < node.id)
        head = feed.layer or next((at for at in before if at.node.id in evidence.judged), None)
        if head is None:
            found = _loud_tables(evidence, prediction, loss)
        elif not (feed.layer or oversize(evidence, head) > 2):
            continue
        elif loss.expects in ("class logits", "log-probabilities"):
            found = _overconfident(evidence, head, probe, prediction.shape[loss.axis])
        elif not feed.layer:
            continue
        elif loss.expects == "values":
            found = _off_target(evidence, head, prediction, loss)
        else:
            found = _binary(evidence, head, feed.biases, loss, probe.mean_loss)
        if found and not evidence.is_trained(head) and found.where not in evidence.trained:
            return found
    return None if evidence.criteria else _without_criterion(evidence)


def _logits(evidence: Evidence, head: Layer) -> tuple[float, float]:
    """The mean and rms of what the head puts out."""
    probe = evidence.result_of(head.node)
    return (probe.values.mean, probe.values.rms) if probe and probe.values else (0.0, 0.0)


def _too_large(evidence: Evidence, head: Layer, told: str, excess: float, times: float) -> Suspicion | None:
    """The head is blamed for outputs that are `times` too large."""
    name, std = sizing_name(head), found_std(evidence, head)
    # A cosine head has the scale that its author wrote, whatever its weight holds.
    free = head.weights[0].normalised and not head.weights[0].magnitude
    severity = None if free else graded(excess, *_EXCESS)
    biases = [found[0]] if (found := evidence.anatomy.biases.get(head)) else []
    if loud := [bias for bias in biases if evidence.values[bias].std > _logits(evidence, head)[1] / 2]:
        name, std, repairs = loud[0], evidence.values[loud[0]].std, [Repair(loud[0], "set", 0.0)]
    else:
        repairs = [Repair(name, "scale", 1 / max(times, 1.0))]
    tied = (
        ", and is also an embedding"
        if any(use.role == "embedding" for use in evidence.anatomy.uses[name])
        else ""
    )
    return severity and Suspicion(
        severity,
        head.node,
        f"{told}\n{name} has std {std:.3g}{tied}. It needs about {std / max(times, 1.0):.2g}.",
        MEND,
        name,
        {"excess": excess, "std": std},
        {"std": std / max(times, 1.0)},
        repairs,
        _EXPLAINS,
    )


def _overconfident(evidence: Evidence, head: Layer, probe: Probe, classes: int) -> Suspicion | None:
    loss, scores = probe.mean_loss or 0.0, probe.sharpness
    if scores is None or loss < math.log(classes) + 1:
        return None
    told = f"The first loss is {loss:.3g}. With {classes} classes it should be near {math.log(classes):.3g}."
    # A tied table gives the input's own token a large logit, which the spread does not show.
    return _too_large(evidence, head, told, scores.excess, max(2 * scores.spread, scores.excess / 2))


def _binary(evidence: Evidence, head: Layer, biases: list[str], loss: Loss, value: float) -> Suspicion | None:
    mean, rms = _logits(evidence, head)
    spread = math.sqrt(max(rms * rms - mean * mean, 0.0))
    if spread > 5 and value > 1.5:
        told = f"The first loss is {value:.3g}. An undecided model has {math.log(2):.2g}."
        return _too_large(evidence, head, told, 0.6 * spread, 2 * spread)
    labels = loss.samples * len(loss.target_mean)
    positives = labels * statistics.fmean(loss.target_mean or [0.5])
    # The rate must be low even after allowing for the luck of the batch.
    if not labels or (positives + 2 * math.sqrt(positives) + 2) / labels > _RARE or mean < -2:
        return None
    rate = max(positives, 0.5) / labels
    prior = math.log(rate / (1 - rate))
    return Suspicion(
        "warning",
        head.node,
        f"Only {rate:.2%} of the targets are positive, but the logits start at {mean:.2g}, for a loss "
        f"of {value:.3g}.",
        f"torch.nn.init.constant_({pasteable(biases[0]) if biases else 'bias'}, {prior:.2f}), or {MEND}.",
        biases[0] if biases else sizing_name(head),
        {"loss": value, "logit": mean},
        {"logit": prior},
        [Repair(name, "set", prior) for name in biases[:1]],
        _EXPLAINS,
    )


def _off_target(evidence: Evidence, head: Layer, prediction: Node, loss: Loss) -> Suspicion | None:
    if not loss.target_std or loss.samples < 2 or not (sketch := evidence.sketch_of(prediction)):
        return None
    centre, spread = statistics.fmean(loss.target_mean), statistics.fmean(loss.target_std)
    size, rms = max(math.hypot(centre, spread), 0.5), sketch.rms
    if rms > 6 * size and found_std(evidence, head) > 2 * wanted_std(evidence, head):
        told = f"Predictions start with rms {rms:.3g}, and the targets have {math.hypot(centre, spread):.3g}."
        return _too_large(evidence, head, told, rms / size / 2, 2 * rms / size)
    if abs(abs(centre) - rms) < max(20.0, 5 * spread) or loss.samples < 8:
        return None
    total = as_sum(evidence.graph, prediction, ())
    terms = total.parameters if total and head.node.id in total.signals else {}
    biases = [bias for bias in evidence.feed(prediction).biases if terms.get(bias)]
    # The product's own mean is small beside the distances that matter, until the model is trained.
    mean = sum(terms[name] * evidence.values[name].mean for name in terms.keys() & evidence.values)
    mean = mean + total.constant if total and biases else rms
    return Suspicion(
        "warning",
        head.node,
        f"The targets have mean {centre:.3g} and std {spread:.3g}, but the predictions start at {mean:.3g}.",
        "Standardise the targets, or start the head's bias at their mean.",
        biases[0] if biases else sizing_name(head),
        {"mean": mean},
        {"mean": centre},
        [
            Repair(name, "set", evidence.values[name].mean + (centre - mean) / terms[name])
            for name in biases[:1]
        ],
        _EXPLAINS,
    )


def _loud_tables(evidence: Evidence, prediction: Node, loss: Loss) -> Suspicion | None:
    """With no layer, as in matrix factorisation, the embeddings alone set the size of the prediction."""
    sketch, tables = evidence.sketch_of(prediction), list(evidence.weights)
    usual = max(statistics.fmean(loss.target_std or [1.0]), 1.0) if loss.expects == "values" else 1.0
    if not (tables and sketch and sketch.signal and sketch.signal > 4 * usual):
        return None
    name = max(tables, key=lambda table: evidence.values[table].norm)
    return Suspicion(
        "warning",
        evidence.weights[name],
        f"Predictions start with std {sketch.signal:.3g}, from embeddings such as {name}, with std "
        f"{evidence.values[name].std:.3g}.",
        f"Start the embeddings small, or {MEND}.",
        name,
        {"std": sketch.signal},
        {"std": usual},
        [Repair(table, "restart") for table in tables],
        _EXPLAINS,
    )


def _without_criterion(evidence: Evidence) -> Suspicion | None:
    """With a loss written by hand, or none, only a distance, or a head too large for any loss, is judged."""
    step = evidence.spine.head
    if step is None or (head := step.layer) is None:
        return None
    loss, steps = criterion_of(evidence.graph, head) or (None, [])
    if (
        loss
        and not evidence.is_trained(head)
        and (found := _off_target(evidence, head, [head.node, *steps][-1], loss))
    ):
        return found
    rms, times = _logits(evidence, head)[1], oversize(evidence, head)
    classifies = evidence.anatomy.sinks[head.node].kind == "softmax" or any(
        isinstance(node.op, Softmax) for node in evidence.downstream(head.node)
    )
    if not (times > 4 and (4 if classifies else 10) < rms < math.inf) or evidence.is_trained(head):
        return None
    return _too_large(
        evidence, head, f"The outputs start with rms {rms:.3g}.", min(rms, _EXCESS[1] / 2), 2 * rms
    )
