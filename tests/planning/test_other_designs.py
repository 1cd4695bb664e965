"""Generators, flows, recommenders, graph networks and policies, as people write them."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Independent, Normal

import gainstage as gs
from tests.building import Net, changed, mlp, rms, state
from tests.planning.test_keeping import X, train


def zeroed(layer, bias=0.0):
    nn.init.zeros_(layer.weight)
    layer.bias.data[:] = torch.tensor(bias)
    return layer


def test_every_pixel_of_a_generator_depends_on_its_noise():
    layers = [nn.ConvTranspose2d(16, 16, 4, 2 if index else 1, min(index, 1)) for index in range(4)]
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())), nn.Conv2d(16, 1, 1))
    noise = torch.randn(64, 16, 1, 1)
    gs.init(model, noise)
    assert model(noise).std(0).min() > 0.01


def coupling(m, x):
    for net in m.nets:
        kept, moved = x.chunk(2, 1)
        log_scale, shift = net(kept).chunk(2, 1)
        x = torch.cat([moved * log_scale.exp() + shift, kept], 1)
    return x


@pytest.mark.parametrize("zero", [False, True])
def test_a_flow_starts_tame_and_keeps_its_zeros(zero):
    model, x = (
        Net(coupling, nets=nn.ModuleList(mlp(3, features=4, classes=8) for _ in range(8))),
        torch.randn(256, 8),
    )
    for net in model.nets if zero else ():
        zeroed(net[-1])
    assert len(gs.init(model, x).kept) == 8 * zero
    assert rms(model(x)) < 5


def test_a_dot_product_of_embeddings_starts_near_chance():
    def score(m, users, items):
        return (m.user(users) * m.item(items)).sum(-1) + m.liking(items)[:, 0]

    model = Net(score, user=nn.Embedding(99, 64), item=nn.Embedding(99, 64), liking=nn.Embedding(99, 1))
    pairs = tuple(torch.randint(99, (2, 512)))
    gs.init(model, pairs)
    assert 0.1 < rms(model(*pairs)) < 0.5


def test_a_recurrence_on_a_concatenated_state_stays_level():
    def forward(m, x):
        hidden = torch.zeros(len(x), 64)
        for step in x.unbind(1):
            hidden = m.cell(torch.cat([step, hidden], 1)).relu()
        return m.head(hidden)

    model, x = Net(forward, cell=nn.Linear(72, 64), head=nn.Linear(64, 10)), torch.randn(32, 30, 8)
    gs.init(model, x)
    assert 0.1 < rms(model(x)) < 2


def test_a_graph_convolution_is_a_chain_whatever_the_number_of_nodes():
    def forward(m, x, adjacency):
        for layer in m.layers:
            x = (adjacency @ layer(x)).relu()
        return adjacency @ m.head(x)

    model = Net(forward, layers=nn.ModuleList(nn.Linear(32, 32) for _ in range(3)), head=nn.Linear(32, 7))
    plan = gs.plan(model, (torch.randn(200, 32), torch.eye(200)))
    assert (plan["layers.2.weight"].activation, plan["head.weight"].role) == ("relu", "output")
    assert plan["layers.2.weight"].std == pytest.approx(0.25)


def test_a_policy_inside_a_distribution_is_an_output():
    def forward(m, x):
        return Independent(Normal(m.actor(x), m.log_std.exp()), 1), m.critic(x)

    plan = gs.plan(Net(forward, actor=mlp(2), critic=mlp(2), log_std=torch.full((10,), -0.7)), X)
    assert plan["actor.2.weight"].role == "output"
    assert set(plan.kept) == {"log_std"}


def test_summed_heads_share_one_prior():
    model, y = (
        Net(lambda m, x: m.wide(x) + m.deep(x), wide=nn.Linear(64, 1), deep=mlp(3, classes=1)),
        torch.randn(512, 1) + 100,
    )
    gs.init(model, X, y, loss=F.mse_loss)
    assert model(X).mean().item() == pytest.approx(100, abs=1)


def test_what_steers_another_signal_keeps_its_start():
    def forward(m, x):
        images = x.view(-1, 1, 8, 8)
        grid = F.affine_grid(m.where(x).view(-1, 2, 3), images.shape, align_corners=False)
        warped = m.body(F.grid_sample(images, grid, align_corners=False).flatten(1))
        return warped @ (m.turn(x).view(-1, 10, 10) + torch.eye(10)).mean(0) * m.temperature + m.offset

    steering = {
        "where": zeroed(nn.Linear(64, 6), [1.0, 0, 0, 0, 1, 0]),
        "turn": zeroed(nn.Linear(64, 100)),
        "temperature": torch.tensor(10.0),
        "offset": torch.tensor(-10.0),
    }
    model = Net(forward, body=mlp(2), **steering)
    before = state(model)
    gs.init(model, X)
    assert all(name.startswith("body") for name in changed(model, before))


def test_a_fresh_batch_norm_in_evaluation_mode_is_not_relied_on():
    model = mlp(20, lambda: nn.Sequential(nn.BatchNorm1d(64), nn.ReLU())).eval()
    gs.init(model, X)
    assert model(X).std(0).mean() > 0.1


def test_vmap_inside_forward():
    model = Net(lambda m, x: torch.vmap(lambda row: m.net(row + torch.ones(64)))(x), net=mlp(2))
    assert gs.plan(model, X)["net.0.weight"].activation == "relu"


def test_caches_on_the_model_and_objects_in_the_batch_are_left_as_they_were():
    def forward(m, batch):
        m.cache.append(batch.x)
        m.count.add_(1)
        batch.x = m.net(batch.x)
        return batch.x

    model, batch = Net(forward, net=mlp(2), cache=[]), SimpleNamespace(x=X)
    model.count = torch.zeros(1)
    gs.plan(model, batch)
    assert (model.cache, model.count.item()) == ([], 0)
    assert batch.x is X


def test_unfilled_factors_of_a_weight_can_learn():
    model = Net(
        lambda m, x: x @ (m.left @ m.right), left=torch.zeros(64, 4), right=torch.full((4, 10), math.nan)
    )
    gs.init(model, X)
    assert 0.01 < rms(model(X)) < 2


def convolution_with_a_norm():
    body = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *body, nn.Linear(72, 10))


@pytest.mark.parametrize(
    ("build", "reloaded"), [(lambda: nn.Linear(64, 10), False), (convolution_with_a_norm, True)]
)
def test_the_smallest_trained_models_are_refused(build, reloaded):
    model = train(build(), 100, lambda parameters: torch.optim.Adam(parameters, 1e-2))
    with pytest.raises(gs.GainstageError, match="look trained"):
        gs.init(copy.deepcopy(model) if reloaded else model, X)


def test_a_deep_correction_of_the_input_is_mirrored_and_starts_faint():
    model = Net(lambda m, x: x - m.noise(x), noise=mlp(16, classes=64))
    plan = gs.init(model, X)
    assert {entry.scheme for name, entry in plan.items() if name.endswith("weight")} == {"mirrored"}
    assert rms(model(X) - X) == pytest.approx(0.1 * rms(X), rel=0.5)
    assert not gs.check(model, X).findings
