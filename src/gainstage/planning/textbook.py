"""The classical schemes: one formula, the true fans, and the gain of the activation that follows."""

import math

from gainstage import theory
from gainstage.anatomy import Layer, Outlet
from gainstage.planning.choices import Choice, plain_orthogonal
from gainstage.planning.options import Style
from gainstage.theory.curves import Curve

# The gains that everyone knows, where they differ from 1/√E[f(z)²].
_CONVENTIONAL = {"tanh": 5 / 3, "sigmoid": 1.0}


def textbook_gain(curve: Curve | None) -> float:
    if curve is None:
        return 1.0
    if curve.frequency:
        return math.sqrt(2) / round(curve.frequency, 1)
    return _CONVENTIONAL.get(curve.name, curve.gain)


def textbook(layer: Layer, outlet: Outlet, style: Style, slices: int) -> Choice:
    curve = None if outlet.role == "output" else outlet.activation
    gain = textbook_gain(curve) if style.gain is None else style.gain
    scheme = style.scheme
    if scheme in ("matched", "auto"):
        scheme = "he" if curve and (curve.rectifies or curve.periodic) else "xavier"
    std = math.sqrt(
        theory.variance(scheme, max(layer.fan_in, 1e-9), layer.fan_out, gain=gain, mode=style.mode)
    )
    place = (
        f"before {curve.name}"
        if curve
        else "the output layer"
        if outlet.role == "output"
        else "no activation follows"
    )
    reason = f"{place}: gain {1 if scheme == 'lecun' else gain:.3g}"
    if scheme != "orthogonal":
        return Choice(std, scheme, reason)
    if structure := plain_orthogonal(layer, layer.weights[0], slices):
        return Choice(std, scheme, reason, structure)
    return Choice(std, "he", f"{reason}; it is not a plain matrix here, so it cannot be orthogonal")
