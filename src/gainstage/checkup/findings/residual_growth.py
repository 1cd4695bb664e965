"""Each residual block multiplies the variance of the stream, so it grows exponentially with depth.

Without a norm, x + f(x) doubles the variance if f keeps it, as He's rule makes it do. Batch norm that is
frozen before it has seen data is no norm at all.

Start each branch's last weight small, at 1/√blocks of its size, or at zero (Zhang et al. 2019).
"""

import math
import statistics

from gainstage.anatomy import Residual
from gainstage.checkup.drifts import find_drift
from gainstage.checkup.evidence import Evidence
from gainstage.checkup.scales import oversize, sizing_name
from gainstage.checkup.spine import is_fresh_and_frozen
from gainstage.checkup.suspicions import MEND, SYMPTOMS, Repair, Suspicion


def find(evidence: Evidence) -> Suspicion | None:
    drift = find_drift(evidence, shrinking=False)
    if drift is None or len(drift.blocks) == 1:
        return None
    residuals = [
        evidence.anatomy.residuals[step.nodes[-1].id]
        for step in drift.stretch.steps
        if step.kind == "residual"
    ]
    sizes = [oversize(evidence, layer) for layer in drift.layers]
    # Weights that are too large for any network are a fault of their own.
    if len(residuals) < 3 or (sizes and statistics.median(sizes) > 2.5):
        return None
    factor = drift.total ** (2 / len(residuals))
    frozen = any(is_fresh_and_frozen(node) for step in drift.stretch.steps for node in step.nodes)
    why = (
        "Its batch norms are frozen, and have seen no data."
        if frozen
        else "No norm holds the branches in check."
    )
    evaluating = drift.severity == "note"
    repairs = (
        []
        if evaluating
        else [repair for each in residuals for repair in _damped(evidence, each, len(residuals))]
    )
    return Suspicion(
        "warning" if evaluating else drift.severity,
        min(drift.blocks[0].node, residuals[0].node, key=lambda node: node.id),
        f"The stream's variance grows {factor:.3g}x at each of {len(residuals)} residual blocks, and its std "
        f"{drift.total:.3g}x in all.\n{why}",
        "Train with the batch norms in training mode: model.train()." if evaluating else MEND,
        residuals[0].node.module or residuals[0].branch.module,
        {"factor": factor, "total": drift.total},
        {"factor": 1.0},
        repairs,
        SYMPTOMS,
        capped=evaluating,
    )


def _damped(evidence: Evidence, residual: Residual, blocks: int) -> list[Repair]:
    """Scales the branch's end so that all branches together add less variance than the stream began with."""
    skip, branch = evidence.sketch_of(residual.skip), evidence.sketch_of(residual.branch)
    share = branch.rms / skip.rms if skip and branch and 0 < skip.rms < math.inf else 1.0
    factor = min(1 / (max(share, 1e-9) * math.sqrt(2 * blocks)), 1.0) if math.isfinite(share) else 0.0
    names = []
    for end in residual.ends:
        layer = evidence.anatomy.layers.get(end.id)
        names += [sizing_name(layer)] if layer else evidence.graph.parameters_at(end)
    return [Repair(name, "scale", factor) for name in names[:1]]
