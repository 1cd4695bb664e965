"""Scores `check` and `fix` on one half of the faults, and on healthy models."""

import argparse
import math
import warnings
from collections import Counter
from fnmatch import fnmatchcase
from functools import cache, partial

import torch

import gainstage as gs
from benchmarks import zoo
from benchmarks.faults import hosts
from benchmarks.faults.cases import FIRST_SEEDS, alarms, cases, check, is_right
from benchmarks.faults.injections import FAULTS
from benchmarks.faults.lookalikes import LOOKALIKES, PRETRAINED
from benchmarks.faults.rivals import RIVALS

STEPS = 120


def share(count, total):
    return f"{count} of {total} ({count / max(total, 1):.1%})"


def describe(report):
    return "; ".join(f"{f.severity} {f.code} at {f.where}" for f in alarms(report)) or "no finding"


def score_faults(chosen, _):
    right = found = findings = 0
    for case in chosen:
        trial, places = case.build()
        report = check(trial)
        right += (hit := is_right(report, FAULTS[case.fault].code, places))
        found += bool(alarms(report))
        findings += len(alarms(report))
        if not hit or len(alarms(report)) > 1:
            print(f"  {'extra' if hit else 'miss'} {case.name}, put at {places[0]}: {describe(report)}")
    print(f"first finding has the right code and place: {share(right, len(chosen))}")
    print(f"any alarm: {share(found, len(chosen))}; findings for each fault: {findings / len(chosen):.2f}")


def count_false_alarms(title, reports):
    counts = Counter()
    for name, report in reports:
        counts.update(runs=1, errors=not report.ok, alarms=bool(alarms(report)))
        if alarms(report):
            print(f"  false alarm {name}: {describe(report)}", flush=True)
    runs = counts["runs"]
    print(f"{title}: error {share(counts['errors'], runs)}, any alarm {share(counts['alarms'], runs)}")


def in_every_setting(name, trial, sizes, starts=("own", "init")):
    for start in starts:
        if start == "init":
            inputs, target, loss = trial.draw(0, trial.size)
            gs.init(trial.model.train(), inputs, target, loss=loss, seed=0)
        for size in sizes:
            for mode in ("train", "eval"):
                trial.model.train(mode == "train")
                yield f"{name}, {start} start, batch {size}, {mode}", check(trial, size, seed=size)


def healthy_trials(chosen, half):
    twins = {(case.host, case.seed): case.twin for case in chosen}
    seeds = FIRST_SEEDS[half], FIRST_SEEDS[half] + 1
    alike = {(name, seed): partial(build, seed) for name, build in LOOKALIKES.items() for seed in seeds}
    return twins | alike


def score_healthy(chosen, half):
    def reports():
        for (name, seed), build in healthy_trials(chosen, half).items():
            sizes = (2, 5, 32, 512) if build().size == 32 else (2, 5, 32)
            yield from in_every_setting(f"{name}/{seed}", build(), sizes)

    count_false_alarms("twins and look-alikes", reports())


def score_zoo(_, half):
    trials = (
        (case, hosts.Trial(case.build(), case.batch, size=case.task.batch_size)) for case in zoo.select(half)
    )
    reports = (
        found for case, trial in trials for found in in_every_setting(case.name, trial, (2, trial.size))
    )
    count_false_alarms("zoo", reports)


def score_pretrained(*_):
    reports = (
        found
        for name, build in PRETRAINED.items()
        for found in in_every_setting(name, build(0), [2], ["own"])
    )
    count_false_alarms("pretrained", reports)


def trained_loss(trial):
    """The mean loss over the last quarter of a short run."""
    torch.manual_seed(0)
    optimizer, losses = trial.optimize(trial.model), []
    for step in range(STEPS):
        optimizer.zero_grad()
        losses.append(loss := trial.draw(step, trial.size).loss_of(trial.model))
        if not loss.isfinite():
            return math.inf
        loss.backward()
        optimizer.step()
    return torch.stack(losses[-STEPS // 4 :]).mean().item()


@cache
def twin_losses(host, seed):
    """A twin's loss at chance, and after training."""
    trial = hosts.build(host, seed)
    chance = 1.0 if host == "regressor" else math.log(256 if host in ("gpt2", "llama", "bert") else 10)
    return chance, trained_loss(trial)


def progress(case, trial):
    """How much of its twin's fall in loss a trial achieves."""
    chance, twin = twin_losses(case.host, case.seed)
    return (chance - trained_loss(trial)) / (chance - twin)


def score_training(chosen, _):
    """Only faults of the weights, since the others change what the loss means."""
    mended, clean, by_severity = 0, 0, {"error": [], "warning": [], "no finding": []}
    chosen = [case for case in chosen if FAULTS[case.fault].in_weights and case.fault != "no-prior"]
    for case in chosen:
        trial = case.build()[0]
        report = check(trial, call=partial(gs.fix, seed=0))
        before, after = progress(case, case.build()[0]), progress(case, trial)
        severity = next((finding.severity for finding in alarms(report.before)), "no finding")
        by_severity[severity].append(before)
        mended, clean = mended + (after > 0.9), clean + (not alarms(report))
        if after <= 0.9 or alarms(report) or (severity == "error") != (before < 0.5):
            print(
                f"  {case.name}: {severity}, progress {before:.2f}; fixed {after:.2f}, {describe(report)}",
                flush=True,
            )
    print(f"fix leaves no finding: {share(clean, len(chosen))}")
    print(f"fix restores 90% of the twin's progress: {share(mended, len(chosen))}")
    for severity, shares in by_severity.items():
        fail, worse = (sum(not found >= limit for found in shares) for limit in (0.5, 0.9))
        print(f"{severity}: under half of the twin's progress {share(fail, len(shares))}, under 90% {worse}")


def score_rivals(chosen, half):
    groups = {
        "faults": [lambda case=case: case.build()[0] for case in chosen],
        "healthy": list(healthy_trials(chosen, half).values()),
    }

    def ours(trial):
        found = alarms(check(trial))
        return sum(finding.severity == "error" for finding in found), len(found)

    for name, rival in {"gainstage": ours, **RIVALS}.items():
        for group, builders in groups.items():
            counts = Counter()
            for build in builders:
                try:
                    grave, found = rival(build())
                except Exception:
                    counts.update(crashes=1)
                else:
                    counts.update(grave=grave > 0, alarmed=found > 0, findings=found)
            print(
                f"{name}, {group}: gravest level {share(counts['grave'], len(builders))}, any alarm "
                f"{share(counts['alarmed'], len(builders))}, {counts['findings'] / len(builders):.1f} "
                "alarms each, "
                f"{counts['crashes']} crashes",
                flush=True,
            )


SCORES = {
    "faults": score_faults, "healthy": score_healthy, "zoo": score_zoo, "pretrained": score_pretrained,
    "training": score_training, "rivals": score_rivals,
}  # fmt: skip

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scores", nargs="+", choices=SCORES)
    parser.add_argument("--half", choices=FIRST_SEEDS, default="held-out")
    parser.add_argument("--only", default="*", help="a glob on the faults' names")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    selected = [case for case in cases(arguments.half) if fnmatchcase(case.name, arguments.only)]
    for score in arguments.scores:
        SCORES[score](selected, arguments.half)
