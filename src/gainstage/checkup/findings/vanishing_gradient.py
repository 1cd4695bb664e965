"""The gradient shrinks on its way back, so the early layers, or the early steps of a sequence, hardly learn.

A sigmoid's slope is at most 1/4, so a deep stack of them loses the gradient even while its values stay level.
A plain recurrent layer multiplies the gradient by the same matrix at every step.

Start as an isometry, which `init` does. For long sequences, use a gated cell, or read every step's output.
"""

import math

import numpy as np

from gainstage.checkup.backflow import gradient_drift, gradient_growth
from gainstage.checkup.drifts import find_drift, is_squashed
from gainstage.checkup.evidence import Evidence
from gainstage.checkup.suspicions import Suspicion, graded
from gainstage.graph import Gather, Move, Node, Recurrent

_LIMITS = (1e-4, 1e-6)
_LONG, _FAINT = 64, 1e-6


def find(evidence: Evidence) -> Suspicion | None:
    return _through_depth(evidence) or _through_time(evidence)


def _through_depth(evidence: Evidence) -> Suspicion | None:
    # What a chain of sigmoids takes from small differences going forward, it takes from the gradient going
    # back.
    drift = find_drift(evidence, shrinking=True)
    if drift and is_squashed(evidence, drift):
        blocks, factor, severity = drift.blocks, drift.factor, graded(drift.total, *_LIMITS)
        total = max(factor ** len(blocks), 1e-300)
    elif found := gradient_growth(evidence):
        (blocks, total), severity = found, graded(found[1], _LIMITS[0] / 10, _LIMITS[1] / 10)
        factor = total ** (1 / max(len(blocks) - 1, 1))
    else:
        return None
    layers = [block.layer for block in blocks if block.layer]
    if not severity or not layers or (evidence.mostly_trained and total > _LIMITS[1] ** 2):
        return None
    return gradient_drift(
        evidence, layers, severity, factor, total, f"shrinks {1 / factor:.3g}x", f"{total:.1e} of"
    )


def _through_time(evidence: Evidence) -> Suspicion | None:
    for node, probe in evidence.probes():
        if probe.reach is None or len(probe.reach) < _LONG or not isinstance(node.op, Recurrent):
            continue
        reach, users = probe.reach, evidence.graph.consumers(node)
        remembered = int(np.count_nonzero(reach > _FAINT * reach.max()))
        # Where every step's output is read, each step has a gradient of its own.
        reads_all = any(math.prod(user.shape) == math.prod(node.shape) or not _picks(user) for user in users)
        if reads_all or not 0 < remembered < len(reach) / 2 or evidence.mostly_trained:
            continue
        factor = _FAINT ** (1 / remembered)
        gated = node.op.kind in ("lstm", "gru")
        return Suspicion(
            "note" if gated else "warning",
            node,
            f"The gradient shrinks {1 / factor:.3g}x at each step back in time, so of {len(reach)} "
            "steps only the "
            f"last {remembered} get any.",
            "Raise the forget gate's bias, or read every step's output."
            if gated
            else "Use nn.GRU or nn.LSTM, or read every step's output.",
            measured={"factor": factor, "steps": remembered},
            expected={"steps": len(reach)},
            explains=frozenset(),
        )
    return None


def _picks(user: Node) -> bool:
    """It takes a slice of the outputs, or the last state."""
    return isinstance(user.op, Move | Gather)
