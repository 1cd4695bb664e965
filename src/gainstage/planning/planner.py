"""One pass over the graph, deciding each parameter as the signal reaches it."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gainstage.anatomy import Anatomy, Flow, Layer, Moments, Outlet, Use, Weight
from gainstage.anatomy.units import Labels
from gainstage.anatomy.walks import before_affine
from gainstage.graph import Parameter, Recurrent
from gainstage.planning.auto import GAIN_GROWTH, Auto, activation_variance, branch_variance
from gainstage.planning.choices import Choice, Part, constant_entry, weight_entry
from gainstage.planning.entries import Entry
from gainstage.planning.fills import Draw, Profile
from gainstage.planning.mirrors import Chains
from gainstage.planning.options import Options, Style
from gainstage.planning.outputs import output_aim
from gainstage.planning.recurrent import recurrent_entries
from gainstage.planning.tables import sum_after, table_entry
from gainstage.planning.textbook import textbook
from gainstage.planning.ties import Correction

_TABLES = ("embedding", "position", "token")
# For values that would be kept, had they ever been set.
_NEUTRAL = {"scale": 1.0, "slope": 0.25, "function argument": 0.0}


class Pass:
    """`fixed` has the moments of the parameters that are not to be written."""

    def __init__(
        self,
        anatomy: Anatomy,
        options: Options,
        fixed: Mapping[str, Moments],
        inputs: Mapping[str, Moments],
        chains: Chains,
        correction: Correction,
    ) -> None:
        self._anatomy = anatomy
        self._options = options
        self._fixed = fixed
        self._correction = correction
        self._moments = dict(fixed)
        self._parts: dict[str, list[Part]] = {}
        self._biases = {layer: bias for layer, bias in anatomy.biases.items() if bias[0] not in fixed}
        self.entries: dict[str, Entry] = {}
        self.wanted: dict[Layer, float] = {}
        self.flow = Flow(
            anatomy.graph, anatomy.layers, self._moments, inputs, planning=True, mirrored=chains.readers
        )
        self._auto = Auto(anatomy, self.flow, chains, self._biases, correction.growth)

    def run(self) -> "Pass":
        graph, flow = self._anatomy.graph, self.flow
        # Attention averages its values, which matters where a stream sums it with other branches.
        shares = {at.mix.id: 0.3 for at in self._anatomy.attentions if at.mix.id in self._anatomy.enclosing}
        for node in graph:
            if isinstance(node.op, Parameter) and self._is_open(node.op.name):
                self._decide_by_use(node.op.name)
            elif isinstance(node.op, Recurrent):
                for weight, entry in recurrent_entries(graph, flow, node, node.op, self._options.style_of):
                    if self._is_open(weight.name):
                        self._set(weight.name, entry)
                        self._set_magnitude(weight, entry.std)
            elif layer := self._anatomy.layers.get(node.id):
                shares.update(self._decide_layer(layer))
            flow.advance(node)
            if (layer := self._anatomy.layers.get(node.id)) and (
                parts := self._parts.get(layer.weights[0].name)
            ):
                if self._options.style_of(layer.weights[0].name).scheme == "auto":
                    self.wanted[layer] = flow[node].square if parts[0].choice.scheme != "fixed" else 0.0
                else:
                    self.wanted[layer] = activation_variance(parts[0].outlet.activation)
            if node.id in shares:
                flow.moments[node.id] = flow[node].scaled(shares[node.id])
        for name, _ in self._biases.values():
            if self._is_open(name):
                self._set(
                    name, constant_entry("bias", graph.parameters[name].shape, 0.0, "biases start at zero")
                )
        for name, parts in self._parts.items():
            entry = weight_entry(parts, self._options.style_of(name).distribution)
            self._set(name, self._with_target_scales(entry, parts[0]))
            self._set_magnitude(parts[0].weight, entry.std)
        return self

    def _is_open(self, name: str) -> bool:
        return name in self._anatomy.graph.parameters and name not in self._fixed and name not in self.entries

    def _awaits_decision(self, layer: Layer) -> bool:
        return layer.node.id not in self.flow.moments and self._is_open(layer.weights[0].name)

    def _set(self, name: str, entry: Entry) -> None:
        self.entries[name] = entry = overridden(entry, self._options.overrides.get(name))
        self._moments[name] = Moments(entry.mean, entry.std**2)

    def _set_magnitude(self, weight: Weight, std: float) -> None:
        if weight.magnitude and weight.magnitude not in self._fixed:
            shape = self._anatomy.graph.parameters[weight.magnitude].shape
            reason = "weight norm keeps the scale here, and only the direction in the matrix"
            self._set(weight.magnitude, constant_entry("magnitude", shape, std / weight.factor, reason))

    def _decide_layer(self, layer: Layer) -> dict[int, float]:
        """Decides a layer's weights and bias. Returns how each packed slice compares with the whole."""
        outlets, shares, squares = self._anatomy.outlets[layer], {}, []
        for weight in layer.weights:
            known = self._parts.get(weight.name, [])
            if not self._is_open(weight.name):
                if len(layer.weights) > 1:
                    squares.append(self._moments[weight.name].square * weight.factor**2)
                continue
            rows = None if weight.whole and len(outlets) == 1 else layer.rows(self._anatomy.graph, weight)
            if known and (rows is None or not _has_new_rows(known, rows)):
                squares.append((known[0].std * weight.factor) ** 2)
                continue
            parts = []
            for outlet in outlets if rows is not None else outlets[-1:]:
                own = None if rows is None else rows if outlet.units is None else rows[outlet.units]
                if own is None or (own := own[own >= 0]).size:
                    parts.append(Part(layer, weight, outlet, self._choose(layer, weight, outlet), own))
            self._parts[weight.name] = known + parts
            squares += [part.choice.std**2 for part in parts]
            shares.update({node.id: part.choice.std for part in parts for node in part.outlet.nodes})
            if parts and layer in self._biases and self._is_open(self._biases[layer][0]):
                self._decide_bias(layer, parts)
        if not squares:
            return {}
        square = sum(squares) / len(squares)
        self.flow.moments[layer.operand.id] = Moments(0.0, square)
        return (
            {node: std / math.sqrt(square) for node, std in shares.items()}
            if len(outlets) > 1 and square
            else {}
        )

    def _choose(self, layer: Layer, weight: Weight, outlet: Outlet) -> Choice:
        style = self._options.style_of(weight.name)
        if style.std is not None or style.value is not None:
            return Choice((style.std or 0.0) * weight.factor, "fixed", "as asked")
        is_adapter = self._adapts_a_kept_layer(outlet) and weight.name not in self._options.overrides
        if is_adapter or (style.scheme == "auto" and style.mode is None and style.gain is None):
            choice = self._auto.choose(layer, outlet)
        else:
            choice = textbook(layer, outlet, style, slices=len(self._anatomy.outlets[layer]))
        if weight.normalised and not choice.std:
            # A direction of length zero is NaN.
            choice = replace(choice, std=1e-4)
        return choice

    def _adapts_a_kept_layer(self, outlet: Outlet) -> bool:
        if outlet.role != "adapter out" or outlet.residual is None:
            return False
        base = self._anatomy.layers.get(before_affine(self._anatomy.graph, outlet.residual.skip).id)
        return base is None or base.weights[0].name in self._fixed

    def _with_target_scales(self, entry: Entry, part: Part) -> Entry:
        if part.outlet.role != "output" or part.choice.scheme not in ("auto", "mirrored", "orthogonal"):
            return entry
        scales = output_aim(self._anatomy, part.layer).unit_scales
        if scales is None or self._options.style_of(part.weight.name).scheme != "auto":
            return entry
        if not part.weight.whole or len(part.weight.out_axes or ()) != 1:
            return entry
        profile = Profile((part.weight.out_axes or (0,))[0], tuple(scales.tolist()))
        return replace(entry, fill=replace(entry.fill, profile=profile))

    def _decide_bias(self, layer: Layer, parts: list[Part]) -> None:
        name, use = self._biases[layer]
        shape, outlet = self._anatomy.graph.parameters[name].shape, parts[0].outlet
        value, reason = parts[0].choice.bias if len(parts) == 1 else 0.0, "biases start at zero"
        rectified = (
            len(parts) == 1
            and outlet.activation
            and outlet.activation.rectifies
            and not outlet.sink.normalised
        )
        if rectified and self._options.relu_bias:
            value, reason = self._options.relu_bias, "relu_bias keeps the units awake"
        elif value:
            reason = "sparse units share less across samples, which a stream would pile up"
        self._set(name, constant_entry("bias", shape, value / (use.factor or 1.0), reason))
        self._refresh(use, name)

    def _refresh(self, use: Use, name: str) -> None:
        """A bias may have been read before its layer was decided."""
        for source in self._anatomy.graph.inputs(use.node):
            if source.static and source.id in self.flow.moments:
                self.flow.moments[source.id] = self._moments[name].scaled(use.factor)

    def _decide_by_use(self, name: str) -> None:
        uses = self._anatomy.uses[name]
        use = next((use for use in uses if use.role in _TABLES), uses[0] if uses else None)
        if use is None or use.role == "opaque" or (name in self._anatomy.applied and use.role != "embedding"):
            return
        if entry := self._entry_by_use(name, use):
            self._set(name, entry)

    def _entry_by_use(self, name: str, use: Use) -> Entry | None:
        anatomy, style = self._anatomy, self._options.style_of(name)
        shape = anatomy.graph.parameters[name].shape
        if use.role in _TABLES:
            scale = self._correction.tables.get(sum_after(anatomy, use.node).id, 1.0)
            return table_entry(anatomy, name, use, style.distribution, scale)
        if use.role == "norm gain":
            gain, reason = 1.0, "effective gain 1"
            residual = anatomy.branch_ends.get(use.node.id)
            if residual and style.scheme == "auto":
                gain = min(
                    math.sqrt(branch_variance(self.flow, residual, GAIN_GROWTH * self._correction.growth)),
                    1.0,
                )
                reason = f"ends one of {len(residual.stream.residuals)} branches: effective gain {gain:.3g}"
            return constant_entry(use.role, shape, (gain - use.offset) / use.factor, reason)
        if use.role in _NEUTRAL:
            return constant_entry(use.role, shape, _NEUTRAL[use.role], "it was never filled")
        layer = anatomy.layers.get(use.owner.id) if use.owner else None
        if layer and style.scheme == "auto" and anatomy.outlets[layer][0].role == "output":
            aim = output_aim(anatomy, layer)
            if aim.bias_reason and math.prod(shape) == layer.width == max(shape, default=1):
                return constant_entry("bias", shape, np.asarray(aim.bias) / use.factor, aim.bias_reason)
        if layer and anatomy.biases[layer][0] == name and self._awaits_decision(layer):
            self._moments[name] = Moments(0.0, 0.0)
            return None
        return constant_entry(use.role, shape, 0.0, "biases start at zero")


def _has_new_rows(known: list[Part], rows: Labels) -> bool:
    return not any(part.rows is None or np.isin(part.rows, rows).any() for part in known)


def overridden(entry: Entry, style: Style | None) -> Entry:
    if style and style.value is not None:
        return replace(
            constant_entry(entry.role, entry.shape, style.value, "as asked"),
            fan_in=entry.fan_in, fan_out=entry.fan_out, activation=entry.activation,
        )  # fmt: skip
    if style and style.std is not None:
        profile = entry.fill.profile if entry.role == "embedding" else None
        fill = Draw(style.std, style.distribution or "normal", profile)
        return replace(entry, scheme="fixed", std=style.std, mean=0.0, reason="as asked", fill=fill)
    return entry
