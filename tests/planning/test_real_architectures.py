"""A varied dozen from the benchmark's zoo, and a checkpoint that must not be lost."""

import pytest
import torch
import transformers

import gainstage as gs
from benchmarks import zoo
from benchmarks.zoo.training import train
from tests.building import changed, state

DOZEN = [
    *(
        f"transformers/{name}"
        for name in (
            "gpt2",
            "gemma2",
            "gpt_oss",
            "mamba",
            "bert",
            "bart",
            "switch_transformers",
            "convnext",
            "resnet",
            "whisper",
        )
    ),
    "torch/transformer",
    "peft/lora",
]


@pytest.mark.parametrize("name", DOZEN)
def test_every_parameter_is_placed_and_both_starts_pass_the_check_up(name):
    case = zoo.CASES[name]
    model, (inputs, target, loss) = case.build(), case.batch()
    gs.check(model, inputs, target, loss=loss).raise_for_errors()
    before = state(model)
    plan = gs.init(model, inputs, target, loss=loss, seed=0)
    assert not plan.unknown
    assert set(plan) | set(plan.kept) == dict(model.named_parameters()).keys()
    assert not changed(model, before) & set(plan.kept)
    gs.check(model, inputs, target, loss=loss).raise_for_errors()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_state_space_model_keeps_its_dynamics(device):
    case = zoo.CASES["transformers/mamba"]
    with torch.device(device):
        model = case.build()
    kept = gs.plan(model, case.batch().inputs).kept
    assert {name.partition("mixer.")[2] for name in kept} == {"A_log", "D", "dt_proj.bias"}


def test_a_checkpoint_is_refused_and_its_new_head_can_be_started(tmp_path):
    case = zoo.CASES["transformers/llama"]
    trained, inputs = case.build(), {"input_ids": case.batch().inputs["input_ids"]}
    train(trained, case.task, steps=20)
    trained.save_pretrained(tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, pad_token_id=0)
    before = state(model)
    with pytest.raises(gs.GainstageError, match=r"skip='model\.\*'"):
        gs.init(model, inputs)
    gs.init(model, inputs, skip="model.*")
    assert changed(model, before) == {"score.weight"}
    gs.init(model, inputs, overwrite=True)
    gs.init(model, inputs)


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "mixtral"])
def test_a_model_built_on_the_meta_device_gets_the_same_start(name):
    case = zoo.CASES[f"transformers/{name}"]
    usual, inputs = case.build().bfloat16(), {"input_ids": case.batch().inputs["input_ids"]}
    with torch.device("meta"):
        model = case.build().bfloat16()
    plan = gs.init(usual, inputs, seed=0)
    assert gs.init(model, inputs, seed=0, device="cpu").kept == plan.kept
    assert not changed(model, state(usual))
