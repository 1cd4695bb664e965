"""Tells a trained matrix from a fresh one.

A fresh matrix is exactly something: independent, uniform up to a bound, orthogonal, mirrored. Training
leaves it nearly so, or gives it directions that chance would not.
"""

import math
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

Matrix: TypeAlias = NDArray[np.float32]

_VALUES = 128 * 256
_FEWEST_VALUES = 256
# In Tracy-Widom standard units. A random matrix passes it less than once in a billion.
_SPIKE = 11.0


def follows_a_formula(rows: Matrix) -> bool:
    """Rows of sines and cosines all have the same length, and a mean square of one half."""
    return rows.shape[1] >= 4 and int(np.sum(np.abs(np.mean(rows**2, axis=1) - 0.5) < 5e-3)) >= len(rows) - 1


def shows_training(matrix: Matrix, whole: bool) -> bool | None:
    """`matrix` has its short side first, and `whole` says that its rows are complete. None if unreadable."""
    corner = matrix[:, : _VALUES // len(matrix)]
    distinct = _distinct_rows(_distinct_rows(corner).T).T
    if distinct.size < _FEWEST_VALUES or min(distinct.shape) < 2 or _has_few_values(distinct):
        return None
    if _has_blurred_edge(distinct) or _has_structure(distinct):
        return True
    return whole and distinct.shape == corner.shape and _is_nearly_orthogonal(matrix)


def _distinct_rows(matrix: Matrix) -> Matrix:
    """Without rows of zeros, and without exact repeats or mirror images."""
    marks = np.einsum(
        "ij,j->i", np.abs(matrix), np.sqrt(np.arange(1.0, matrix.shape[1] + 1, dtype=np.float32))
    )
    order = np.argsort(marks, kind="stable")
    repeats = np.flatnonzero(np.diff(marks[order]) <= 1e-5 * marks[order][1:]) + 1
    same = (np.abs(matrix[order[repeats]]) == np.abs(matrix[order[repeats - 1]])).all(axis=1)
    keep = marks > 0
    keep[order[repeats[same]]] = False
    return matrix if keep.all() else matrix[keep]


def _has_few_values(matrix: Matrix) -> bool:
    some = np.sort(matrix[:: max(len(matrix) // 16, 1), :64], axis=None)
    return int(np.count_nonzero(np.diff(some))) < 32


def _has_blurred_edge(matrix: Matrix) -> bool:
    """Flat like a uniform draw, but with values past what would be its bound."""
    sizes = np.abs(matrix).ravel()[:16384]
    square = np.mean(sizes**2)
    kurtosis = np.mean((sizes**2) ** 2) / square**2
    if len(sizes) < 1024 or min(matrix.shape) < 8 or kurtosis > 1.95:
        return False
    top = len(sizes) // 50
    ranked = np.partition(sizes, [len(sizes) - top, -1])
    # In a uniform draw the top 2% span 2% of the range, give or take this.
    return bool(1 - ranked[-top] / ranked[-1] > 0.028 + 0.02 * 8 / math.sqrt(top))


def _has_structure(matrix: Matrix) -> bool:
    """Neighbours that are alike or nearly mirrored, or a direction far stronger than chance allows."""
    values = torch.from_numpy(matrix)
    values = _clamped(values, 8)
    values = values - values.mean()
    # Slices may have scales of their own, and a bad sampler leaves outliers. Neither is training.
    for axis in (1, 0):
        if values.shape[axis] >= 16:
            values = values / values.abs().mean(axis, keepdim=True).clamp(min=1e-30)
    values = _clamped(values, 4)
    values = values / values.square().mean().sqrt()
    # Neighbouring pixels and taps learn alike.
    if float((values[:, 1:] * values[:, :-1]).mean()) > max(6 / math.sqrt(values[:, 1:].numel()), 0.1):
        return True
    for side in (values, values.T):
        pairs = side[: len(side) // 2 * 2].unflatten(0, (-1, 2))
        if float((pairs[:, 0] * pairs[:, 1]).mean()) < -max(7 / math.sqrt(pairs.numel() / 2), 0.2):
            return True
    short, long = sorted(map(math.sqrt, values.shape))
    edge = (short + long) ** 2 + _SPIKE * (short + long) * (1 / short + 1 / long) ** (1 / 3)
    gram = values @ values.T if len(values) <= values.shape[1] else values.T @ values
    # The factorisation fails exactly if an eigenvalue passes the edge, at a tenth of the cost of finding it.
    return bool(torch.linalg.cholesky_ex(edge * torch.eye(len(gram), device="cpu") - gram).info)


def _clamped(values: torch.Tensor, reach: float) -> torch.Tensor:
    bound = reach * float(values.abs().mean())
    return values.clamp(-bound, bound)


def _is_nearly_orthogonal(matrix: Matrix) -> bool:
    rows = matrix[:48]
    # Noise on an identity is a start of its own.
    if len(rows) < 10 or (np.abs(rows).argmax(axis=1) == np.arange(len(rows))).all():
        return False
    rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    overlaps = torch.from_numpy(rows) @ torch.from_numpy(rows).T
    mean_square = float(overlaps.fill_diagonal_(0).square().sum()) / (len(rows) * (len(rows) - 1))
    # Independent rows overlap by 1 on this scale, and orthogonal ones by what half precision rounds off.
    return bool(0.01 < math.sqrt(mean_square * rows.shape[1]) < 0.45)
