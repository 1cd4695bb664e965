"""Every case, and the half that it belongs to."""

import random
from typing import NamedTuple

import torch

import gainstage as gs
from benchmarks.faults import hosts
from benchmarks.faults.injections import FAULTS

# The halves have the same kinds of fault. Their hosts' sizes, the places, the amounts and all weights differ.
FIRST_SEEDS = {"development": 0, "held-out": 100}


class Case(NamedTuple):
    fault: str
    host: str
    seed: int

    @property
    def name(self):
        return f"{self.fault}/{self.host}/{self.seed}"

    def twin(self):
        return hosts.build(self.host, self.seed)

    def build(self):
        """The faulty trial, and the places at which the fault may be reported."""
        trial = self.twin()
        with torch.no_grad():
            return trial, FAULTS[self.fault].inject(trial, random.Random(self.name))


def cases(half):
    return [
        Case(name, host, FIRST_SEEDS[half] + fault.hosts[:index].count(host))
        for name, fault in FAULTS.items()
        for index, host in enumerate(fault.hosts)
    ]


def check(trial, size=None, call=gs.check, seed=0):
    inputs, target, loss = trial.draw(seed, size or trial.size)
    return call(trial.model, inputs, target, loss=loss, optimizer=trial.optimize(trial.model))


def alarms(report):
    return [finding for finding in report.findings if finding.severity != "note"]


def is_right(report, code, places):
    """The first finding has the code, at one of the places or inside it."""
    first = next(iter(alarms(report)), None)
    return bool(first) and first.code == code and any(f"{first.where}.".startswith(f"{at}.") for at in places)
