"""One training run, kept on disk."""

import json
import math
import shutil
import time
from dataclasses import asdict, dataclass

import torch

from benchmarks import data
from benchmarks.training.cases import CONVERGED
from benchmarks.training.starts import started

CACHE = data.CACHE / "training"
WARM_UP_STEPS = 20


@dataclass
class Run:
    """`curve` holds (step, held-out error). A run that diverged ends with an infinite error."""

    curve: list
    seconds: float

    @property
    def error(self):
        return self.curve[-1][1]

    def arrival(self, goal):
        """The first measured step at or below the goal."""
        return next((step for step, error in self.curve if goal is not None and error <= goal), math.inf)

    def settles(self, goal, limit):
        """Whether training any further could change the step of arrival within the limit."""
        return self.curve[-1][0] >= limit or self.error == math.inf or self.arrival(goal) <= limit


def run(case, optimizer, start, rate, seed, goal, limit):
    """Train until the goal, divergence or `limit` steps, unless a saved run already tells."""
    path = CACHE / case.name / start / f"{optimizer}-steps{case.steps}-rate{rate:g}-seed{seed}.json"
    if path.exists() and (saved := Run(**json.loads(path.read_text()))).settles(goal, limit):
        return saved
    began = time.process_time()
    curve = list(train(case, started(case, start, seed), optimizer, rate, seed, goal, limit))
    result = Run(curve, time.process_time() - began)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place, so that an interruption leaves no half-written file.
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(asdict(result)))
    partial.replace(path)
    return result


def forget(case, start):
    shutil.rmtree(CACHE / case.name / start, ignore_errors=True)


def train(case, model, optimizer_name, rate, seed, goal, limit):
    parameters = list(model.parameters())
    if optimizer_name == "adam":
        optimizer = torch.optim.Adam(parameters, rate, fused=True)
    else:
        optimizer = torch.optim.SGD(parameters, rate, momentum=0.9, fused=True)
    batches = torch.Generator().manual_seed(seed)
    measured = _measured_steps(case)
    for step in range(1, case.steps + 1):
        inputs, target = case.task.batch(batches)
        loss = case.task.loss(model(inputs), target)
        if not loss.isfinite():
            yield step, math.inf
            return
        optimizer.zero_grad()
        loss.backward()
        if case.transformer:
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.param_groups[0]["lr"] = rate * _schedule(case, step)
        optimizer.step()
        if step in measured:
            error = _held_out_error(case, model)
            yield step, error
            if step >= limit or (goal is not None and error <= goal):
                return


def _schedule(case, step):
    """Constant where steps are counted, so that every step is as good a place to stop as any other."""
    if case.family == CONVERGED:
        return 1 - (step - 1) / case.steps
    return min(1, step / WARM_UP_STEPS) if case.transformer else 1


def _measured_steps(case):
    """Steps about 10% apart: the same relative precision for a fast start as for a slow one."""
    if case.family == CONVERGED:
        return {case.steps}
    return {math.ceil(case.steps / 1.1**back) for back in range(100)}


@torch.no_grad()
def _held_out_error(case, model):
    error = case.task.error(model.eval())
    model.train()
    return error if math.isfinite(error) else math.inf
