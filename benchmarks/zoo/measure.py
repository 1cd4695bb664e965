"""Give a case one start, train it, and keep the result on disk."""

import json
import math
import time
from dataclasses import asdict, dataclass, field
from functools import partial

import torch

from benchmarks import peers
from benchmarks.data import CACHE
from benchmarks.zoo.training import held_out_loss, train

# On these models anyinit's analytic mode trains better on average than its empirical one.
PEERS = {"lsuv": peers.lsuv, "anyinit": partial(peers.anyinit, mode="analytic")}
RETRIAL_SEEDS = 6
STARTS = ("own", "gainstage", *PEERS)


@dataclass
class Result:
    """One case from one start. `losses` has a held-out loss for each seed; `seconds` is CPU time a run.

    The findings on the own start are gainstage's verdict too, so they are renewed with its result.
    """

    recipe: str
    crash: str | None = None
    losses: list[float] = field(default_factory=list)
    first_loss: float | None = None
    seconds: float | None = None
    unknown: list[str] = field(default_factory=list)
    findings_on_own: list[dict] = field(default_factory=list)
    findings_on_ours: list[dict] = field(default_factory=list)

    @property
    def loss(self):
        """The mean over seeds; a run that crashed or diverged is infinitely bad."""
        if self.crash or not all(map(math.isfinite, self.losses)):
            return math.inf
        return sum(self.losses) / len(self.losses) if self.losses else None


def measure(case, start, training=True, fresh=False):
    """gainstage is always run again; the other starts come from the cache while the case is unchanged."""
    path = CACHE / "zoo" / f"{case.name}.{start}.json"
    result = Result(_recipe(case))
    if start != "gainstage" and not fresh and path.exists():
        saved = Result(**json.loads(path.read_text()))
        if saved.recipe == result.recipe:
            return saved
    try:
        _run(case, start, training, result, (0, 1) if start == "own" else (0,))
    except ModuleNotFoundError:
        raise  # A missing package says nothing about the start.
    except Exception as error:
        result.crash = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    if training:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(result), indent=1))
        draft.replace(path)
    return result


def retried(case, row):
    """The row with more seeds for the own start and for ours, to tell a real loss from chance."""
    for start in ("own", "gainstage"):
        _run(case, start, True, row[start], range(len(row[start].losses), RETRIAL_SEEDS))
    return row


def _recipe(case):
    task, size = case.task, sum(parameter.numel() for parameter in case.build().parameters())
    return (
        f"{size} parameters, {task.name}, {case.steps} steps of {task.batch_size} at {task.learning_rate}, "
        f"torch {torch.__version__}"
    )


def _run(case, start, training, result, seeds):
    for seed in seeds:
        model = case.build(seed)
        if start == "gainstage":
            _start_with_gainstage(model, case.batch(), result, seed)
        elif start in PEERS:
            PEERS[start](model, case.batch().inputs)
        if training:
            with torch.no_grad():
                result.first_loss = case.batch().loss_of(model).item()
            began = time.process_time()
            train(model, case.task, case.steps)
            result.losses.append(held_out_loss(model, case.task))
            result.seconds = time.process_time() - began


def _start_with_gainstage(model, batch, result, seed):
    import gainstage as gs

    def findings():
        report = gs.check(model, batch.inputs, batch.target, loss=batch.loss)
        return [
            {key: getattr(finding, key) for key in ("severity", "code", "where", "message")}
            for finding in report.findings
            if finding.severity != "note"
        ]

    result.findings_on_own += findings()
    result.unknown = list(gs.init(model, batch.inputs, batch.target, loss=batch.loss, seed=seed).unknown)
    result.findings_on_ours += findings()
