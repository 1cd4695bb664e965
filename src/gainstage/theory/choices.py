"""Refuse a name that is not on offer."""

from collections.abc import Collection

from gainstage.errors import GainstageError


def require_choice(kind: str, name: object, choices: Collection[str]) -> None:
    """Raise unless `name` is one of `choices`, listing them."""
    if not isinstance(name, str) or name not in choices:
        raise GainstageError(f"Unknown {kind} {name!r}. Use one of {', '.join(map(repr, choices))}.")
