"""A weight takes part in the forward pass, but no optimizer will ever move it.

Layers in a plain Python list or dict are missing from `model.parameters()`, and so from the optimizer, the
checkpoint and `.to(device)`. A layer that is replaced after the optimizer was built is missing from that.

Use `nn.ModuleList`, `nn.ModuleDict` or `nn.Parameter`, and build the optimizer last. Freeze what should not
train with `requires_grad_(False)`.
"""

from torch import Tensor, nn

from gainstage.checkup.evidence import Evidence
from gainstage.checkup.suspicions import Suspicion, and_others
from gainstage.checkup.torch_internals import REGISTRIES
from gainstage.checkup.updates import held_by
from gainstage.graph import Parameter
from gainstage.tracing import tensors_in


def find(evidence: Evidence) -> Suspicion | None:
    optimizers = evidence.subject.optimizers
    held = set(held_by(*optimizers))
    found = _outside_the_model(evidence, held) or _made_in_forward(evidence, held)
    return found or (_outside_the_optimizer(evidence, held) if optimizers else None)


def _outside_the_model(evidence: Evidence, held: set[Tensor]) -> Suspicion | None:
    strays = set(evidence.measured.strays)
    modules = evidence.subject.model.named_modules() if strays else ()
    for name, module in modules:
        for attribute, value in vars(module).items():
            if attribute in REGISTRIES or not (found := strays.intersection(_within(value))):
                continue
            container = "nn.ModuleDict" if isinstance(value, dict) else "nn.ModuleList"
            if isinstance(value, Tensor):
                fix = f"self.{attribute} = nn.Parameter(...)"
            else:
                fix = f"self.{attribute} = {'nn.ParameterList' if any(tensors_in(value)) else container}(...)"
            unknown = (n for n in evidence.graph if isinstance(n.op, Parameter) and not n.op.registered)
            return Suspicion(
                "warning" if found <= held else "error",
                next((user for node in unknown for user in evidence.graph.consumers(node)), None),
                f"`{attribute}` of {name or 'the model'} holds {len(found)} trainable tensors that "
                "model.parameters() does not list, so they are neither trained nor saved.",
                fix,
                name,
                {"tensors": len(found)},
                explains=frozenset(),
            )
    return None


def _made_in_forward(evidence: Evidence, held: set[Tensor]) -> Suspicion | None:
    if not evidence.measured.strays or held & set(evidence.measured.strays):
        return None
    graph = evidence.graph
    for node in graph:
        # The loss may have weights of its own.
        is_stray = isinstance(node.op, Parameter) and not node.op.registered and len(node.shape) > 1
        if is_stray and node.id < max(graph.outputs, default=0):
            return Suspicion(
                "error",
                graph.consumers(node)[0],
                f"`{node.call}` uses a weight of shape {list(node.shape)} that belongs to no module of the "
                "model. A layer that is built inside forward is drawn anew at each call, and never trained.",
                "Build the layer in __init__, as an attribute of the module.",
                explains=frozenset(),
            )
    return None


def _within(value: object, depth: int = 3) -> list[Tensor]:
    if isinstance(value, nn.Module):
        return list(value.parameters())
    if isinstance(value, list | tuple | dict | set) and depth:
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in _within(item, depth - 1)]
    return [value] if isinstance(value, Tensor) else []


def _outside_the_optimizer(evidence: Evidence, held: set[Tensor]) -> Suspicion | None:
    names = [name for name in evidence.measured.gradients if evidence.parameters[name] not in held]
    if not names:
        return None
    stale = held - {*evidence.parameters.values(), *evidence.measured.strays}
    why = f" It holds {len(stale)} tensors that the model no longer has." if stale else ""
    return Suspicion(
        "error" if stale else "warning",
        evidence.first_use(names[0]),
        f"{names[0]} gets a gradient, but the optimizer does not hold it.{and_others(names)}{why}",
        "Build the optimizer last, from model.parameters(), or freeze what should not train.",
        names[0],
        {"tensors": len(names)},
        explains=frozenset(),
    )
