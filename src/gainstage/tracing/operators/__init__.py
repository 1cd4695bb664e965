"""Rules that lower torch's operators to graph nodes, one family a file."""

from functools import cache

from gainstage.tracing.operators import elementwise, losses, moves, norms, products, recurrent, reductions
from gainstage.tracing.operators.table import RULES, Rule
from gainstage.tracing.torch_internals import is_pointwise

__all__ = ["elementwise", "losses", "moves", "norms", "products", "recurrent", "reductions", "rule_for"]


@cache
def rule_for(name: str) -> Rule | None:
    return RULES.get(name) or (elementwise.elementwise if is_pointwise(name) else None)
