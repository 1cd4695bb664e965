"""The kinds of finding. Each is a module of `findings`, whose docstring is its page in the manual."""

import importlib
import inspect
from types import ModuleType

from gainstage.errors import GainstageError

# In the order that the signal travels, which breaks ties between findings at one place.
CODES = (
    "input-scale", "uninitialized", "weight-outliers", "symmetric-units", "cloned-layers", "norm-gain",
    "fan-mismatch", "residual-growth", "attention-scale", "vanishing-signal", "exploding-signal", "dead-units",
    "saturated-units", "rank-collapse", "non-finite", "output-activation", "loss-broadcast", "initial-loss",
    "batch-mixing", "unregistered-parameter", "no-gradient", "vanishing-gradient", "exploding-gradient",
    "update-ratio",
)  # fmt: skip


def module_of(code: str) -> ModuleType:
    if code not in CODES:
        raise GainstageError(f"There is no finding {code!r}. Choose one of: {', '.join(CODES)}.")
    return importlib.import_module(f"gainstage.checkup.findings.{code.replace('-', '_')}")


def explanation(code: str) -> str:
    """A finding's description in Markdown: a line of summary, then why it matters and how to mend it.

    >>> explanation("dead-units").splitlines()[0]
    'Units of a rectifier that no sample turns on.'
    """
    return inspect.getdoc(module_of(code)) or ""
