"""Words and numbers, as every view writes them."""

import io
import math
import re
from collections.abc import Sequence

from rich.console import Console, RenderableType
from rich.text import Text

WIDTH = 80
DIGITS = re.compile(r"(\d+)")
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def as_text(renderable: RenderableType, width: int = WIDTH) -> str:
    """A view as plain text, without colour."""
    file = io.StringIO()
    Console(file=file, width=width, color_system=None, force_jupyter=False, legacy_windows=False).print(
        renderable
    )
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def printable(words: str) -> str:
    """Names come from users' models, so their control characters are spelled out, not obeyed."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], words)


def plain(words: str, style: str = "") -> Text:
    return Text(printable(words), style, overflow="fold")


def number(value: float | None, digits: int = 3) -> str:
    """
    >>> number(0.125), number(2.04e-11, 2), number(1234.5, 2), number(None)
    ('0.125', '2e-11', '1234', '-')
    """
    if value is None:
        return "-"
    if math.isfinite(value) and 10**digits - 1 <= abs(value) < 1e5:
        return f"{value:.0f}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}g}")


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def folded_name(names: Sequence[str]) -> str:
    """One name for several that differ only in their numbers, or else the first and how many follow.

    >>> folded_name([f"net.{index}.weight" for index in range(2, 60, 2)])
    'net.{2,4..58}.weight'
    """
    if len({DIGITS.sub("#", name) for name in names}) > 1:
        return f"{names[0]} and {len(names) - 1:,} more"
    pieces = zip(*(DIGITS.split(name) for name in names), strict=True)
    return "".join(_span(list(dict.fromkeys(variants))) for variants in pieces)


def _span(variants: list[str]) -> str:
    if len(variants) == 1:
        return variants[0]
    values = sorted(map(int, variants))
    if len(values) <= 3:
        return "{" + ",".join(map(str, values)) + "}"
    step = values[1] - values[0]
    if not step or values != list(range(values[0], values[-1] + 1, step)):
        return f"{{{len(values)} of {values[0]}..{values[-1]}}}"
    return f"{{{values[0]}..{values[-1]}}}" if step == 1 else f"{{{values[0]},{values[1]}..{values[-1]}}}"
