"""Tells trained layers from fresh ones by how each fits the next.

Gradient descent keeps W₁W₁ᵀ − W₂ᵀW₂ nearly constant for consecutive layers (Du et al. 2018), so the two
matrices change alike. Independent draws share nothing, and a few dozen steps of training show.
"""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from gainstage.anatomy import Anatomy, Layer
from gainstage.graph import Convolution

_UNITS = 128
FEATURES = 512
_PAIRS_AT_EACH_END = 16
# In standard deviations of chance: for all pairs together or one alone, and for one among trained others.
_CERTAIN, _LIKELY = 5.5, 2.0


def aligned_weights(anatomy: Anatomy, tensors: Mapping[str, Tensor]) -> set[str]:
    """The weights that fit their neighbours better than chance allows. `tensors` are the readable ones."""
    pairs = [pair for pair in _consecutive(anatomy) if all(_is_plain(layer, tensors) for layer in pair)]
    scores = {}
    for first, second in dict.fromkeys(pairs[:_PAIRS_AT_EACH_END] + pairs[-_PAIRS_AT_EACH_END:]):
        made, read = first.weights[0], second.weights[0]
        assert made.out_axes
        assert read.in_axes
        sides = _by_unit(tensors[made.name], made.out_axes[0]), _by_unit(tensors[read.name], read.in_axes[0])
        if made.name != read.name and (score := _score(*sides)) is not None:
            scores[made.name, read.name] = score
    together = sum(scores.values()) / math.sqrt(len(scores) or 1)
    bar = _LIKELY if together > _CERTAIN else _CERTAIN
    return {name for names, score in scores.items() if score > bar for name in names}


def _consecutive(anatomy: Anatomy) -> Iterator[tuple[Layer, Layer]]:
    for layer in anatomy.layers.values():
        node = layer.signal
        while node.id not in anatomy.layers and len(sources := anatomy.graph.signals(node)) == 1:
            node = sources[0]
        if (before := anatomy.layers.get(node.id)) and before.width == layer.input_width:
            yield before, layer


def _is_plain(layer: Layer, tensors: Mapping[str, Tensor]) -> bool:
    weight, op = layer.weights[0], layer.node.op
    grouped = isinstance(op, Convolution) and op.groups > 1
    return bool(
        weight.name in tensors and weight.whole and weight.in_axes and weight.out_axes and not grouped
    )


def _by_unit(weight: Tensor, axis: int) -> Tensor:
    rows = weight.movedim(axis, 0)[:_UNITS]
    rows = rows.reshape(len(rows), -1)[:, :FEATURES].to("cpu", torch.float32)
    return torch.nn.functional.normalize(rows - rows.mean(), dim=1, eps=1e-30)


def _score(outgoing: Tensor, incoming: Tensor) -> float | None:
    """How alike the overlaps between units are on the two sides, as a standard normal variable."""
    if len(outgoing) != len(incoming):
        return None
    first, second = outgoing @ outgoing.T, incoming @ incoming.T
    # A unit that repeats or mirrors an earlier one was made that way, and would count twice.
    distinct = (torch.maximum(first.abs(), second.abs()).tril(-1) < 0.9999).all(1)
    wanted = (distinct & distinct[:, None]).triu(1).numpy()
    first, second = (torch.from_numpy(gram.numpy()[wanted]) for gram in (first, second))
    if distinct.sum() < 8 or torch.allclose(first, second, atol=1e-4):
        return None
    # Orthogonal units overlap only by rounding.
    if min(first.std() * outgoing.shape[1] ** 0.5, second.std() * incoming.shape[1] ** 0.5) < 0.1:
        return None
    products = (first - first.mean()) * (second - second.mean())
    freedom = min(outgoing.shape[1] * incoming.shape[1], len(products))
    score = float(products.sum() / products.norm())
    if not math.isfinite(score):
        return None
    # With few features the sum is a skewed chi-square, which a cube root straightens (Wilson and Hilferty).
    spread = math.sqrt(2 / freedom)
    return (math.cbrt(1 + score * spread) - 1) * 3 / spread + spread / 3
