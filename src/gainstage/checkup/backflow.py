"""How the gradient changes on its way back along the spine."""

import math

from gainstage.anatomy import Layer
from gainstage.checkup.evidence import Evidence
from gainstage.checkup.results import Severity
from gainstage.checkup.scales import restarted
from gainstage.checkup.spine import Block
from gainstage.checkup.suspicions import RESTART, Suspicion
from gainstage.graph import Norm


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


def gradient_drift(
    evidence: Evidence,
    layers: list[Layer],
    severity: Severity,
    factor: float,
    total: float,
    change: str,
    size: str,
) -> Suspicion:
    """A gradient that changes steadily through a chain. `change` and `size` word `factor` and `total`."""
    return Suspicion(
        severity,
        layers[0].node,
        f"The gradient {change} at each of {len(layers)} layers on its way back from "
        f"{evidence.where(layers[-1])}, and arrives here at {size} its size.",
        RESTART,
        evidence.where(layers[0]),
        {"factor": factor, "total": total},
        {"factor": 1.0},
        restarted(evidence, layers),
        frozenset(["update-ratio"]),
    )
