"""Healthy models that look like one of the faults."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.faults import hosts
from benchmarks.faults.hosts import Apply, Attention, Residual, Trial
from benchmarks.faults.injections import Adapted, Checkpointed

LOOKALIKES = {}


def lookalike(host):
    def register(change):
        def build(seed):
            trial = hosts.build(host, seed)
            with torch.no_grad():
                change(trial)
            return trial

        LOOKALIKES[change.__name__.replace("_", "-")] = build
        return change

    return register


def _zeroed(layer):
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


@lookalike("resnet")
def zero_last_gain(trial):
    for _, block in trial.modules(Residual):
        _zeroed(block.branch[-1])


@lookalike("transformer")
def lora(trial):
    trial.model.requires_grad_(False)
    for name, layer in trial.hidden_layers():
        trial.replace(name, Adapted(layer))


class Modulated(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.condition, self.embed = nn.Linear(64, width), nn.Linear(8, width)
        self.attentions = nn.ModuleList(Attention(width, 2, fused=True) for _ in range(3))
        self.modulations = nn.ModuleList(_zeroed(nn.Linear(width, 3 * width)) for _ in range(3))
        self.head = _zeroed(nn.Linear(width, 10))

    def forward(self, pixels):
        x, condition = self.embed(pixels.view(-1, 8, 8)), F.silu(self.condition(pixels))
        for attention, modulation in zip(self.attentions, self.modulations, strict=True):
            shift, scale, gate = modulation(condition)[:, None].chunk(3, -1)
            x = x + gate * attention(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        return self.head(x.mean(1))


@lookalike("mlp")
def adaln_zero(trial):
    trial.model = Modulated()


class Controlled(nn.Module):
    def __init__(self, trunk):
        super().__init__()
        self.trunk, self.copy = trunk.requires_grad_(False), hosts.convolutions(2, 16)[:4]
        self.copy.load_state_dict(trunk[:4].state_dict())
        self.hint, self.zero = _zeroed(nn.Conv2d(1, 1, 1)), _zeroed(nn.Conv2d(16, 16, 1))

    def forward(self, x):
        return self.trunk[4:](self.trunk[:4](x) + self.zero(self.copy(x + self.hint(x))))


@lookalike("cnn")
def zero_convolutions(trial):
    trial.model = Controlled(trial.model)


class Gain(nn.Module):
    def __init__(self, value, apply):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.full([48], value)), apply

    def forward(self, x):
        return self.function(x, self.weight)


@lookalike("transformer")
def layer_scale(trial):
    for _, block in trial.modules(Residual):
        block.branch.append(Gain(1e-6, torch.mul))


@lookalike("transformer")
def one_plus_gain(trial):
    for name, _ in trial.modules(nn.LayerNorm):
        trial.replace(
            name, Gain(0.0, lambda x, w: x * torch.rsqrt(x.square().mean(-1, True) + 1e-6) * (1 + w))
        )


@lookalike("mlp")
def zero_head(trial):
    _zeroed(trial.model[-1])


@lookalike("transformer")
def causal_mask(trial):
    for _, attention in trial.modules(Attention):
        attention.mask = torch.ones(16, 16, dtype=torch.bool).triu(1)


@lookalike("transformer")
def scale_in_the_queries(trial):
    for _, attention in trial.modules(Attention):
        attention.qkv.weight[:48] *= attention.scale
        attention.qkv.bias.zero_()
        attention.scale = 1.0


@lookalike("resnet")
def frozen_backbone(trial):
    trial.model[:-1].requires_grad_(False)


class Experts(nn.Module):
    def __init__(self, width=64, count=16):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(hosts.chain(1, width, outputs=width) for _ in range(count))

    def forward(self, x):
        weight, choice = self.router(x).softmax(-1).max(-1)
        mixed = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            mixed[choice == index] = expert(x[choice == index])
        return x + weight[:, None] * mixed


@lookalike("mlp")
def idle_experts(trial):
    trial.model.insert(0, Experts())


@lookalike("mlp")
def bias_before_batch_norm(trial):
    for name, layer in trial.hidden_layers():
        trial.replace(name, nn.Sequential(layer, nn.BatchNorm1d(layer.out_features)))


@lookalike("mlp")
def prior_bias(trial):
    trial.model[-1] = nn.Linear(trial.model[-1].in_features, 100)
    trial.model[-1].bias.fill_(-math.log(99))
    loss = F.binary_cross_entropy_with_logits
    trial.change_batches(lambda batch: batch._replace(target=F.one_hot(batch.target, 100).float(), loss=loss))


@lookalike("cnn")
def log_softmax(trial):
    trial.model.append(nn.LogSoftmax(-1))


@lookalike("mlp")
def soft_cap(trial):
    trial.model.append(Apply(lambda x: 30 * torch.tanh(x / 30)))


@lookalike("mlp")
def shallow_default(trial):
    trial.model = hosts.chain(5, 128)


@lookalike("mlp")
def shallow_sigmoids(trial):
    trial.model = hosts.chain(2, 128, nn.Sigmoid)


@lookalike("cnn")
def unit_pixels(trial):
    trial.model = hosts.convolutions(3, 16)
    trial.change_batches(lambda batch: batch._replace(inputs=(batch.inputs + 0.82) / 2.7))


@lookalike("cnn")
def scales_its_own_pixels(trial):
    trial.model.insert(0, Apply(lambda x: x / 255))
    trial.change_batches(lambda batch: batch._replace(inputs=(batch.inputs + 0.82) * 95))


@lookalike("mlp")
def tied_layers(trial):
    trial.model[4].weight = trial.model[2].weight


@lookalike("mlp")
def identity_start(trial):
    for _, layer in trial.hidden_layers()[1:]:
        nn.init.eye_(layer.weight)


@lookalike("mlp")
def contrastive(trial):
    def loss(output, labels):
        unit = F.normalize(output, dim=-1)
        return F.cross_entropy(unit @ unit.T / 0.07, torch.arange(len(labels)))

    trial.change_batches(lambda batch: batch._replace(loss=loss))


@lookalike("mlp")
def checkpointed(trial):
    trial.model[2], trial.model[4] = Checkpointed(trial.model[2], True), Checkpointed(trial.model[4], False)


@lookalike("recurrent")
def sequence_first_data(trial):
    rnn = trial.model.rnn
    rnn.batch_first = False
    trial.model.forward = lambda x: trial.model.head(rnn(x)[0][-1])
    trial.change_batches(lambda batch: batch._replace(inputs=batch.inputs.transpose(0, 1)))


def _pretrained(name, kind, key="input_ids"):
    def build(seed):
        import transformers

        model = getattr(transformers, kind).from_pretrained(name)

        def draw(seed, size):
            pixels = hosts.images(seed, size).inputs
            if key == "pixel_values":
                return hosts.Batch({key: F.interpolate(pixels, 224, mode="bilinear").repeat(1, 3, 1, 1)})
            text = bytes(hosts.data.source_bytes()[0][9000 * seed :][:9000].tolist()).decode(errors="ignore")
            ids = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False)[key]
            ids = torch.tensor(ids[: 32 * size]).view(size, 32)
            return hosts.Batch({key: ids} if kind == "AutoModel" else {key: ids, "labels": ids})

        return Trial(model, draw, lambda model: torch.optim.AdamW(model.parameters(), 2e-5), size=2)

    return build


PRETRAINED = {
    name: _pretrained(name, *how)
    for name, *how in [
        ("openai-community/gpt2", "AutoModelForCausalLM"),
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM"),
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
        ("microsoft/resnet-50", "AutoModelForImageClassification", "pixel_values"),
        ("google/vit-base-patch16-224", "AutoModelForImageClassification", "pixel_values"),
        ("facebook/dinov2-small", "AutoModel", "pixel_values"),
    ]
}
