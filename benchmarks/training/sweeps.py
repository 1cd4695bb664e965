"""Each start's own learning-rate sweep on one seed, then the other seeds at its best rate."""

import math
from dataclasses import dataclass
from statistics import median

from benchmarks.training.cases import DELICATE, OPTIMIZERS, PRE_NORM
from benchmarks.training.runs import Run, run

SEEDS = (0, 1, 2)
LADDER = [float(f"{digit}e{power}") for power in range(-8, 3) for digit in (1, 3)]


@dataclass
class Result:
    """`runs` are the seeds at the best rate. `working` are the rates that arrived, where all ran in full."""

    rate: float
    goal: float | None
    runs: list[Run]
    working: list[float]

    @property
    def arrivals(self):
        return [each.arrival(self.goal) for each in self.runs]

    @property
    def steps(self):
        return median(self.arrivals)

    @property
    def errors(self):
        return [each.error for each in self.runs]


def measure(case, optimizer, start):
    if case.family != PRE_NORM:
        return _sweep(case, optimizer, start, case.goal)
    recipe = _sweep(case, optimizer, "recipe", goal=None)
    recipe.goal = median(recipe.errors)
    return recipe if start == "recipe" else _sweep(case, optimizer, start, recipe.goal)


def _sweep(case, optimizer, start, goal):
    # Where the range of working rates is judged, no run may be cut short by a better one.
    in_full = case.family == DELICATE
    tried = {}

    def attempt(rung):
        fastest = min((each.arrival(goal) for each in tried.values()), default=math.inf)
        limit = case.steps if in_full else min(case.steps, fastest)
        tried[rung] = run(case, optimizer, start, LADDER[rung], SEEDS[0], goal, limit)

    def best():
        return min(tried, key=lambda rung: (tried[rung].arrival(goal), tried[rung].error))

    def worth_passing(rung):
        arrived = tried[rung].arrival(goal) < math.inf
        return (in_full and arrived) or (rung == best() and tried[rung].error < math.inf)

    middle = LADDER.index(case.rates[OPTIMIZERS.index(optimizer)])
    # With a goal, a start that works only far from the middle would otherwise pass for one that never does.
    for offset in (0, 1, -1) if goal is None else (0, 1, -1, 2, -2):
        attempt(middle + offset)
    for edge, outwards in ((max, 1), (min, -1)):
        while worth_passing(edge(tried)) and abs(edge(tried) - middle) < 4:
            attempt(edge(tried) + outwards)

    rate, runs = LADDER[best()], [tried[best()]]
    working = sorted(LADDER[rung] for rung, each in tried.items() if each.arrival(goal) < math.inf)
    # A start that stays far from the goal at every rate is not worth two more seeds.
    if goal is None or runs[0].error < 2 * goal:
        runs += [run(case, optimizer, start, rate, seed, goal, case.steps) for seed in SEEDS[1:]]
    return Result(rate, goal, runs, working if in_full else [])
