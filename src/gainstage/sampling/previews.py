"""What a model on the meta device would hold, for the few small tensors on which a plan depends."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import nn

from gainstage.anatomy import Anatomy
from gainstage.errors import GainstageError
from gainstage.planning.keeping import value_matters
from gainstage.sampling.names import bare_modules, join, swapped
from gainstage.sampling.rebuilding import rebuild
from gainstage.sampling.torch_internals import own_tensors


def _from_hooks(model: nn.Module, tensors: Iterable[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    """Values for those of the tensors that are on the meta device and that the model's own hooks set."""
    wanted = {tensor for tensor in tensors if tensor.is_meta}
    if not wanted:
        return {}
    modules = {bare: module for bare, _, module in bare_modules(model)}
    orphans = {
        join(path, name): tensor
        for path, module in modules.items()
        for name, tensor in own_tensors(module).items()
        if tensor in wanted
    }
    found = {}
    # Applying the plan reports what no hook sets.
    with suppress(GainstageError), torch.no_grad():
        for tensor, value in rebuild(modules, orphans, seed=0):
            found[tensor] = value
    return found


def previewed_parameters(model: nn.Module, anatomy: Anatomy) -> dict[torch.Tensor, torch.Tensor]:
    """Learned scales and the biases of gates, which may be deliberate."""
    named = ((name, parameter) for name, parameter in model.named_parameters() if parameter.is_meta)
    return _from_hooks(model, (parameter for name, parameter in named if value_matters(anatomy, name)))


@contextmanager
def scalars_known(model: nn.Module) -> Iterator[None]:
    """Gives meta buffers of one number, such as an embedding's factor, their values for a while."""
    values = _from_hooks(model, (buffer for buffer in model.buffers() if not buffer.ndim))
    with swapped(model, values):
        yield
