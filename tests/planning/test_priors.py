"""Whatever lies between the last layer and the loss, the first predictions are near the targets."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gainstage as gs
from tests.building import Net, mlp

GENERATOR = torch.Generator().manual_seed(0)
X, NOISE = torch.randn(256, 64, generator=GENERATOR), torch.randn(256, 8, generator=GENERATOR)
MEANS, STDS = 300 + torch.arange(8.0), 10 + torch.arange(8.0) / 8

PREDICTIONS = {
    "plain": lambda m, x: m.a(x),
    "shifted and scaled": lambda m, x: m.a(x) * 10 + 280,
    "negated": lambda m, x: 5 - m.a(x),
    "unit by unit": lambda m, x: m.a(x) * STDS + MEANS,
    "summed": lambda m, x: m.a(x) + m.b(x) + m.c(x),
    "subtracted": lambda m, x: 3 * (m.a(x) - m.b(x)) + 10,
    "shared": lambda m, x: m.a(x) + m.a(x.flip(1)),
    "dueling": lambda m, x: m.a(x) + (advantage := m.b(x)) - advantage.mean(1, keepdim=True),
    "pooled": lambda m, x: m.a(torch.stack([x, -x, x.flip(1)], 1)).sum(1),
    "beside a kept offset": lambda m, x: m.a(x) + m.offset,
    "scaled by the data": lambda m, x: m.a(x) * (10 * x.std(1, keepdim=True)) + (x[:, :1] + 303),
    "added to the data": lambda m, x: m.a(x) + (x[:, :1] + 303),
}


@pytest.mark.parametrize("form", PREDICTIONS)
def test_a_regression_starts_at_its_targets(form):
    model = Net(PREDICTIONS[form], **{name: mlp(2, classes=8) for name in "abc"}, offset=torch.tensor(200.0))
    model.offset.requires_grad_(False)
    target = NOISE * STDS + 303.5
    gs.init(model, X, target, loss=F.mse_loss, seed=0)
    assert F.mse_loss(model(X), target) < 2 * target.var()
    assert not gs.check(model, X, target, loss=F.mse_loss).findings


def test_rare_positives_set_the_sum_of_several_heads():
    model = Net(lambda m, x: m.a(x) + m.b(x) + m.c(x) - 1, **{name: mlp(2, classes=1) for name in "abc"})
    target = (torch.arange(256) % 64 == 0).float()[:, None]
    gs.init(model, X, target, loss=F.binary_cross_entropy_with_logits, seed=0)
    assert model(X).mean().item() == pytest.approx(torch.tensor(1 / 64).logit().item(), abs=0.5)


def test_generated_weights_have_the_size_that_their_layer_needs():
    model = Net(lambda m, x: m.head(F.linear(x, m.maker(m.code.weight).view(64, 64))), head=mlp(2))
    model.code, model.maker = nn.Embedding(1, 32), mlp(2, features=32, classes=64 * 64)
    gs.init(model, X, seed=0)
    assert model.maker(model.code.weight).std().item() == pytest.approx(1 / 8, rel=0.4)


def test_a_meta_model_with_batch_norm_takes_a_real_batch_and_its_prior():
    def build():
        return nn.Sequential(nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 8))

    with torch.device("meta"):
        empty = build()
    for model in (whole := build()), empty:
        gs.init(model, X, NOISE + 50, loss=F.mse_loss, seed=0, device="cpu")
    torch.testing.assert_close(empty.state_dict(), whole.state_dict(), rtol=0, atol=0)
