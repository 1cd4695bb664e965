"""What tells one sample from another shrinks from layer to layer until nothing can be learned from it.

Each layer multiplies the variance by fan_in · Var(W), and a ReLU halves it. PyTorch's default keeps a sixth
at each layer and Xavier's rule a half, which a few layers survive and twenty do not. Biases hold the total
std level meanwhile, so it is the part that varies across samples that is measured.

Give each weight the std that its activation needs, √(2/fan_in) before ReLU, or call `init`.
"""

from gainstage.checkup.blame import as_suspicion
from gainstage.checkup.drifts import find_drift, is_squashed
from gainstage.checkup.evidence import Evidence
from gainstage.checkup.suspicions import Suspicion


def find(evidence: Evidence) -> Suspicion | None:
    drift = find_drift(evidence, shrinking=True)
    return (
        as_suspicion(evidence, drift, shrinking=True) if drift and not is_squashed(evidence, drift) else None
    )
