"""Small models and comparisons that many tests share."""

import torch
from torch import nn


class Net(nn.Module):
    """A model from a function of (model, *inputs). Tensors among its parts become parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if type(part) is torch.Tensor else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def mlp(depth, activation=nn.ReLU, width=64, features=64, classes=10):
    hidden = [nn.Linear(width if index else features, width) for index in range(depth - 1)]
    return nn.Sequential(
        *(part for layer in hidden for part in (layer, activation())), nn.Linear(width, classes)
    )


def state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def changed(model, before):
    return {
        name
        for name, tensor in model.state_dict().items()
        if not torch.equal(tensor.nan_to_num(), before[name].nan_to_num())
    }


def rms(tensor):
    return tensor.detach().double().square().mean().sqrt().item()
