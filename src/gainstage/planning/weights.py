"""The weights of layers, slice by slice, and the biases that go with their choices."""

import math
from dataclasses import replace
from statistics import fmean

import numpy as np

from gainstage.anatomy import Flow, Layer, Moments, Outlet, Weight
from gainstage.anatomy.walks import before_affine
from gainstage.planning.auto import Auto, activation_variance
from gainstage.planning.choices import Choice, Part, constant_entry, weight_entry
from gainstage.planning.fills import Profile
from gainstage.planning.ledger import Ledger
from gainstage.planning.outputs import output_aim
from gainstage.planning.textbook import textbook


class Weights:
    """A parameter's first use decides it. Further uses decide only rows that earlier ones left out."""

    def __init__(self, ledger: Ledger, flow: Flow, auto: Auto) -> None:
        self._ledger = ledger
        self._anatomy = ledger.anatomy
        self._flow = flow
        self._auto = auto
        self._parts: dict[str, list[Part]] = {}

    def decide(self, layer: Layer) -> dict[int, float]:
        """Tells the flow the operand's size. Returns, by node, each packed slice's size over the whole's."""
        if not any(self._ledger.is_open(weight.name) for weight in layer.weights):
            return {}
        fresh, stds = [], []
        for weight in layer.weights:
            if not self._ledger.is_open(weight.name):
                stds.append(math.sqrt(self._ledger.moments[weight.name].square) * weight.factor)
                continue
            parts = self._new_parts(layer, weight)
            fresh += parts
            known = self._parts[weight.name] = self._parts.get(weight.name, []) + parts
            stds += [part.choice.std for part in parts or known[:1]]
        square = fmean([std * std for std in stds] or [0.0])
        self._flow.moments[layer.operand.id] = Moments(0.0, square)
        if len(fresh) == 1:
            self._decide_bias(fresh[0])
        if len(self._anatomy.outlets[layer]) == 1 or not square:
            return {}
        return {node.id: part.choice.std / math.sqrt(square) for part in fresh for node in part.outlet.nodes}

    def wanted(self, layer: Layer) -> float:
        """The mean square to which calibration should bring a layer's product, or 0 to leave it."""
        parts = self._parts.get(layer.weights[0].name)
        if not parts or parts[0].choice.scheme == "fixed":
            return 0.0
        if self._is_auto(parts[0].weight):
            return self._flow[layer.node].square
        return activation_variance(parts[0].outlet.activation)

    def finish(self) -> None:
        for name, parts in self._parts.items():
            entry = weight_entry(parts, self._ledger.options.style_of(name).distribution)
            if profile := self._target_scales(parts[0]):
                entry = replace(entry, fill=replace(entry.fill, profile=profile))
            self._ledger.record_weight(parts[0].weight, entry)

    def _new_parts(self, layer: Layer, weight: Weight) -> list[Part]:
        outlets, known = self._anatomy.outlets[layer], self._parts.get(weight.name, [])
        rows = None if weight.whole and len(outlets) == 1 else layer.rows(self._anatomy.graph, weight)
        if any(rows is None or part.rows is None or np.isin(part.rows, rows).any() for part in known):
            return []
        if rows is None:
            return [Part(layer, weight, outlets[-1], self._choose(layer, weight, outlets[-1]), None)]
        slices = ((outlet, rows if outlet.units is None else rows[outlet.units]) for outlet in outlets)
        return [
            Part(layer, weight, outlet, self._choose(layer, weight, outlet), own[own >= 0])
            for outlet, own in slices
            if own.max() >= 0
        ]

    def _is_auto(self, weight: Weight) -> bool:
        style = self._ledger.options.style_of(weight.name)
        return style.scheme == "auto" and style.mode is None and style.gain is None

    def _choose(self, layer: Layer, weight: Weight, outlet: Outlet) -> Choice:
        options = self._ledger.options
        style = options.style_of(weight.name)
        if style.std is not None or style.value is not None:
            return Choice((style.std or 0.0) * weight.factor, "fixed", "as asked")
        if self._is_auto(weight) or (
            self._adapts_a_kept_layer(outlet) and weight.name not in options.overrides
        ):
            choice = self._auto.choose(layer, outlet)
        else:
            choice = textbook(layer, outlet, style, slices=len(self._anatomy.outlets[layer]))
        # A direction of length zero is NaN.
        return replace(choice, std=1e-4) if weight.normalised and not choice.std else choice

    def _adapts_a_kept_layer(self, outlet: Outlet) -> bool:
        if outlet.role != "adapter out" or outlet.residual is None:
            return False
        base = self._anatomy.layers.get(before_affine(self._anatomy.graph, outlet.residual.skip).id)
        return base is None or base.weights[0].name in self._ledger.fixed

    def _target_scales(self, part: Part) -> Profile | None:
        """A factor for each output of a regression, whose targets may differ in scale."""
        weight = part.weight
        if part.outlet.role != "output" or not self._is_auto(weight) or not weight.whole or weight.normalised:
            return None
        scales = output_aim(self._anatomy, part.layer).unit_scales
        if scales is None or not weight.out_axes or len(weight.out_axes) > 1:
            return None
        return Profile(weight.out_axes[0], tuple(scales.tolist()))

    def _decide_bias(self, part: Part) -> None:
        """Replaces a bias of zero, where the layer calls for another."""
        value, reason = (
            part.choice.bias,
            "sparse units share less across tokens, which the stream would pile up",
        )
        curve, relu_bias = part.outlet.activation, self._ledger.options.relu_bias
        if relu_bias and curve and curve.rectifies and not part.outlet.sink.normalised:
            value, reason = relu_bias, "relu_bias keeps the units awake"
        if not value or part.layer not in self._anatomy.biases:
            return
        name, use = self._anatomy.biases[part.layer]
        if name not in self._ledger.fixed and len(self._anatomy.uses[name]) == 1:
            self._ledger.record(
                name, constant_entry("bias", self._ledger.shape(name), value / use.factor, reason)
            )
            for side in self._anatomy.graph.inputs(use.node):
                if side.static and side.id in self._flow.moments:
                    self._flow.moments[side.id] = self._ledger.moments[name].scaled(use.factor)
