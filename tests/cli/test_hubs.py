import json
import math
from pathlib import Path

import pytest
import transformers as hf
from safetensors.torch import load_file

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=32, n_layer=2, n_head=2, vocab_size=99, n_positions=16)
    ),
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(vocab_size=99, **SMALL)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=99, d_model=32, d_kv=8, d_ff=64, num_layers=1)
    ),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, **SMALL)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_works_out_its_own_inputs(run, name):
    (model := MODELS[name]()).save_pretrained(name)
    seen = run(f"check hf:{name} --json").json["parameters"]
    for key, parameter in model.named_parameters():
        assert seen[key]["mean"] == pytest.approx(parameter.mean().item(), abs=1e-6)


def test_a_fresh_model_needs_only_its_config_and_is_saved_for_from_pretrained(run):
    MODELS["gpt2"]().save_pretrained("lm")
    Path("lm/model.safetensors").unlink()
    assert run("check hf:lm").refused("model.safetensors")
    assert run("check hf:lm --fresh --json").json["loss"] == pytest.approx(math.log(99), abs=0.1)
    assert run("init hf:lm --fresh --out lm/model.safetensors").code == 0
    loaded = hf.AutoModelForCausalLM.from_pretrained("lm")
    assert loaded.lm_head.weight.equal(load_file("lm/model.safetensors")["transformer.wte.weight"])


def test_a_folders_own_code_does_not_run_unasked(run):
    Path("custom").mkdir()
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "code.Config", "AutoModel": "code.Model"}}
    Path("custom/config.json").write_text(json.dumps(config))
    Path("custom/code.py").write_text("open('ran', 'w').close()")
    assert run("check hf:./custom").refused("--trust-remote-code")
    assert not Path("ran").exists()
    assert run("check hf:./absent").refused("no config.json")


def test_a_folders_own_code_runs_when_trusted(run, monkeypatch):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(Path("modules").resolve()))
    MODELS["gpt2"]().save_pretrained("custom")
    config = json.loads(Path("custom/config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "code.Model"}
    Path("custom/config.json").write_text(json.dumps(config))
    Path("custom/code.py").write_text(
        "from transformers import GPT2LMHeadModel\nclass Model(GPT2LMHeadModel): pass\n"
        "open('ran', 'w').close()"
    )
    assert run("plan hf:custom").code == 0 and not Path("ran").exists()
    assert run("plan hf:custom --trust-remote-code").code == 0 and Path("ran").exists()


def test_a_timm_model_works_out_its_own_inputs(run):
    pytest.importorskip("timm")
    report = run("check timm:test_resnet --fresh --json").json
    assert report["ok"] and report["layers"][-1]["shape"] == [4, 1000]
    assert run("check timm:no_such_net --fresh").refused("no_such_net")
