"""What is learnt: a stream of training batches, a loss, and one held-out error, where lower is better."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from benchmarks import data


@dataclass(frozen=True)
class Classify:
    """The error is the share of held-out samples given the wrong label."""

    dataset: str
    batch_size: int = 64

    loss = staticmethod(F.cross_entropy)

    def batch(self, generator, size=None):
        inputs, labels = getattr(data, self.dataset)()[0]
        chosen = torch.randint(len(labels), (size or self.batch_size,), generator=generator)
        return inputs[chosen], labels[chosen]

    def error(self, model):
        inputs, labels = getattr(data, self.dataset)()[1]
        return (model(inputs).argmax(-1) != labels).float().mean().item()


class _ScoredByLoss:
    """The error is the loss on one fixed held-out batch."""

    def batch(self, generator, size=None):
        return self.draw(self.splits()[0], size or self.batch_size, generator)

    def error(self, model):
        inputs, target = self.draw(self.splits()[1], self.held_out_size, torch.Generator().manual_seed(0))
        return self.loss(model(inputs), target).item()


@dataclass(frozen=True)
class NextByte(_ScoredByLoss):
    length: int = 32
    batch_size: int = 12
    held_out_size: int = 96

    splits = staticmethod(data.source_bytes)

    @staticmethod
    def loss(logits, target):
        return F.cross_entropy(logits.flatten(0, 1), target.flatten())

    def draw(self, text, size, generator):
        starts = torch.randint(len(text) - self.length, (size, 1), generator=generator)
        windows = text[starts + torch.arange(self.length + 1)]
        return windows[:, :-1], windows[:, 1:]


@dataclass(frozen=True)
class Denoise(_ScoredByLoss):
    noise: float = 0.5
    batch_size: int = 16
    held_out_size: int = 256

    splits = staticmethod(data.mnist1d)
    loss = staticmethod(F.mse_loss)

    def draw(self, split, size, generator):
        clean = split.inputs[torch.randint(len(split.inputs), (size,), generator=generator)]
        return clean + self.noise * torch.randn(clean.shape, generator=generator), clean
