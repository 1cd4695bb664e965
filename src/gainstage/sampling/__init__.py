"""From fills to tensors: random streams, kernels and shards."""

from gainstage.sampling.applying import apply_fills
from gainstage.sampling.inspecting import inspect_values
from gainstage.sampling.writing import fill_, write

__all__ = ["apply_fills", "fill_", "inspect_values", "write"]
