"""Biases, gains and tables: every parameter that is decided by its use and not as a layer's weight."""

import math

import numpy as np

from gainstage.anatomy import Flow, Moments, Use
from gainstage.graph import is_matrix
from gainstage.planning.auto import GAIN_GROWTH, branch_variance
from gainstage.planning.choices import constant_entry
from gainstage.planning.entries import Entry
from gainstage.planning.fills import Draw
from gainstage.planning.ledger import Ledger
from gainstage.planning.outputs import output_aim
from gainstage.planning.tables import sum_after, table_entry
from gainstage.planning.ties import Correction

_TABLES = ("embedding", "position", "token")
# For values that would be kept, had they ever been set.
_NEUTRAL = {"scale": 1.0, "slope": 0.25, "function argument": 0.0}


def entry_by_use(ledger: Ledger, flow: Flow, name: str, correction: Correction) -> Entry | None:
    anatomy, uses = ledger.anatomy, ledger.anatomy.uses[name]
    use = next((use for use in uses if use.role in _TABLES), uses[0] if uses else None)
    if use is None or use.role == "opaque" or (name in anatomy.applied and use.role != "embedding"):
        return None
    style, shape = ledger.options.style_of(name), ledger.shape(name)
    if use.role in _TABLES:
        scale = correction.tables.get(sum_after(anatomy, use.node).id, 1.0)
        return table_entry(anatomy, name, use, style.distribution, scale)
    if use.role == "function argument" and is_matrix(shape):
        std = max(shape) ** -0.5
        return Entry(
            use.role, "lecun", std, "it was never filled", shape, Draw(std, style.distribution or "normal")
        )
    if use.role in _NEUTRAL:
        return constant_entry(use.role, shape, _NEUTRAL[use.role], "it was never filled")
    if use.role == "norm gain":
        gain, reason = 1.0, "effective gain 1"
        if style.scheme == "auto" and (residual := anatomy.branch_ends.get(use.node.id)):
            gain = min(math.sqrt(branch_variance(flow, residual, GAIN_GROWTH * correction.growth)), 1.0)
            reason = f"ends one of {len(residual.stream.residuals)} branches: effective gain {gain:.3g}"
        return constant_entry(use.role, shape, (gain - use.offset) / use.factor, reason)
    prior = _prior(ledger, name, use) if style.scheme == "auto" else None
    return prior or constant_entry(use.role, shape, 0.0, "starts at zero")


def _prior(ledger: Ledger, name: str, use: Use) -> Entry | None:
    anatomy, shape = ledger.anatomy, ledger.shape(name)
    layer = anatomy.layers.get(use.owner.id) if use.owner else None
    if layer is None or anatomy.outlets[layer][0].role != "output":
        return None
    aim = output_aim(anatomy, layer)
    if not (aim.prior_reason and aim.total and math.prod(shape) == layer.width == max(shape, default=1)):
        return None
    others = (anatomy.layers.get(at) for at in aim.total.signals if at != layer.node.id)
    # A layer that is kept may already predict the mean.
    if any(other and ledger.fixed.get(other.weights[0].name, Moments(0, 0)).square for other in others):
        return None
    terms = aim.total.parameters
    # Where several layers are summed into one prediction, the last carries the prior.
    uses = {bias: anatomy.uses.get(bias, []) for bias in terms if terms[bias] and bias not in ledger.fixed}
    owned = [bias for bias, found in uses.items() if found and found[0].role == "bias" and found[0].owner]
    biases = sorted(owned, key=lambda bias: uses[bias][0].node.id)
    if biases[-1:] != [name]:
        return None
    rest = aim.total.constant + sum(
        terms[kept] * ledger.fixed[kept].mean for kept in terms.keys() & ledger.fixed
    )
    return constant_entry("bias", shape, (np.asarray(aim.prior) - rest) / terms[name], aim.prior_reason)
