"""How the calls of a traced run are carried out."""

from typing import Any

from torch import Tensor

from gainstage.tracing.calls import Call
from gainstage.tracing.torch_internals import has_values, map_tensors, real_values, untraced


class Execution:
    """As the model asks."""

    def run(self, call: Call) -> Any:
        return call.run()

    def require_real(self, tensor: Tensor | None = None) -> None:
        """Hears that the tensor's values are about to be read or, without one, that hidden code has run."""


class OnMeta(Execution):
    """In a model of shapes, what is known keeps its values: the target, and buffers of one number."""

    def run(self, call: Call) -> Any:
        with untraced():
            known = call.operands and all(map(has_values, call.operands))
            mixed = len({tensor.device.type for tensor in call.operands if tensor.ndim}) > 1
        if known:
            with real_values():
                return call.run()
        if not mixed or call.writes:
            return call.run()
        args, kwargs = map_tensors(lambda tensor: tensor.to("meta"), (call.args, call.kwargs))
        return call.function(*args, **kwargs)
