"""Other packages' starts, in place, seeded by torch. `inputs` is a tensor or a keyword mapping."""

from collections.abc import Mapping

import torch
from torch import nn


def lsuv(model, inputs):
    """Orthogonal weights, then each layer scaled to unit variance on the batch."""
    from lsuv import lsuv_with_singlebatch

    lsuv_with_singlebatch(*_with_one_input(model, inputs), verbose=False)


def anyinit(model, inputs, mode="empirical"):
    """Scales measured on the batch, or with `mode="analytic"` derived from the traced graph."""
    from anyinit import initialize

    model, batch = _with_one_input(model, inputs)
    # Left without a seed, the package draws the same weights every time.
    initialize(model, mode, batch, seed=int(torch.randint(2**31, ())))


def _with_one_input(model, inputs):
    """Both packages call `model(batch)`, so every keyword but the first is bound beforehand."""
    if not isinstance(inputs, Mapping):
        return model, inputs
    (keyword, batch), *bound = inputs.items()
    return _Bound(model, keyword, dict(bound)), batch


class _Bound(nn.Module):
    def __init__(self, model, keyword, bound):
        super().__init__()
        self.model, self.keyword, self.bound = model, keyword, bound
        self.training = model.training

    def forward(self, batch):
        return self.model(**{self.keyword: batch}, **self.bound)
