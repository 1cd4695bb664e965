"""Layers in series start with the very same random weights.

`nn.TransformerEncoder` and `copy.deepcopy` copy a layer after it has drawn its weights. The copies then push
the signal the same way, so their effects add up instead of averaging out. Weights that are really tied,
constants such as an identity, and a trainable copy beside a frozen one are all fine.

Draw the weights again after copying.
"""

import torch

from gainstage.checkup.evidence import Evidence
from gainstage.checkup.ranks import whole
from gainstage.checkup.statistics import Stats
from gainstage.checkup.suspicions import MEND, Repair, Suspicion


def find(evidence: Evidence) -> Suspicion | None:
    firsts: dict[Stats, str] = {}
    copies: dict[str, str] = {}
    for name in filter(evidence.is_trainable, evidence.weights):
        stats = evidence.values[name]
        drawn = stats.size >= 16 and stats.zeros < stats.size / 2 and stats.max_abs > 1.2 * stats.std > 0
        if drawn and (first := firsts.setdefault(stats, name)) != name and _is_copy(evidence, name, first):
            copies[name] = first
    in_series = [name for name in list(copies)[:8] if _follows(evidence, name, copies[name])]
    if not in_series or evidence.mostly_trained:
        return None
    name = in_series[0]
    more = f" In all, {len(copies)} weights are copies." if len(copies) > 1 else ""
    return Suspicion(
        "warning",
        evidence.weights[name],
        f"{name} is an exact copy of {copies[name]}, which comes before it.{more}",
        f"Draw the weights after copying the layer, or {MEND}.",
        name,
        {"copies": len(copies)},
        {"copies": 0},
        [Repair(copy, "redraw", evidence.values[copy].rms) for copy in copies],
        frozenset(["rank-collapse", "residual-growth"]),
    )


def _is_copy(evidence: Evidence, name: str, first: str) -> bool:
    one, other = whole(evidence.parameters[name]), whole(evidence.parameters[first])
    return one.data_ptr() != other.data_ptr() and torch.equal(one, other.to(one.device))


def _follows(evidence: Evidence, name: str, first: str) -> bool:
    return evidence.weights[name] in evidence.downstream(evidence.weights[first])
