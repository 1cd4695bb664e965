"""A whole check-up: one measured pass, further ones only if something looks wrong, then the verdict."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gainstage.checkup.backflow import has_tiny_batch_norm
from gainstage.checkup.diagnosis import Cause, diagnose
from gainstage.checkup.evidence import Evidence
from gainstage.checkup.measuring import Subject, measure
from gainstage.checkup.origins import find_origin
from gainstage.checkup.ranks import Ranks
from gainstage.checkup.results import Checkup, Finding
from gainstage.checkup.rows import layer_rows, parameter_rows
from gainstage.checkup.zeros import awaken, needs_probing
from gainstage.graph import Opaque
from gainstage.tracing.collecting import without_collections


class Verdict(NamedTuple):
    checkup: Checkup
    causes: list[Cause]


@without_collections()
def examine(subject: Subject) -> Verdict:
    ranks = Ranks(subject.model)
    evidence = Evidence(subject, measure(subject))
    measured = evidence.measured
    results = [measured.loss, *measured.outputs, *measured.gradients.values()]
    if ranks.highest(any(stats and not stats.finite for stats in results)):
        evidence.origin = find_origin(subject, backward=measured.differentiated)
    elif ranks.highest(needs_probing(evidence)):
        evidence.awakened = awaken(evidence)
    return ranks.highest(judge(evidence), key=lambda verdict: gravity(verdict.checkup.findings))


def gravity(findings: list[Finding]) -> tuple[bool, bool, int]:
    """Each rank has its own batch, and all report on the one that fared worst.

    A rank that measured the cause knows more than one that only received its NaN.
    """
    errors = [finding for finding in findings if finding.severity == "error"]
    return bool(errors), any(finding.measured for finding in errors), len(findings)


def judge(evidence: Evidence) -> Verdict:
    causes, rows = diagnose(evidence), layer_rows(evidence)
    places = [cause.at for cause in causes if cause.finding.severity != "note" and cause.at is not None]
    first = (
        min(bisect_left([order for order, _ in rows], places[0]), len(rows) - 1) if places and rows else None
    )
    checkup = Checkup(
        findings=[cause.finding for cause in causes],
        layers=[row for _, row in rows],
        parameters=parameter_rows(evidence),
        loss=evidence.measured.loss.mean if evidence.measured.loss else None,
        first_abnormal=first,
        unchecked=(*_unchecked(evidence), *evidence.measured.unchecked),
    )
    return Verdict(checkup, causes)


def _unchecked(evidence: Evidence) -> Iterator[str]:
    graph, measured = evidence.graph, evidence.measured
    hidden = [(node.op.what, node.module) for node in graph if isinstance(node.op, Opaque)]
    first_in = dict(reversed(hidden))
    for what, count in Counter(what for what, _ in hidden).items():
        more = f" and {count - 1} more places" if count > 1 else ""
        yield f"What happens inside {what}, in {first_in[what] or 'the model'}{more}."
    trainable = [name for name in evidence.values if evidence.is_trainable(name)]
    if not trainable:
        yield "Gradients: no parameter is trainable."
    elif idle := [name for name in trainable if name not in measured.gradients]:
        more = f" and {len(idle) - 1} more parameters" if len(idle) > 1 else ""
        yield f"Gradients of {idle[0]}{more}: none came from this batch."
    if not evidence.spine.varies:
        yield "Differences between samples: the batch needs two that differ."
    if has_tiny_batch_norm(evidence):
        yield "Gradients by depth: batch norm distorts them on so few samples. Pass 8 or more."
    if measured.loss is None:
        yield "The loss: none was given, so gradients are those of a random projection of the output."
    if not evidence.subject.optimizers:
        yield "Update ratios: pass optimizer=."
