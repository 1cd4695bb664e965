"""One model of the zoo, with its task."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256

import torch

from benchmarks.zoo.tasks import Task


@dataclass(frozen=True)
class Case:
    """`steps` is fixed for each case so that a training run takes about two seconds on one core."""

    name: str
    builder: Callable[[], torch.nn.Module]
    task: Task
    steps: int

    @property
    def part(self):
        """A hash sets a third aside, so that nobody chooses which."""
        return "held-out" if int(sha256(self.name.encode()).hexdigest(), 16) % 3 == 0 else "development"

    def build(self, seed=0):
        """A new model on its own start, in training mode. Reseeds torch's global generator."""
        torch.manual_seed(seed)
        return self.builder().train()

    def batch(self, seed=0, size=None):
        """`(inputs, target, loss)` from the training split."""
        return self.task.batch(seed, size)
