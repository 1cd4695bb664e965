"""The signal grows from layer to layer, or leaps at one, until it is out of all proportion.

Each layer multiplies the variance by fan_in · Var(W). Weights from `torch.randn` multiply it by the layer's
whole width. A norm forgives much of this, but not a branch that drowns the rest of a residual stream.

Give each weight the std that its activation needs, √(2/fan_in) before ReLU, or call `init`.
"""

from gainstage.checkup.blame import as_suspicion
from gainstage.checkup.drifts import find_drift
from gainstage.checkup.evidence import Evidence
from gainstage.checkup.suspicions import Suspicion


def find(evidence: Evidence) -> Suspicion | None:
    drift = find_drift(evidence, shrinking=False)
    return as_suspicion(evidence, drift, shrinking=False) if drift else None
