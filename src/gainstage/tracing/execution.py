"""How the calls of a traced run are carried out."""

from typing import Any

from torch import Tensor

from gainstage.tracing.calls import Call


class Execution:
    """As the model asks."""

    def run(self, call: Call) -> Any:
        return call.run()

    def require_real(self, tensor: Tensor | None = None) -> None:
        """Hears that the tensor's values are about to be read or, without one, that hidden code has run."""
