"""Each family's target, as a function of our result and the contenders'. Each returns (met, evidence)."""

import math
from statistics import mean, variance

from benchmarks.training import cases


def _fastest(rivals):
    return min(rival.steps for rival in rivals.values())


def _share(ours, theirs):
    if ours.steps == math.inf:
        return "does not arrive"
    return "arrives alone" if theirs == math.inf else f"{ours.steps / theirs:.2f}× the steps"


def _plain(case, ours, rivals):
    return ours.steps < math.inf and 3 * ours.steps <= _fastest(rivals), _share(ours, _fastest(rivals))


def _very_deep(case, ours, rivals):
    return ours.steps < math.inf, _share(ours, _fastest(rivals))


def _pre_norm(case, ours, rivals):
    recipe = rivals["recipe"].steps
    evidence = f"recipe: {_share(ours, recipe)}; best: {_share(ours, _fastest(rivals))}"
    return ours.steps <= 2 / 3 * recipe, evidence


def _delicate(case, ours, rivals):
    widest = max(len(rival.working) for rival in rivals.values())
    met = ours.steps <= min(_fastest(rivals), case.steps) and len(ours.working) >= widest
    return met, f"{_share(ours, _fastest(rivals))}; {len(ours.working)} rates against {widest}"


def _converged(case, ours, rivals):
    best = min((rival.errors for rival in rivals.values()), key=mean)
    gap = mean(ours.errors) - mean(best)
    if not math.isfinite(gap):
        return gap < 0, "diverges"
    noise = 2 * math.sqrt((variance(ours.errors) + variance(best)) / len(best))
    return gap <= noise, f"error {100 * gap:+.1f} ± {100 * noise:.1f} points"


TARGETS = {
    cases.PLAIN: ("A third of the best contender's steps, or arrives where none does.", _plain),
    cases.VERY_DEEP: ("Trains.", _very_deep),
    cases.PRE_NORM: ("The recipe's final held-out loss in two thirds of its steps.", _pre_norm),
    cases.DELICATE: ("No more steps and no fewer working learning rates than any contender.", _delicate),
    cases.CONVERGED: ("A held-out error within two standard errors of the best contender's.", _converged),
}
