"""What a parameter holds before planning, as plain data."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Values:
    """A summary of a tensor, or of a sample of a large one.

    `trained` is None where the tensor is too small or too plain to tell. `loaded` says that it is known
    to have come from a checkpoint. `designed` marks a matrix that follows a formula or a pattern.
    `updates` counts the writes to it in this process, since gainstage last wrote it.
    """

    mean: float
    std: float
    largest: float
    constant: bool = False
    garbage: bool = False
    trained: bool | None = None
    loaded: bool = False
    designed: bool = False
    updates: int = 0
    single: bool = False

    @property
    def typed(self) -> bool:
        """A constant that someone set. A `single` value is constant anyway, so it must be a round number."""
        return self.constant and (
            not self.single or math.isclose(self.mean, float(f"{self.mean:.2g}"), rel_tol=1e-6)
        )

    @property
    def zero(self) -> bool:
        return self.constant and self.largest == 0
