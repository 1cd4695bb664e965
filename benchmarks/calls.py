"""Every public call on small and large models, beside one forward and backward pass.

python -m benchmarks.calls [model ...]
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.nn import functional as F

import gainstage as gs
from benchmarks.init_speed import seconds
from benchmarks.training.models import mlp


def plain(depth, width, samples):
    return (
        mlp(depth, nn.ReLU, width=width),
        torch.randn(samples, 64),
        torch.randint(10, (samples,)),
        F.cross_entropy,
    )


def resnet():
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=10))
    return model, {"pixel_values": torch.randn(8, 3, 128, 128), "labels": torch.randint(10, (8,))}, None, None


def gpt2():
    tokens = torch.randint(30000, (4, 64))
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    return model, {"input_ids": tokens, "labels": tokens}, None, None


MODELS = {
    "4 layers": lambda: plain(4, 64, 32),
    "300 layers": lambda: plain(300, 64, 32),
    "24 wide layers": lambda: plain(24, 2048, 256),
    "ResNet-50": resnet,
    "GPT-2": gpt2,
}


def timings(model, inputs, target, loss, folder):
    def step():
        value = loss(model(inputs), target) if loss else model(**inputs).loss
        torch.autograd.grad(value, list(model.parameters()))

    def mend():
        with torch.no_grad():
            matrices[len(matrices) // 2].mul_(torch.nan)
        assert gs.fix(model, inputs, target, loss=loss).ok

    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    plan = gs.init(model, inputs, target, loss=loss)
    report = gs.check(model, inputs, target, loss=loss)
    calls = {
        "plain pass": step,
        "plan": lambda: gs.plan(model, inputs, target, loss=loss),
        "apply": lambda: plan.apply(model),
        "calibrate": lambda: gs.init(model, inputs, target, loss=loss, calibrate=True),
        "check": lambda: gs.check(model, inputs, target, loss=loss),
        "fix": mend,
        "compare": lambda: gs.compare(model, inputs, target, loss=loss, starts=["auto", "he"], seeds=2),
        "print": lambda: (repr(plan), repr(report)),
        "save": lambda: report.save(folder / "report.html"),
    }
    return {name: seconds(call) for name, call in calls.items()}


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            taken = timings(*MODELS[name](), Path(folder))
        calls = ", ".join(f"{call} {time * 1e3:.1f}" for call, time in taken.items())
        print(f"{name}, in ms: {calls}")
