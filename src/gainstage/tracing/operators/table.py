"""The table from torch's operators to the rules that lower them."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from gainstage.graph import Node
from gainstage.tracing.builder import Builder
from gainstage.tracing.calls import Call

Rule: TypeAlias = Callable[[Builder, Call], Node | Sequence[Node] | None]
"""Adds a call's nodes, and returns one for each of its first results. None means that it cannot."""

RULES: dict[str, Rule] = {}


def lowers(names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for the operators named, as `operator_name` spells them."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register
