"""The faults. Each changes a trial at a random place, and returns the names at which it may be reported."""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.faults import hosts
from benchmarks.faults.hosts import Apply, Attention, Residual


class Fault(NamedTuple):
    """`in_weights` says that a change of weights can mend it."""

    code: str
    hosts: list[str]
    in_weights: bool
    inject: Callable


FAULTS = {}
PLAIN, ZOO = "mlp gelu-mlp cnn", "gpt2 llama bert vit"


def fault(code, hosts, in_weights=True):
    def register(inject):
        FAULTS[inject.__name__.replace("_", "-")] = Fault(code, hosts.split(), in_weights, inject)
        return inject

    return register


def _matrix(trial, pick):
    """Any hidden weight matrix."""
    found = [(n, p) for n, p in trial.model.named_parameters() if p.ndim in (2, 4) and "weight" in n]
    return pick.choice(
        [(name, p) for name, p in found[1:-1] or found[:1] if p.numel() > 1000 and "emb" not in name]
    )


def _fill_all(trial, fill):
    for _, layer in trial.hidden_layers():
        fill(layer.weight)
    return [name for name, _ in trial.hidden_layers()[:3]]


def _change_inputs(trial, change):
    trial.change_batches(lambda batch: batch._replace(inputs=change(batch.inputs)))
    return [trial.modules(nn.Linear, nn.Conv2d, nn.RNNBase)[0][0]]


def _follow(trial, name, *modules):
    trial.replace(name, nn.Sequential(trial.model.get_submodule(name), *modules))
    return [name]


def _head(trial):
    return trial.modules(nn.Linear)[-1]


@fault("input-scale", "mlp cnn resnet recurrent", False)
def raw_pixels(trial, pick):
    return _change_inputs(trial, lambda x: (x - x.min()) / (x.max() - x.min()) * 255)


@fault("input-scale", "mlp cnn tanh-mlp", False)
def divided_twice(trial, pick):
    return _change_inputs(trial, lambda x: (x - x.min()) / (x.max() - x.min()) / 255)


@fault("input-scale", "mlp tanh-mlp regressor", False)
def one_large_feature(trial, pick):
    scales = torch.ones(64)
    scales[pick.randrange(64)] = 10 ** pick.uniform(3, 5)
    return _change_inputs(trial, lambda x: x * scales)


@fault("uninitialized", f"mlp cnn resnet transformer recurrent {ZOO}")
def unfilled_weight(trial, pick):
    name, weight = _matrix(trial, pick)
    noise = torch.randint(-(2**31), 2**31, weight.shape, dtype=torch.int32)
    sparse = noise.view(torch.float32).nan_to_num(0, 0, 0) * (torch.rand(weight.shape) < 0.05)
    weight.copy_(pick.choice([noise.view(torch.float32), (noise & 0xFFFF).view(torch.float32), sparse]))
    return [name]


@fault("weight-outliers", f"mlp cnn transformer {ZOO}")
def sampler_outliers(trial, pick):
    name, weight = _matrix(trial, pick)
    weight.view(-1)[torch.randperm(weight.numel())[: pick.randint(3, 12)]] = -100 * weight.std()
    return [name]


@fault("symmetric-units", f"{PLAIN} tanh-mlp")
def constant_weights(trial, pick):
    value = pick.choice([0.0, 0.01, 0.1, 1.0])
    for _, layer in trial.modules(nn.Linear, nn.Conv2d):
        layer.weight.fill_(value), layer.bias.zero_()
    return [trial.hidden_layers()[0][0]]


@fault("symmetric-units", "mlp cnn resnet transformer llama")
def one_constant_layer(trial, pick):
    name, weight = _matrix(trial, pick)
    weight.fill_(pick.choice([0.01, 0.05, 0.5]))
    return [name]


@fault("symmetric-units", "mlp cnn transformer bert vit")
def shards_share_a_seed(trial, pick):
    name, weight = _matrix(trial, pick)
    first, *others = weight.chunk(pick.choice([2, 4, 8]))
    for shard in others:
        shard.copy_(first)
    return [name]


@fault("symmetric-units", "transformer encoder llama")
def zero_embedding(trial, pick):
    name, table = trial.modules(nn.Embedding)[0]
    table.weight.zero_()
    return [name]


@fault("cloned-layers", "encoder transformer llama bert")
def copied_layers(trial, pick):
    name, stack = next((n, m) for n, m in trial.modules(nn.ModuleList, nn.Sequential) if len(m) > 2)
    period = (
        1 if len({len(layer.state_dict()) for layer in stack}) == 1 and not hasattr(stack[0], "branch") else 2
    )
    for index in range(period, len(stack)):
        stack[index].load_state_dict(copy.deepcopy(stack[index % period].state_dict()))
    return [f"{name}.{period}"]


def _norms(trial):
    return [
        (n, m) for n, m in trial.model.named_modules() if "Norm" in type(m).__name__ and "branch.4" not in n
    ]


@fault("norm-gain", f"resnet transformer encoder {ZOO}")
def drawn_gains(trial, pick):
    for _, norm in _norms(trial):
        norm.weight.normal_(0, 0.02)
    return [name for name, _ in _norms(trial)[:2]]


@fault("norm-gain", "resnet encoder bert gpt2")
def one_zero_gain(trial, pick):
    name, norm = pick.choice(_norms(trial))
    norm.weight.zero_()
    return [name]


@fault("vanishing-signal", "deep-mlp deep-cnn deep-mlp")
def default_start(trial, pick):
    for _, layer in trial.hidden_layers():
        layer.reset_parameters()
    return [name for name, _ in trial.hidden_layers()[:3]]


@fault("vanishing-signal", "deep-mlp deep-mlp")
def xavier_under_relu(trial, pick):
    return _fill_all(trial, nn.init.xavier_normal_)


@fault("vanishing-signal", "mlp cnn deep-mlp tanh-mlp")
def small_std(trial, pick):
    std = pick.choice([1e-3, 2e-3, 5e-3])
    return _fill_all(trial, lambda weight: weight.normal_(0, std))


@fault("vanishing-signal", f"{PLAIN} tanh-mlp")
def one_tiny_layer(trial, pick):
    name, layer = pick.choice(trial.hidden_layers())
    layer.weight.mul_(10 ** -pick.uniform(3, 6))
    return [name]


@fault("exploding-signal", f"{PLAIN} deep-mlp residual-mlp")
def unit_std(trial, pick):
    return _fill_all(trial, torch.Tensor.normal_)


@fault("exploding-signal", f"{PLAIN} regressor")
def one_huge_layer(trial, pick):
    name, layer = pick.choice(trial.hidden_layers())
    layer.weight.mul_(10 ** pick.uniform(2, 4))
    return [name]


@fault("exploding-signal", "transformer transformer")
def one_huge_branch(trial, pick):
    name, layer = pick.choice([(n, m) for n, m in trial.hidden_layers() if not n.endswith("qkv")])
    layer.weight.mul_(10 ** pick.uniform(2.7, 4))
    return [name]


class InFirst(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(nn.init.kaiming_normal_(torch.empty(inputs, outputs)))

    def forward(self, x):
        return x @ self.weight


@fault("fan-mismatch", "mlp mlp")
def stored_in_first(trial, pick):
    narrow = pick.choice([8, 16])
    trial.model = nn.Sequential(
        *hosts.chain(1, 1024)[:2],
        InFirst(1024, 128),
        nn.ReLU(),
        InFirst(128, narrow),
        nn.ReLU(),
        nn.Linear(narrow, 10),
    )
    nn.init.kaiming_normal_(trial.model[0].weight)
    return ["2"]


@fault("fan-mismatch", "cnn cnn")
def fan_out_without_groups(trial, pick):
    trial.model = hosts.started(hosts.convolutions(pick.randint(4, 7), 16, groups=pick.choice([4, 8])))
    for _, layer in trial.hidden_layers()[1:]:
        nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return ["2"]


@fault("fan-mismatch", "deep-mlp deep-mlp")
def forgotten_slope(trial, pick):
    slope = pick.uniform(0.5, 0.8)
    for name, _ in trial.modules(nn.ReLU):
        trial.replace(name, nn.LeakyReLU(slope))
    return ["0", "2", "4"]


@fault("residual-growth", "residual-mlp residual-mlp residual-mlp")
def full_size_branches(trial, pick):
    _fill_all(trial, nn.init.kaiming_normal_)
    return [name for name, _ in trial.modules(Residual)[:2]]


@fault("residual-growth", "deep-resnet deep-resnet")
def frozen_fresh_norms(trial, pick):
    for _, norm in trial.modules(nn.BatchNorm2d):
        norm.eval()
    return [name for name, _ in trial.modules(Residual)[:2]]


@fault("dead-units", f"{PLAIN} deep-mlp regressor")
def negative_bias(trial, pick):
    name, layer = pick.choice(trial.hidden_layers())
    layer.bias.fill_(-pick.uniform(6, 20))
    return [name]


@fault("saturated-units", "tanh-mlp tanh-mlp tanh-mlp")
def saturating_weights(trial, pick):
    name, layer = pick.choice(trial.hidden_layers())
    layer.weight.mul_(pick.uniform(20, 100))
    return [name]


@fault("saturated-units", "tanh-mlp tanh-mlp")
def saturating_bias(trial, pick):
    name, layer = pick.choice(trial.hidden_layers())
    layer.bias.fill_(pick.uniform(4, 10))
    return [name]


@fault("rank-collapse", "deep-mlp deep-mlp")
def very_deep_chain(trial, pick):
    trial.model = hosts.chain(pick.randint(35, 50), 64, lambda: nn.Sequential(nn.LayerNorm(64), nn.ReLU()))
    return [name for name, _ in trial.hidden_layers()[:8]]


@fault("rank-collapse", "encoder")
def deep_post_norm(trial, pick):
    trial.model.blocks = nn.Sequential(*(hosts.encoder_layer() for _ in range(pick.randint(20, 24))))
    for _, attention in trial.modules(nn.MultiheadAttention):
        attention.out_proj.weight.normal_(0, 48**-0.5), attention.in_proj_weight[96:].normal_(0, 48**-0.5)
    return ["blocks"]


@fault("attention-scale", "transformer transformer transformer transformer", False)
def unscaled_scores(trial, pick):
    name, attention = pick.choice(trial.modules(Attention))
    attention.scale = pick.choice([1.0, 1 / attention.scale])
    return [name]


@fault("attention-scale", "transformer encoder llama")
def large_queries(trial, pick):
    found = [(n, p) for n, p in trial.model.named_parameters() if p.ndim == 2]
    name, weight = pick.choice([(n, p) for n, p in found if "qkv" in n or "in_proj" in n or "q_proj" in n])
    weight[: weight.shape[1]].mul_(1000 if "q_proj" in name else 40)
    return [name.rpartition(".")[0].removesuffix(".qkv").removesuffix(".q_proj")]


@fault("non-finite", "transformer transformer", False)
def masked_row(trial, pick):
    name, attention = pick.choice(trial.modules(Attention))
    attention.mask = torch.ones(16, 16, dtype=torch.bool).triu()
    return [name]


@fault("non-finite", "mlp cnn resnet regressor", False)
def outside_the_domain(trial, pick):
    name, _ = pick.choice(trial.modules(nn.ReLU))
    return _follow(trial, name, Apply(pick.choice([torch.log, torch.reciprocal, lambda x: x / x])))


@fault("non-finite", "mlp cnn", False)
def half_overflow(trial, pick):
    name, _ = pick.choice(trial.modules(nn.ReLU))
    return _follow(trial, name, Apply(lambda x: (x.half() * 300).square().float().sqrt() / 300))


@fault("initial-loss", "mlp cnn resnet gpt2 llama bert")
def unit_head(trial, pick):
    name, head = _head(trial)
    head.weight.normal_(0, pick.choice([1, 2]))
    return [name, *(n for n, p in trial.model.named_parameters() if p is head.weight)]


@fault("initial-loss", "mlp gelu-mlp")
def no_prior(trial, pick):
    name, head = _head(trial)
    trial.replace(name, nn.Linear(head.in_features, 200))
    loss = F.binary_cross_entropy_with_logits
    trial.change_batches(lambda batch: batch._replace(target=F.one_hot(batch.target, 200).float(), loss=loss))
    return [name]


@fault("output-activation", "mlp cnn resnet transformer recurrent", False)
def squashed_logits(trial, pick):
    return _follow(trial, _head(trial)[0], pick.choice([nn.Softmax(-1), nn.Sigmoid(), nn.ReLU()]))


@fault("loss-broadcast", "regressor regressor regressor", False)
def flat_targets(trial, pick):
    loss = pick.choice([F.mse_loss, F.l1_loss, lambda output, target: (output - target).square().mean()])
    trial.change_batches(lambda batch: batch._replace(target=batch.target[:, 0], loss=loss))
    return [_head(trial)[0]]


@fault("batch-mixing", "recurrent encoder recurrent encoder", False)
def sequence_first(trial, pick):
    name, layer = pick.choice(trial.modules(nn.RNNBase, nn.MultiheadAttention))
    layer.batch_first = False
    return [name]


@fault("batch-mixing", "mlp cnn transformer", False)
def softmax_over_batch(trial, pick):
    return _follow(trial, _head(trial)[0], nn.LogSoftmax(0))


@fault("no-gradient", "mlp cnn resnet transformer", False)
def detached(trial, pick):
    name, _ = pick.choice(trial.modules(nn.ReLU, nn.GELU))
    return _follow(trial, name, Apply(torch.detach))


@fault("no-gradient", "mlp cnn regressor")
def zero_before_relu(trial, pick):
    name, layer = pick.choice(trial.hidden_layers())
    layer.weight.zero_()
    return [name]


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = (
            nn.Linear(base.in_features, 8, bias=False),
            nn.Linear(8, base.out_features, bias=False),
        )
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@fault("no-gradient", "mlp transformer llama")
def both_factors_zero(trial, pick):
    name, layer = pick.choice(trial.hidden_layers())
    trial.replace(name, Adapted(layer))
    trial.model.get_submodule(name).down.weight.zero_()
    return [name]


@fault("no-gradient", "regressor regressor", False)
def lone_axis(trial, pick):
    return _follow(trial, _head(trial)[0], pick.choice([nn.Softmax(-1), nn.LayerNorm(1)]))


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


@fault("no-gradient", "mlp cnn", False)
def checkpoint_after_frozen(trial, pick):
    first, *later = trial.hidden_layers()
    first[1].requires_grad_(False)
    trial.replace(later[0][0], Checkpointed(later[0][1], reentrant=True))
    return [later[0][0]]


class Listed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layers = [layer]

    def forward(self, x):
        return self.layers[0](x)


@fault("unregistered-parameter", "mlp cnn transformer", False)
def plain_list(trial, pick):
    name, layer = pick.choice(trial.hidden_layers())
    trial.replace(name, Listed(layer))
    return [name]


@fault("unregistered-parameter", "mlp resnet vit", False)
def left_out_of_optimizer(trial, pick):
    name, weight = _matrix(trial, pick)
    trial.optimize = lambda model: torch.optim.Adam([p for p in model.parameters() if p is not weight], 2e-3)
    return [name]


@fault("vanishing-gradient", "deep-mlp deep-cnn deep-mlp")
def deep_sigmoids(trial, pick):
    for name, _ in trial.modules(nn.ReLU):
        trial.replace(name, nn.Sigmoid())
    return _fill_all(trial, nn.init.xavier_normal_)


@fault("exploding-gradient", "deep-mlp deep-mlp")
def chaotic_tanh(trial, pick):
    trial.model = hosts.chain(pick.randint(70, 100), 64, nn.Tanh)
    return _fill_all(trial, lambda weight: nn.init.xavier_normal_(weight, pick.uniform(1.7, 2)))


@fault("exploding-gradient", "plain-rnn plain-rnn")
def large_recurrence(trial, pick):
    trial.model.rnn.weight_hh_l0.normal_(0, pick.uniform(3, 5) / math.sqrt(64))
    return ["rnn"]


@fault("update-ratio", "mlp cnn resnet transformer recurrent gpt2", False)
def wrong_learning_rate(trial, pick):
    kind, rate = pick.choice([(torch.optim.Adam, 1.0), (torch.optim.Adam, 1e-8), (torch.optim.SGD, 1e-9)])
    trial.optimize = lambda model: kind(model.parameters(), rate)
    return [name for name, _ in trial.model.named_parameters()]
