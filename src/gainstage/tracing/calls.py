"""One call into torch, and the tensors inside nested arguments."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

_OPERATORS = {
    "radd": "add", "iadd": "add", "isub": "sub", "subtract": "sub", "rmul": "mul", "imul": "mul",
    "multiply": "mul", "truediv": "div", "itruediv": "div", "idiv": "div", "divide": "div",
    "true_divide": "div", "rtruediv": "rdiv", "ipow": "pow", "concat": "cat", "concatenate": "cat",
}  # fmt: skip


def operator_name(function: Callable[..., Any]) -> str:
    """One name for every spelling: `torch.add`, `add_`, `+` and `aten.add.Tensor` are all "add"."""
    name: str = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":
        name = getattr(getattr(function, "__self__", None), "__name__", name)
    library = getattr(getattr(function, "default", function), "namespace", "aten")
    name = name.partition(".")[0].strip("_")
    if library != "aten":
        return f"{library}::{name}"
    name = name.removeprefix("special_").removeprefix("linalg_")
    return _OPERATORS.get(name, name)


@cache
def _describe(function: Callable[..., Any]) -> tuple[str, bool]:
    spelling = getattr(function, "__name__", "").partition(".")[0]
    name = operator_name(function)
    augmented = spelling.startswith("__i") and name in ("add", "sub", "mul", "div", "pow")
    in_place = spelling.endswith("_") and not spelling.endswith("__") and name != "requires_grad"
    return name, augmented or in_place or name in ("setitem", "set")


@dataclass(slots=True)
class Call:
    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    writes: bool
    operands: list[Tensor]
    result: Any = None

    @classmethod
    def of(cls, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        """A call that has yet to be made. `writes` says whether it changes its first argument."""
        name, writes = _describe(function)
        operands = list(tensors_in((*args, *kwargs.values())))
        return cls(function, name, args, kwargs, writes or bool(kwargs.get("inplace")), operands)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def get(self, position: int, *keywords: str, default: Any = None) -> Any:
        """An argument, however it was passed."""
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[keyword] for keyword in keywords if keyword in self.kwargs), default)

    @property
    def first(self) -> Any:
        return self.get(0, "input", "self", "tensors", "x")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result, or of the first of several."""
        return tuple(next(tensors_in(self.result)).shape)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Every tensor in nested tuples, lists, mappings, distributions and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            if isinstance(item, Tensor):
                yield item
            elif item is not None and not isinstance(item, int | float | str):
                yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, Distribution):
        yield from tensors_in(vars(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])


def carries_values(tensor: Tensor) -> bool:
    """Unlike indices and masks."""
    return tensor.is_floating_point() or tensor.is_complex()


def negative_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """A `dim` argument as negative axes. None, or an empty list, means all of them."""
    listed = [axes] if isinstance(axes, int) else axes or range(rank)
    return tuple(sorted(axis % rank - rank for axis in listed)) if rank else ()
