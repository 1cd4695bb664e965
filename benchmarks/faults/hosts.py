"""Small models that train well, each with real data. A fault is put into a new copy of one."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import data, zoo
from benchmarks.zoo.tasks import Batch


@dataclass
class Trial:
    """A model with its data and optimizer. `draw(seed, size)` gives a batch."""

    model: nn.Module
    draw: Callable[[int, int], Batch]
    optimize: Callable = lambda model: torch.optim.Adam(model.parameters(), 2e-3)
    size: int = 32

    def modules(self, *kinds):
        return [(name, module) for name, module in self.model.named_modules() if isinstance(module, kinds)]

    def hidden_layers(self):
        return self.modules(nn.Linear, nn.Conv2d)[:-1]

    def replace(self, name, module):
        self.model.set_submodule(name, module)

    def change_batches(self, change):
        draw = self.draw
        self.draw = lambda seed, size: change(draw(seed, size))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def digits(seed, size, shape=(64,)):
    pixels, labels = data.digits()[0]
    chosen = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))[:size]
    return Batch(pixels[chosen].view(-1, *shape), labels[chosen], F.cross_entropy)


def regression(seed, size):
    pixels, labels, _ = digits(seed, size)
    return Batch(pixels, (labels[:, None] - 4.5) / 2.9, F.mse_loss)


images, rows = partial(digits, shape=(1, 8, 8)), partial(digits, shape=(8, 8))


def tokens(seed, size):
    """Each digit as 16 tokens, one for every four pixels."""
    pixels, labels, loss = digits(seed, size, (16, 4))
    return Batch(((pixels > 0) * torch.tensor([1, 2, 4, 8])).sum(-1), labels, loss)


def started(model, fill=nn.init.kaiming_normal_):
    *hidden, _ = (module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d))
    for layer in hidden:
        fill(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    return model


def chain(depth, width, activation=nn.ReLU, outputs=10):
    layers = [part for n in range(depth) for part in (nn.Linear(width if n else 64, width), activation())]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def convolutions(depth, width, groups=1):
    layers = [nn.Conv2d(1, width, 3, padding=1), nn.ReLU()]
    for _ in range(depth - 1):
        layers += [nn.Conv2d(width, width, 3, padding=1, groups=groups), nn.ReLU()]
    return nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16 * width, 10))


class Residual(nn.Module):
    def __init__(self, *branch):
        super().__init__()
        self.branch = nn.Sequential(*branch)

    def forward(self, x):
        return x + self.branch(x)


def resnet(blocks, width):
    def unit(inputs=width):
        return nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)

    body = [part for _ in range(blocks) for part in (Residual(*unit(), nn.ReLU(), *unit()), nn.ReLU())]
    head = nn.AvgPool2d(4), nn.Flatten(), nn.Linear(4 * width, 10)
    return started(nn.Sequential(*unit(1), nn.ReLU(), *body, *head))


def residual_mlp(blocks, width):
    body = [Residual(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)) for _ in range(blocks)]
    model = started(nn.Sequential(nn.Linear(64, width), *body, nn.Linear(width, 10)))
    for block in body:
        block.branch[-1].weight.data /= math.sqrt(2 * blocks)
    return model


class Attention(nn.Module):
    def __init__(self, width, heads, fused):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        nn.init.normal_(self.qkv.weight, std=width**-0.5)
        self.heads, self.fused, self.scale, self.mask = heads, fused, (width / heads) ** -0.5, None

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.fused and self.mask is None:
            mixed = F.scaled_dot_product_attention(q, k, v, scale=self.scale)
        else:
            scores = q @ k.mT * self.scale
            mixed = (scores if self.mask is None else scores.masked_fill(self.mask, -math.inf)).softmax(
                -1
            ) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    def __init__(self, blocks, width=48):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(16, width), nn.Parameter(torch.randn(16, width))
        self.blocks, self.norm, self.head = blocks, nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.norm(self.blocks(self.tokens(x) + self.positions)).mean(1))


def pre_norm(depth, fused, width=48):
    blocks = []
    for _ in range(depth):
        mlp = nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        blocks += [
            Residual(nn.LayerNorm(width), Attention(width, 2, fused)),
            Residual(nn.LayerNorm(width), *mlp),
        ]
    return Transformer(nn.Sequential(*blocks))


def encoder_layer():
    return nn.TransformerEncoderLayer(48, 4, 96, dropout=0.0, batch_first=True)


class Reader(nn.Module):
    def __init__(self, kind, width, layers=1, inputs=8):
        super().__init__()
        self.rnn, self.head = kind(inputs, width, layers, batch_first=True), nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


def from_zoo(name, pick):
    case = zoo.CASES[name]
    return Trial(case.build(pick.randrange(1000)), case.batch, size=case.task.batch_size)


HOSTS = {
    "mlp": lambda pick: Trial(started(chain(pick.randint(4, 8), pick.choice([64, 96, 128]))), digits),
    "gelu-mlp": lambda pick: Trial(started(chain(pick.randint(3, 6), 96, nn.GELU)), digits),
    "tanh-mlp": lambda pick: Trial(
        started(chain(pick.randint(3, 6), 96, nn.Tanh), nn.init.xavier_normal_), digits
    ),
    "deep-mlp": lambda pick: Trial(started(chain(pick.randint(22, 32), 64)), digits, _slowly),
    "regressor": lambda pick: Trial(started(chain(pick.randint(2, 5), 64, outputs=1)), regression),
    "cnn": lambda pick: Trial(started(convolutions(pick.randint(3, 6), 16)), images),
    "deep-cnn": lambda pick: Trial(started(convolutions(pick.randint(14, 18), 12)), images, _slowly),
    "resnet": lambda pick: Trial(resnet(pick.randint(2, 4), 16), images),
    "deep-resnet": lambda pick: Trial(resnet(pick.randint(10, 14), 8), images),
    "residual-mlp": lambda pick: Trial(residual_mlp(pick.randint(12, 24), 48), digits, _slowly),
    "transformer": lambda pick: Trial(pre_norm(pick.randint(2, 3), pick.random() < 0.5), tokens),
    "encoder": lambda pick: Trial(Transformer(nn.Sequential(*(encoder_layer() for _ in range(3)))), tokens),
    "recurrent": lambda pick: Trial(Reader(pick.choice([nn.LSTM, nn.GRU]), 48, pick.randint(1, 2)), rows),
    "plain-rnn": lambda pick: Trial(Reader(nn.RNN, 64, inputs=2), partial(digits, shape=(32, 2))),
    **{name: partial(from_zoo, f"transformers/{name}") for name in ("gpt2", "llama", "bert", "vit")},
}


def _slowly(model):
    return torch.optim.Adam(model.parameters(), 7e-4)


def build(host, seed):
    torch.manual_seed(seed)
    return HOSTS[host](random.Random(f"{host} {seed}"))
