"""Small networks of each family, left at PyTorch's default start."""

import torch
import torch.nn.functional as F
from torch import nn

CLASSES = 10
BYTES = 256
HEAD_SIZE = 16


def _chain(layers, activation):
    return [module for layer in layers for module in (layer, activation())]


def mlp(depth, activation, features=64, width=64):
    hidden = [nn.Linear(width if index else features, width) for index in range(depth - 1)]
    return nn.Sequential(*_chain(hidden, activation), nn.Linear(width, CLASSES))


def cnn(depth, activation, length=64, channels=24):
    """Convolutions along the flattened input; the first two halve its length."""
    hidden = [
        nn.Conv1d(channels if index else 1, channels, 3, stride=2 if index < 2 else 1, padding=1)
        for index in range(depth - 1)
    ]
    head = nn.Linear(channels * length // 4, CLASSES)
    return nn.Sequential(nn.Unflatten(1, (1, length)), *_chain(hidden, activation), nn.Flatten(), head)


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.branch(x)


def residual_mlp(depth, width=32):
    blocks = [
        Residual(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)) for _ in range(depth // 2)
    ]
    return nn.Sequential(nn.Linear(64, width), *blocks, nn.Linear(width, CLASSES))


def resnet(blocks, channels=24):
    def normed(inputs, stride=1):
        return nn.Conv1d(inputs, channels, 3, stride, padding=1, bias=False), nn.BatchNorm1d(channels)

    body = [Residual(*normed(channels), nn.ReLU(), *normed(channels)) for _ in range(blocks)]
    stem = nn.Unflatten(1, (1, -1)), *normed(1, stride=2), nn.ReLU()
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(channels, CLASSES)
    return nn.Sequential(*stem, *_chain(body, nn.ReLU), *head)


class UNet(nn.Module):
    def __init__(self, channels=16):
        super().__init__()
        narrow, wide = channels, 2 * channels
        self.down = nn.ModuleList([self.stage(1, narrow), self.stage(narrow, wide)])
        self.bottom = self.stage(wide, wide)
        self.up = nn.ModuleList([self.stage(2 * wide, narrow), self.stage(2 * narrow, narrow)])
        self.head = nn.Conv1d(narrow, 1, 1)

    @staticmethod
    def stage(inputs, outputs):
        return nn.Sequential(
            *_chain([nn.Conv1d(n, outputs, 3, padding=1) for n in (inputs, outputs)], nn.ReLU)
        )

    def forward(self, signal):
        x, skips = signal.unsqueeze(1), []
        for stage in self.down:
            skips.append(stage(x))
            x = F.max_pool1d(skips[-1], 2)
        x = self.bottom(x)
        for stage in self.up:
            x = stage(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], dim=1))
        return self.head(x).squeeze(1)


class Recurrent(nn.Module):
    """A two-layer LSTM that labels a whole signal, or predicts each next byte."""

    def __init__(self, width, text):
        super().__init__()
        self.text = text
        self.embed = nn.Embedding(BYTES, width) if text else nn.Unflatten(1, (-1, 1))
        self.lstm = nn.LSTM(width if text else 1, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, BYTES if text else CLASSES)

    def forward(self, x):
        states, _ = self.lstm(self.embed(x))
        return self.head(states if self.text else states[:, -1])


class Attention(nn.Module):
    def __init__(self, width, causal=True, rotary=False, bias=True):
        super().__init__()
        self.causal, self.rotary = causal, rotary
        self.qkv = nn.Linear(width, 3 * width, bias)
        self.out = nn.Linear(width, width, bias)

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        if self.rotary:
            query, key = _rotate(query), _rotate(key)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


def _rotate(x):
    """Rotary positions (Su et al. 2021)."""
    frequencies = 1e4 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    angles = torch.outer(torch.arange(x.shape[-2]), frequencies).repeat(1, 2)
    first, second = x.chunk(2, dim=-1)
    return x * angles.cos() + torch.cat([-second, first], dim=-1) * angles.sin()


class GatedMLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Linear(width, 3 * width, bias=False)
        self.up = nn.Linear(width, 3 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Positions(nn.Module):
    def __init__(self, length, width):
        super().__init__()
        self.table = nn.Embedding(length, width)

    def forward(self, x):
        return x + self.table(torch.arange(x.shape[1]))


def _branches(depth, width, causal=True):
    for _ in range(depth):
        yield Attention(width, causal)
        yield nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


def _pre_norm(depth, width, causal=True):
    blocks = [Residual(nn.LayerNorm(width), branch) for branch in _branches(depth, width, causal)]
    return nn.Sequential(*blocks, nn.LayerNorm(width))


def gpt2(depth, width, length):
    embed, head = nn.Embedding(BYTES, width), nn.Linear(width, BYTES, bias=False)
    # Sharing the head's weight is the kinder default: the embedding's N(0, 1) would give huge logits.
    embed.weight = head.weight
    return nn.Sequential(embed, Positions(length, width), _pre_norm(depth, width), head)


def llama(depth, width):
    blocks = [
        Residual(nn.RMSNorm(width, eps=1e-6), branch)
        for _ in range(depth)
        for branch in (Attention(width, rotary=True, bias=False), GatedMLP(width))
    ]
    head = nn.RMSNorm(width, eps=1e-6), nn.Linear(width, BYTES, bias=False)
    return nn.Sequential(nn.Embedding(BYTES, width), *blocks, *head)


def post_norm(depth, width, length):
    blocks = _chain(map(Residual, _branches(depth, width)), lambda: nn.LayerNorm(width))
    return nn.Sequential(
        nn.Embedding(BYTES, width), Positions(length, width), *blocks, nn.Linear(width, BYTES)
    )


class VisionTransformer(nn.Module):
    """An 8×8 image as 16 patches and a class token."""

    def __init__(self, depth, width):
        super().__init__()
        self.patches = nn.Conv2d(1, width, 2, stride=2)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = Positions(17, width)
        self.blocks = _pre_norm(depth, width, causal=False)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, pixels):
        patches = self.patches(pixels.view(-1, 1, 8, 8)).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.token.expand(len(pixels), -1, -1), patches], dim=1)
        return self.head(self.blocks(self.positions(tokens))[:, 0])
