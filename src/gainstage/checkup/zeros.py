"""Tells a zero that is there on purpose from one that will never move."""

import torch

from gainstage.checkup.evidence import Evidence
from gainstage.checkup.measuring import measure
from gainstage.sampling import fill_
from gainstage.tracing.torch_internals import local_part

_MOST_STEPS = 4
_NUDGE = 0.02


def zero_factors(evidence: Evidence) -> list[str]:
    """The parameters of all zeros that multiply a signal, and so hold back the gradient behind them."""
    gains = [
        name
        for name, uses in evidence.anatomy.uses.items()
        if any(use.role in ("norm gain", "scale", "function argument") and not use.offset for use in uses)
    ]
    magnitudes = [
        w.magnitude for layer in evidence.anatomy.layers.values() for w in layer.weights if w.magnitude
    ]
    names = dict.fromkeys([*evidence.weights, *gains, *magnitudes])
    return [name for name in names if name in evidence.values and evidence.is_zero(name)]


def needs_probing(evidence: Evidence) -> bool:
    """Some zeros will move at the first step and others not. One pass cannot tell what those do next."""
    zeros = [name for name in zero_factors(evidence) if evidence.is_trainable(name)]
    moving = [evidence.has_gradient(name) for name in zeros if name in evidence.measured.gradients]
    return any(moving) and not all(moving)


def awaken(evidence: Evidence) -> set[str]:
    """The parameters that get a gradient within a few steps, found by nudging each zero that has one."""
    zeros = {name: evidence.parameters[name] for name in evidence.values if evidence.is_zero(name)}
    awake = set(filter(evidence.has_gradient, evidence.values))
    nudged: set[str] = set()
    try:
        for _ in range(_MOST_STEPS):
            if not (ready := awake.intersection(zeros) - nudged) or awake.issuperset(zero_factors(evidence)):
                break
            for name in sorted(ready):
                nudged.add(name)
                fill_(_memory(zeros[name]), std=_NUDGE, seed=len(nudged))
            awake |= {name for name, stats in measure(evidence.subject).gradients.items() if stats.max_abs}
    finally:
        for name in nudged:
            _memory(zeros[name]).zero_()
    return awake


def _memory(parameter: torch.Tensor) -> torch.Tensor:
    # Through `.data` the version counter stays, and with it a backward pass that the user has pending.
    return local_part(parameter).data
