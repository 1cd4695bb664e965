"""A run that leaves out large results gives the graph of a real run, or makes way for one."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from torch import nn

import gainstage as gs
from gainstage.tracing import as_batch, trace, traced_run
from tests.building import Net, changed, state
from tests.planning.test_random_architectures import LENGTH, architectures

WIDE = 512
X = torch.randn(128, WIDE, generator=torch.Generator().manual_seed(0))


def described(graph):
    return [(node.op, node.inputs, node.shape, node.module) for node in graph]


def assert_real_graph(model, *data, loss=None):
    batch, before = as_batch(model, *data), state(model)
    with traced_run(model, batch, loss) as run:
        expected = described(run.graph)
    assert described(trace(model, batch, loss)) == expected
    assert not changed(model, before)


def multiplications(model, inputs):
    with torch.profiler.profile(with_flops=True) as profile:
        trace(model, as_batch(model, inputs))
    return sum(event.flops for event in profile.events() if "mm" in event.name or "conv" in event.name)


def between(function):
    torch.manual_seed(0)
    layers = {"first": nn.Linear(WIDE, WIDE), "last": nn.Linear(WIDE, WIDE)}
    return Net(lambda m, x: m.last(function(m.first(x))), **layers)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(architectures())
def test_a_random_architecture_has_the_same_graph(model):
    with pytest.MonkeyPatch.context() as patch:
        for limit in "_FIRST_LARGE", "_LARGE":
            patch.setattr(f"gainstage.tracing.hollow.{limit}", 0)
        assert_real_graph(model, torch.randn(4, 16, LENGTH), torch.arange(4), loss=F.cross_entropy)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
def test_no_product_of_a_transformer_is_computed(kind):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, vocab_size=4000, **sizes)
    builder = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    model, tokens = builder.from_config(config).train(), torch.randint(4000, (8, 64))
    batch = {"input_ids": tokens, "labels": tokens}
    assert_real_graph(model, batch)
    # Rotary angles are a product of constants.
    assert multiplications(model, batch) < 1e4


def test_convolutions_are_left_out_under_autocast_and_in_place():
    block = [nn.Conv2d(32, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    model, images = nn.Sequential(*block, nn.Conv2d(32, 8, 1)), torch.randn(16, 32, 48, 48)
    with torch.autocast("cpu"):
        assert_real_graph(model, images)
        assert multiplications(model, images) == 0


def test_experts_are_chosen_at_random_and_all_are_reached():
    def forward(model, x):
        weights, chosen = model.router(x := model.first(x)).softmax(-1).max(-1)
        mixed = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows = (chosen == expert).nonzero()[:, 0]
            mixed = mixed.index_add(0, rows, model.experts[expert](x[rows]) * weights[rows, None])
        return mixed

    experts = nn.ModuleList(nn.Linear(WIDE, WIDE) for _ in range(4))
    model = Net(forward, first=nn.Linear(WIDE, WIDE), router=nn.Linear(WIDE, 4), experts=experts)
    assert trace(model, as_batch(model, X)).reached == dict(model.named_parameters()).keys()
    assert multiplications(model, X) == 0


def through_a_view(x):
    memory = torch.zeros(2, *x.shape)
    earlier = memory[0]
    memory[0] = x
    return earlier.std() > 0.1


def caught(x):
    try:
        return bool(x.std() > 0.1)
    except Exception:
        return False


SCRIPTED = torch.jit.CompilationUnit("def double(x):\n    return 2 * x\n")

READS = {
    "item": lambda x: x.std().item() > 0.1,
    "truth": lambda x: x.abs().sum(),
    "list": lambda x: any(x[0].tolist()),
    "numpy": lambda x: x.detach().numpy().any(),
    "indices": lambda x: x.argsort(1)[:, 0].any(),
    "cast": lambda x: (100 * x).long().any(),
    "text": lambda x: f"{x[0, 0]:.4f}" != "0.0000",
    "no rule": lambda x: torch.fft.rfft(x).abs().sum(),
    "fill": lambda x: torch.full_like(X, x.detach().max()).any(),
    "constant": lambda x: F.grid_sample(X[None, None], x.view(1, 64, -1, 2), align_corners=False).std() > 0.1,
    "mapped": lambda x: torch.vmap(torch.std)(x).sum() > 0.1,
    "view": through_a_view,
    "caught": caught,
    "hidden": lambda x: SCRIPTED.double(x).std() > 0.1,
}


@pytest.mark.parametrize("read", READS)
def test_a_model_that_is_steered_by_its_values_sees_real_ones(read):
    model = between(lambda x: x.relu() if READS[read](x) else x.tanh())
    assert gs.plan(model, X)["first.weight"].activation == "relu"


def test_a_target_that_the_model_computes_is_measured():
    def forward(model, x):
        return {"loss": F.mse_loss(model.student(x), model.teacher(x).detach() + 7)}

    model = Net(forward, student=nn.Linear(WIDE, WIDE), teacher=nn.Linear(WIDE, WIDE))
    assert_real_graph(model, X)


def test_what_frozen_layers_compute_is_real_and_may_be_kept():
    kept = []
    model = between(lambda x: kept.append(x) or x)
    model.first.requires_grad_(False)
    gs.plan(model, X)
    torch.testing.assert_close(kept[0], model.first(X))


@pytest.mark.parametrize(
    ("model", "data", "cause"),
    [
        (between(lambda x: x[:, 1:]), (X,), "128x511"),
        (between(lambda x: x + x[1:]), (X,), "must match"),
        (between(torch.relu), (X.double(),), "dtype"),
        (between(torch.relu), (X, torch.full((128,), WIDE)), "out of bounds"),
        (between(torch.relu), (X, torch.zeros(127).long()), "batch_size"),
        (nn.Embedding(1000, WIDE), (torch.full((4, 4), 1000),), "from 0 to 999"),
    ],
)
def test_a_batch_on_which_the_model_fails_is_still_refused(model, data, cause):
    with pytest.raises(gs.GainstageError, match=cause):
        gs.plan(model, *data, loss=F.cross_entropy if len(data) > 1 else None)
