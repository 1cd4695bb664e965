"""A plan in the terminal: what each parameter gets, and why."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from gainstage.planning.entries import Decisions, Entry
from gainstage.render.text import DIGITS, count, folded_name, number, plain

# Past this many rows, parameters that get the same treatment share a row whatever their names.
_MOST_ROWS = 30


def plan_view(decisions: Decisions) -> RenderableType:
    """The plan as a table, with repeated blocks folded into one row."""
    parts: list[RenderableType] = [_headline(decisions)]
    if decisions:
        parts += ["", _table(decisions)]
    parts += _left_alone("Kept as they are", "bold", decisions.kept)
    parts += _left_alone("Not placed, so left as they are", "bold yellow", decisions.unknown)
    if decisions.notes:
        parts += ["", *(Text.assemble(("note: ", "cyan"), plain(note)) for note in decisions.notes)]
    return Group(*parts)


def _headline(decisions: Decisions) -> Text:
    others = {"kept": decisions.kept, "not placed": decisions.unknown}
    tally = [count(len(decisions), "parameter")]
    tally += [f"{len(names):,} {label}" for label, names in others.items() if names]
    return plain(f"Plan '{decisions.scheme}', seed {decisions.seed}: {', '.join(tally)}", "bold")


def _table(decisions: Decisions) -> Table:
    def treatment(name: str) -> Hashable:
        entry = decisions[name]
        return entry.role, entry.scheme, _wording(entry.reason)

    columns = Column("parameter", ratio=5), Column("gets", ratio=3), Column("why", ratio=8)
    table = Table(*columns, box=None, pad_edge=False, expand=True, header_style="dim")
    for names in _fold(decisions, treatment):
        entries = [decisions[name] for name in names]
        why = plain(f"{entries[0].role}: ", "dim") + _reason(names, [entry.reason for entry in entries])
        table.add_row(plain(folded_name(names), "bold"), plain(_values(entries)), why)
    return table


def _values(entries: list[Entry]) -> str:
    drawn = any(entry.std for entry in entries)
    values = [entry.std if drawn else entry.mean for entry in entries]
    span = " to ".join(dict.fromkeys(map(number, (min(values), max(values)))))
    return f"{entries[0].scheme}\nstd {span}" if drawn else span


def _left_alone(title: str, style: str, reasons: Mapping[str, str]) -> Iterator[RenderableType]:
    if reasons:
        yield ""
        yield Text(title, style)
    for names in _fold(reasons, lambda name: _wording(reasons[name])):
        why = _reason(names, [reasons[name] for name in names])
        yield Padding.indent(plain(f"{folded_name(names)}: ") + why, 2)


def _reason(names: list[str], reasons: list[str]) -> Text:
    aside = "" if len(set(reasons)) == 1 else f" (figures for {names[0]})"
    return plain(reasons[0] + aside)


def _wording(reason: str) -> str:
    return DIGITS.sub("", reason).replace(".", "")


def _fold(names: Iterable[str], treatment: Callable[[str], Hashable]) -> list[list[str]]:
    rows = _grouped(names, lambda name: (DIGITS.sub("#", name), treatment(name)))
    return rows if len(rows) <= _MOST_ROWS else _grouped(names, treatment)


def _grouped(names: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return list(groups.values())
