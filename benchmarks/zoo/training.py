"""The short training run by which starts are compared."""

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from benchmarks.zoo.tasks import HELD_OUT

WARM_UP = 0.15


def train(model, task, steps):
    """AdamW with warm-up, linear decay and clipping. Every call sees the same batches and dropout."""
    torch.manual_seed(0)
    np.random.seed(0)  # Speech models draw their time masks from NumPy.
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, task.learning_rate, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / steps / WARM_UP, (1 - step / steps) / (1 - WARM_UP), 1)
    )
    model.train()
    for step in range(steps):
        optimizer.zero_grad()
        task.batch(seed=step).loss_of(model).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        schedule.step()


@torch.no_grad()
def held_out_loss(model, task):
    """The loss on a fixed set. Leaves the model in evaluation mode, with new BatchNorm statistics."""
    model.eval()
    _refresh_batch_norms(model, task)
    return task.batch(size=task.evaluation_size, split=HELD_OUT).loss_of(model).item()


def _refresh_batch_norms(model, task):
    """Running averages lag far behind the weights in a short run, so take them anew from training data."""
    norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    if not norms:
        return
    for norm in norms:
        norm.train()
        norm.momentum = 1.0
    task.batch(size=128).loss_of(model)
    model.eval()
