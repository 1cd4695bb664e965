"""What the zoo's models learn: real data, in batches ready for `gs.init` and `gs.check`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from benchmarks import data

TRAIN, HELD_OUT = 0, 1
VOCABULARY, CLASSES = 256, 10
# Control bytes that Python source does not contain serve as the special tokens.
PAD, BEGIN, END, MASK = range(4)
CONTEXT = 32
FRAMES, FRAME_LENGTH = 20, 16


class Batch(NamedTuple):
    """`target` and `loss` are None where the model computes its own loss from `inputs["labels"]`."""

    inputs: Any
    target: torch.Tensor | None = None
    loss: Callable | None = None

    def loss_of(self, model):
        output = model(**self.inputs) if isinstance(self.inputs, dict) else model(self.inputs)
        return output.loss if self.loss is None else self.loss(output, self.target)


@dataclass(frozen=True)
class Task:
    name: str
    draw: Callable[[int, int, torch.Generator], Batch]
    learning_rate: float
    batch_size: int
    evaluation_size: int

    def batch(self, seed=0, size=None, split=TRAIN):
        return self.draw(split, size or self.batch_size, torch.Generator().manual_seed(seed))


def _windows(split, size, generator, length=CONTEXT):
    windows = data.source_bytes()[split].unfold(0, length, 1)
    return windows[torch.randint(len(windows), (size,), generator=generator)]


def _corrupt(text, generator):
    """BERT's scheme on a quarter of the bytes: of those, 80% masked, 10% replaced and 10% left."""
    draw = torch.rand(text.shape, generator=generator) / 0.25
    replaced = torch.where(draw < 0.9, text.roll(1, dims=0), text)
    return replaced.masked_fill(draw < 0.8, MASK), draw < 1


def _next_byte(split, size, generator, backwards=False):
    text = _windows(split, size, generator)
    text = text.flip(1) if backwards else text
    return Batch({"input_ids": text, "labels": text})


def _masked_bytes(split, size, generator):
    # On longer windows, a run this short ends before most encoders learn more than the bytes' frequencies.
    text = _windows(split, size, generator, CONTEXT // 4)
    corrupted, chosen = _corrupt(text, generator)
    return Batch({"input_ids": corrupted, "labels": text.masked_fill(~chosen, -100)})


def _with_a_global_token(split, size, generator):
    inputs = _masked_bytes(split, size, generator).inputs
    first = torch.zeros_like(inputs["input_ids"]).index_fill(1, torch.tensor(0), 1)
    return Batch({**inputs, "global_attention_mask": first})


def _restore_bytes(split, size, generator):
    text = _windows(split, size, generator, CONTEXT // 2)
    return Batch({"input_ids": _corrupt(text, generator)[0], "labels": text})


def _restore_bytes_with_criterion(split, size, generator):
    source, text = _restore_bytes(split, size, generator).inputs.values()
    return Batch(
        {"source": source, "prefix": F.pad(text[:, :-1], (1, 0), value=BEGIN)}, text, F.cross_entropy
    )


def _labelled(dataset, prepare, keyword, split, size, generator):
    samples, labels = dataset()[split]
    chosen = torch.randperm(len(labels), generator=generator)[:size]
    inputs, labels = prepare(samples[chosen]), labels[chosen]
    return Batch({keyword: inputs, "labels": labels}) if keyword else Batch(inputs, labels, F.cross_entropy)


def _images(pixels, side):
    return F.interpolate(pixels.view(-1, 1, 8, 8), side, mode="bilinear").repeat(1, 3, 1, 1)


def _waveform(signals):
    return F.interpolate(signals[:, None], scale_factor=5, mode="linear")[:, 0]


def _frames(signals):
    """Overlapping stretches of the signal, [batch, time, feature], in the place of a spectrogram."""
    return F.pad(signals, (7, 7)).unfold(1, FRAME_LENGTH, 2).contiguous()


def _frames_time_last(signals):
    return _frames(signals).mT.contiguous()


def digits(side, keyword=None, batch_size=16):
    """Three-channel digits of that side, as a plain tensor or under the keyword that the model wants."""
    draw = partial(_labelled, data.digits, partial(_images, side=side), keyword)
    return Task(f"digits {side}×{side}", draw, 3e-3, batch_size, evaluation_size=360)


def _audio(prepare, keyword):
    draw = partial(_labelled, data.mnist1d, prepare, keyword)
    return Task("MNIST-1D", draw, 3e-3, batch_size=16, evaluation_size=500)


NEXT_BYTE = Task("next byte", _next_byte, 3e-3, batch_size=8, evaluation_size=128)
PREVIOUS_BYTE = Task("previous byte", partial(_next_byte, backwards=True), 1e-2, 8, 128)
MASKED_BYTES = Task("masked bytes", _masked_bytes, 2e-3, batch_size=32, evaluation_size=1024)
MASKED_BYTES_WITH_A_GLOBAL_TOKEN = replace(MASKED_BYTES, draw=_with_a_global_token)
RESTORE_BYTES = Task("restore bytes", _restore_bytes, 3e-3, batch_size=8, evaluation_size=256)
RESTORE_BYTES_WITH_CRITERION = Task("restore bytes", _restore_bytes_with_criterion, 3e-3, 8, 256)
WAVEFORM = _audio(_waveform, "input_values")
SPECTROGRAM = _audio(_frames, "input_values")
FEATURES = _audio(_frames, "input_features")
FEATURES_TIME_LAST = _audio(_frames_time_last, "input_features")
