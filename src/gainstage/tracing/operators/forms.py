"""What can be known of a call without computing it.

Most large operators work row by row, so the same call on no rows tells the shape and type of the result.
"""

from typing import Any

from torch import Tensor

from gainstage.tracing.calls import Call, tensors_in
from gainstage.tracing.operators import elementwise, moves, norms, products, reductions, rule_for

_PRODUCTS = (products.linear, products.convolution, products.matmul, products.addmm)
_BY_FIRST = (
    *(products.linear, products.convolution, moves.dropout, reductions.pool),
    *(norms.layer_norm, norms.group_norm, norms.batch_norm, norms.softmax),
)
_OTHERS_BY_FIRST = frozenset(["mean", "sum", "contiguous", "clone", "grouped_mm"])
_BROADCASTING = (*_PRODUCTS, products.attention, elementwise.elementwise)
_LIKE_THE_SECOND = frozenset(["to", "type_as", "view_as", "reshape_as", "expand_as"])
_QUERIES = frozenset([
    "size", "dim", "ndimension", "numel", "nelement", "len", "stride", "storage_offset", "element_size",
    "is_contiguous", "is_floating_point", "is_complex", "get_device", "register_hook", "retain_grad",
])  # fmt: skip


def is_choice(call: Call) -> bool:
    """It finds the places of the highest values along an axis."""
    position = {"topk": 2, "argmax": 1, "max": 1}.get(call.name)
    along = call.get(position, "dim", default=-1 if call.name == "topk" else None) if position else None
    return isinstance(along, int) and len(call.operands) == 1 and bool(call.args)


def keeps_order(call: Call) -> bool:
    """Whether the result lies in memory as its first operand does, which decides what can be viewed how."""
    return rule_for(call.name) in (elementwise.elementwise, products.attention, moves.dropout)


def is_query(call: Call) -> bool:
    """It asks about a tensor's form. An attribute that is a tensor, such as `.T`, is only a view."""
    return call.name in _QUERIES or getattr(call.function, "__name__", "") == "__get__"


def read_operands(call: Call) -> list[Tensor]:
    """The operands whose values matter, and not just their shape, type or device."""
    if call.name in _LIKE_THE_SECOND:
        return call.operands[:1]
    asks_form = is_query(call) or call.name.startswith("new_") or "_like" in call.name
    return call.operands[1:] if asks_form else call.operands


def without_rows(call: Call) -> tuple[Call, list[Tensor]]:
    """The call with no rows in the operands that give the result its own, and those operands, if any."""
    arguments: dict[Any, Any] = {**dict(enumerate(call.args)), **call.kwargs}
    rows = []
    for key in _row_keys(call, arguments):
        whole = list(tensors_in(arguments[key]))
        empty = [tensor[:0] for tensor in whole]
        arguments[key] = empty[0] if isinstance(arguments[key], Tensor) else empty
        rows += [tensor for tensor in whole if tensor.numel()]
    args = tuple(arguments.pop(position) for position in range(len(call.args)))
    return Call.of(call.function, args, arguments), rows


def _row_keys(call: Call, arguments: dict[Any, Any]) -> list[Any]:
    ranks = {key: value.ndim for key, value in arguments.items() if isinstance(value, Tensor)}
    rule, highest = rule_for(call.name), max(tensor.ndim for tensor in call.operands)
    if highest < 2 or "out" in ranks:
        return []
    if call.name == "cat":
        return [0] if call.args and call.get(1, "dim", "axis", default=0) not in (0, -highest) else []
    if rule in _BY_FIRST or call.name in _OTHERS_BY_FIRST or (rule in _PRODUCTS and highest == 2):
        left = int(rule is products.addmm or call.name == "rmatmul")
        return [left] if ranks.get(left, 0) > 1 else []
    if rule in _BROADCASTING:
        return [key for key, rank in ranks.items() if rank == highest]
    # Indices that do not fit are left for the real call to refuse.
    if call.name == "embedding" and ranks.get(0) and ranks.get(1) and not call.kwargs.get("max_norm"):
        return [0] if _all_below(call.args[0], len(call.args[1])) else []
    if call.name == "cross_entropy" and ranks.get(0, 0) > 1 and ranks.get(1):
        logits, labels = call.args[:2]
        counted = labels[labels != call.kwargs["ignore_index"]]
        return [0, 1] if len(labels) == len(logits) and _all_below(counted, logits.shape[1]) else []
    return []


def _all_below(indices: Tensor, count: int) -> bool:
    return not indices.is_floating_point() and bool(((indices >= 0) & (indices < count)).all())
