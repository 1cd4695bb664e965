"""The signal keeps its size, but different samples or tokens become indistinguishable.

Every ReLU layer draws two inputs a little closer, and every attention layer averages tokens. Over enough
depth all of them point the same way, which no rule about variance can see. The `correlation` of each row of
the report shows it happen.

Start as an isometry, or scale each residual branch down with depth. `init` does both.
"""

import math

from gainstage.checkup.drifts import activation_of, is_sigmoid, restarted
from gainstage.checkup.evidence import Evidence
from gainstage.checkup.spine import Step
from gainstage.checkup.suspicions import RESTART, SYMPTOMS, Suspicion, graded
from gainstage.graph import Softmax

_LIMITS = (0.04, 1e-3)
_FEWEST_LAYERS = 8


def find(evidence: Evidence) -> Suspicion | None:
    steps = [step for step in evidence.spine.steps if step.kind != "other" or _attends(evidence, step)]
    behind = [
        layer
        for layer in evidence.anatomy.layers.values()
        if steps and layer.node.id <= steps[-1].nodes[-1].id
    ]
    if len(behind) < _FEWEST_LAYERS or not 0 < steps[-1].sketch.rms < math.inf:
        return None
    if any(is_sigmoid(activation_of(evidence, step.layer)) for step in steps if step.layer):
        return None
    by_sample = [step.gain / step.growth if step.growth else 1.0 for step in steps]
    for what, factors in (("samples", by_sample), ("positions", [step.contrast for step in steps])):
        left = min(max(math.prod(factors), _share(steps, what) / 2), 1.0)
        severity = graded(left, *_LIMITS)
        if not severity or (what == "positions" and not evidence.anatomy.attentions):
            continue
        # A signal that merely shrinks beside constant biases has not lost its shape.
        if any(
            not s.normalised and math.prod(b.growth for b in s.blocks) < 0.25
            for s in evidence.spine.stretches
        ):
            continue
        if evidence.mostly_trained and left > _LIMITS[1] / 10:
            continue
        halfway = next(
            (step for n, step in enumerate(steps) if step.layer and math.prod(factors[:n]) < 0.5), steps[0]
        )
        hidden = [layer for layer in evidence.anatomy.layers.values() if not evidence.is_output(layer)]
        return Suspicion(
            severity,
            halfway.layer.node if halfway.layer else halfway.nodes[-1],
            f"Over {len(behind)} layers, what tells {what} apart falls to {left:.1e} of its share of "
            "the signal: "
            f"any two are all but parallel. Half of it is gone by here.",
            RESTART,
            evidence.where(halfway.layer) if halfway.layer else None,
            {"share": left},
            {"share": 1.0},
            restarted(evidence, hidden),
            SYMPTOMS,
        )
    return None


def _attends(evidence: Evidence, step: Step) -> bool:
    sources = (source for node in step.nodes for source in evidence.graph.signals(node))
    return any(step.nodes[-1] is found.mix for found in evidence.anatomy.attentions) or any(
        isinstance(source.op, Softmax) for source in sources
    )


def _share(steps: list[Step], what: str) -> float:
    """The share that is left at the end, measured outright, or 0 where pooling has hidden it."""
    for step in reversed(steps):
        spread = step.sketch.signal if what == "samples" else step.sketch.variety
        if spread is not None and step.sketch.rms:
            return spread / step.sketch.rms
    return 1.0
