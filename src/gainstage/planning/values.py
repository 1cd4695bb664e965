"""What a parameter holds before planning, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Values:
    """A summary of a tensor, or of a sample of a large one.

    `trained` is None where the tensor is too small or too plain to tell. `loaded` says that it is known
    to have come from a checkpoint. `designed` marks a table that follows a formula. `updates` counts the
    writes to it in this process, since gainstage last wrote it.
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

    @property
    def zero(self) -> bool:
        return self.constant and self.largest == 0
