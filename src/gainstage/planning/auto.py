"""The scheme "auto": for each role, the variance wanted over the variance received."""

import math
from dataclasses import replace

from gainstage.anatomy import Anatomy, Flow, Layer, Outlet, Residual
from gainstage.anatomy.walks import affine_factor, affine_run, before_affine
from gainstage.graph import Input, Multiply, Pointwise
from gainstage.planning.choices import Choice, plain_orthogonal
from gainstage.planning.mirrors import Chains
from gainstage.planning.outputs import output_aim
from gainstage.planning.tables import sum_after
from gainstage.planning.tune import T
from gainstage.theory.curves import Curve


def branch_variance(flow: Flow, residual: Residual, growth: float) -> float:
    """Branches that together add `growth` times the variance with which their stream began."""
    first = residual if residual.placement == "post-norm" else residual.stream.residuals[0]
    level = flow[first.skip].square if first.skip.id in flow.moments else 1.0
    return growth * (level if 0 < level < math.inf else 1.0) / len(residual.stream.residuals)


def activation_variance(curve: Curve | None) -> float:
    """The variance that suits an activation in a shallow network."""
    if curve is None:
        return 1.0
    if curve.frequency:
        return 1 / round(curve.frequency, 1) ** 2
    return min(curve.linear_reach or 1.0, 1.0) ** 2 if curve.bounded else curve.unit_variance


class Auto:
    """`growth` multiplies the variance that residual branches add."""

    def __init__(
        self, anatomy: Anatomy, flow: Flow, chains: Chains, biased: set[Layer], growth: float
    ) -> None:
        self._anatomy = anatomy
        self._flow = flow
        self._chains = chains
        self._biased = biased
        self._growth = growth

    def choose(self, layer: Layer, outlet: Outlet) -> Choice:
        received = self._flow.received(layer)
        if self._is_recurrent(layer):
            structure = plain_orthogonal(layer, layer.weights[0], max(round(layer.fan_out / layer.fan_in), 1))
            return Choice(
                layer.fan_in**-0.5, "orthogonal", "feeds on its own output, step after step", structure
            )
        if not 1e-12 < received < math.inf:
            received = 1.0
        residual = self._anatomy.enclosing.get(layer.node.id)
        if residual and residual.placement != "adapter" and outlet.role != "output":
            # A branch is meant to be faint inside, so nothing there makes up for it.
            received = max(received, 1.0)
            wanted = self._in_branch(layer, outlet, residual)
        else:
            wanted = self._on_main_path(layer, outlet)
        return replace(wanted, std=wanted.std / math.sqrt(received * max(layer.fan_in, 1e-9)))

    def _is_recurrent(self, layer: Layer) -> bool:
        """Its first input is an empty state, and it is used again."""
        return layer.signal.static and len(self._anatomy.applied[layer.weights[0].name]) > 2

    def _on_main_path(self, layer: Layer, outlet: Outlet) -> Choice:
        """The choice's std is that wanted of the product."""
        choice = self._by_role(layer, outlet)
        depth, curve = self._chains.depths.get(layer, 0), outlet.activation
        structure = self._chains.structures.get(layer)
        if obstacle := self._chains.obstacles.get(layer):
            choice = replace(choice, reason=f"{choice.reason}; not mirrored, since {obstacle}")
        if structure is None:
            return choice
        paired = layer in self._chains.paired
        if curve and outlet.role == "hidden" and not obstacle:
            how = "opposite pairs of units pass" if paired else "orthogonal weights pass"
            choice = replace(
                choice, reason=f"{how} the signal through {depth} layers of {curve.name} unchanged"
            )
            if curve.odd_part.slope is None and not outlet.sink.normalised:
                faint = T.faint * min(curve.linear_reach, 2.0) / math.sqrt(depth)
                choice = replace(choice, std=faint, reason=f"{choice.reason}, faint enough to stay linear")
        mirrored = paired or layer.weights[0].name in self._chains.readers
        return replace(choice, scheme="mirrored" if mirrored else "orthogonal", structure=structure)

    def _by_role(self, layer: Layer, outlet: Outlet) -> Choice:
        curve = outlet.activation
        match outlet.role:
            case "output":
                aim = output_aim(self._anatomy, layer)
                return _aim(aim.variance, aim.reason)
            case "adapter out":
                return _aim(0.0, "an adapter starts as no change")
            case "query" | "key" if outlet.attention and not outlet.attention.normalised:
                spread = outlet.attention.scale**2 * outlet.attention.head_size
                if outlet.role == "query" and spread > 1.1:
                    return _aim(
                        T.qk / spread,
                        f"scores are scaled by {outlet.attention.scale:.3g}, so it carries 1/√d",
                    )
                return _aim(T.qk, "attention scores of at most unit variance")
            case "modulation" if self._adjusts_a_default(layer):
                return _aim(T.mod, "modulates another signal, and starts by nearly leaving it alone")
        if (
            outlet.sink.normalised
            and outlet.role in ("hidden", "shortcut", "gate")
            and not self._starts_stream(layer)
        ):
            return _aim(T.normed, "a norm follows, so smaller weights only learn faster")
        if (
            curve
            and curve.frequency
            and layer.fan_in <= 16
            and isinstance(before_affine(self._anatomy.graph, layer.signal).op, Input)
        ):
            # Coordinates need many periods across their range (Sitzmann et al. 2020).
            periods = max(curve.frequency, 30.0) / round(curve.frequency, 1)
            return _aim(periods**2 / (3 * layer.fan_in), "the first layer of a sine network")
        if outlet.role == "gate":
            return _aim(
                min(activation_variance(curve), T.gated), f"a {curve.name if curve else 'plain'} gate"
            )
        if curve is None:
            return _aim(T.level if outlet.sink.normalised else 1.0, "no activation follows: unit variance")
        return _aim(activation_variance(curve), f"the variance that {curve.name} needs")

    def _starts_stream(self, layer: Layer) -> bool:
        total = sum_after(self._anatomy, layer.node)
        return any(node.id in self._anatomy.residuals for node in self._anatomy.graph.consumers(total))

    def _adjusts_a_default(self, layer: Layer) -> bool:
        """Some of its units are used as 1 + scale."""
        graph = self._anatomy.graph
        nodes = [node for outlet in self._anatomy.outlets[layer] for node in outlet.nodes]
        curves = [
            at.op.curve for node in nodes for at in graph.consumers(node) if isinstance(at.op, Pointwise)
        ]
        return any(curve.slope and curve.at(0) for curve in curves)

    def _damping(self, layer: Layer) -> float:
        """What the fixed factors and learned scales after a layer multiply it by."""
        graph, run = self._anatomy.graph, affine_run(self._anatomy.graph, layer.node)
        sides = [
            side
            for node in run
            if isinstance(node.op, Multiply)
            for side in graph.inputs(node)
            if side.static
        ]
        scales = (
            self._flow.parameter(name).square for side in sides for name in graph.parameters_behind(side)
        )
        return affine_factor(run) * math.sqrt(math.prod(scales))

    def _in_branch(self, layer: Layer, outlet: Outlet, residual: Residual) -> Choice:
        branches, curve = len(residual.stream.residuals), outlet.activation
        if outlet.role == "branch end" and outlet.residual:
            count = len(outlet.residual.stream.residuals)
            variance = branch_variance(self._flow, outlet.residual, T.end * self._growth)
            damping = max(self._damping(layer), 1e-9)
            return _aim(
                min(variance / damping**2, max(variance, 1.0)),
                f"ends one of {count} {outlet.residual.placement} branches",
            )
        if self._adjusts_a_default(layer) and any(
            o.role == "modulation" for o in self._anatomy.outlets[layer]
        ):
            return _aim(T.mod, "modulates another signal, and starts by nearly leaving it alone")
        if outlet.role == "value":
            return _aim(
                branches**-T.value, f"small values, so that {branches} branches do not pile up one average"
            )
        if outlet.role != "hidden" or curve is None or not curve.rectifies or outlet.sink.normalised:
            return self._by_role(layer, outlet)
        quiet = layer in self._biased and residual.depth == 2 and T.quiet
        variance, reason = 1.0, f"before {curve.name} in a branch"
        if residual.placement == "norm-free":
            variance = activation_variance(curve) / branches ** (0.5 / max(residual.depth - 1, 1))
        elif residual.placement == "post-norm" and not quiet:
            variance = branches**-T.postup
        return replace(_aim(variance, reason), bias=-T.quiet * math.sqrt(variance) if quiet else 0.0)


def _aim(variance: float, reason: str) -> Choice:
    return Choice(math.sqrt(variance), "auto", reason)
