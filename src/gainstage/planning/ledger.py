"""The entries made so far in one pass, and the moments that the signal will meet."""

from collections.abc import Mapping
from dataclasses import replace

from gainstage.anatomy import Anatomy, Moments, Weight
from gainstage.graph import Shape
from gainstage.planning.choices import constant_entry
from gainstage.planning.entries import Entry
from gainstage.planning.fills import Draw
from gainstage.planning.options import Options, Style


class Ledger:
    """`fixed` has the moments of the parameters that are not to be written."""

    def __init__(self, anatomy: Anatomy, options: Options, fixed: Mapping[str, Moments]) -> None:
        self.anatomy = anatomy
        self.options = options
        self.fixed = fixed
        self.moments = dict(fixed)
        self.entries: dict[str, Entry] = {}

    def shape(self, name: str) -> Shape:
        return self.anatomy.graph.parameters[name].shape

    def is_open(self, name: str) -> bool:
        return name in self.anatomy.graph.parameters and name not in self.fixed and name not in self.entries

    def record(self, name: str, entry: Entry) -> None:
        self.entries[name] = entry = overridden(entry, self.options.overrides.get(name))
        self.moments[name] = Moments(entry.mean, entry.std**2)

    def record_weight(self, weight: Weight, entry: Entry) -> None:
        self.record(weight.name, entry)
        if weight.magnitude and weight.magnitude not in self.fixed:
            reason = "weight norm keeps the scale here, and only the direction in the matrix"
            length = self.entries[weight.name].std / weight.factor
            self.record(
                weight.magnitude, constant_entry("magnitude", self.shape(weight.magnitude), length, reason)
            )


def overridden(entry: Entry, style: Style | None) -> Entry:
    """The entry, unless the style gives a number."""
    if style and style.value is not None:
        constant = constant_entry(entry.role, entry.shape, style.value, "as asked")
        return replace(constant, fan_in=entry.fan_in, fan_out=entry.fan_out, activation=entry.activation)
    if style and style.std is not None:
        padding = entry.fill.profile if entry.role == "embedding" else None
        fill = Draw(style.std, style.distribution or "normal", padding)
        return replace(entry, scheme="fixed", std=style.std, mean=0.0, reason="as asked", fill=fill)
    return entry
