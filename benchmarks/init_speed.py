"""`init` and `plan` against their yardsticks, as ratios from one run.

python -m benchmarks.init_speed
"""

import resource
import subprocess
import sys
import time
from functools import partial

import torch
import transformers
from torch import nn

import gainstage as gs
from benchmarks import peers
from benchmarks.training.models import mlp

TOKENS = torch.randint(32000, (1, 16))

FIRST_CALL = """
import time, torch
from torch import nn
model = nn.Sequential(*(part for _ in range(10) for part in (nn.Linear(64, 64), nn.ReLU())), nn.Linear(64, 2))
start = time.perf_counter()
import gainstage as gs
gs.{}(model, torch.randn(32, 64))
print(time.perf_counter() - start)
"""


def text(builder, kind, **sizes):
    tokens = torch.randint(30000, (8, 128))
    labels = {"labels": tokens} if builder is transformers.AutoModelForSeq2SeqLM else {}
    return builder.from_config(transformers.AutoConfig.for_model(kind, **sizes)), {
        "input_ids": tokens,
        **labels,
    }


def vit():
    config = transformers.ViTConfig(num_hidden_layers=16)
    return transformers.ViTForImageClassification(config), {"pixel_values": torch.randn(8, 3, 224, 224)}


def llama(width, layers, inner, heads, vocabulary=32000):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    heads = {"num_attention_heads": heads, "num_key_value_heads": 8}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, **sizes, **heads))


def seconds(call, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def transformer(name):
    gs.init(llama(64, 1, 128, 8), TOKENS)  # Loads the libraries, whose memory is not the model's cost.
    model, batch = TRANSFORMERS[name]()
    size = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    loop = seconds(lambda: [parameter.data.normal_(0, 0.02) for parameter in model.parameters()], 5)
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")  # Building the model had a peak of its own.
    before = peak_mib()
    first, best = (seconds(lambda: gs.init(model, batch), repeats) for repeats in (1, 5))
    print(
        f"init, {name} of {size * 2**20 / 4e6:.0f}M parameters: {loop / best:.1f}x the speed of normal_ "
        f"({best:.2f} s), {loop / first:.1f}x the first time; extra memory {(peak_mib() - before) / size:.1%}"
    )


def meta_model():
    with torch.device("meta"):
        model = llama(8192, 80, 28672, 64, 128256)
    taken = seconds(lambda: gs.plan(model, TOKENS), repeats=1)
    print(f"plan, 70B Llama on meta: {taken:.1f} s, peak of the process {peak_mib():.0f} MiB")


def calibration():
    layers = [
        part for index in range(60) for part in (nn.Conv2d(32 if index else 3, 32, 3, padding=1), nn.ReLU())
    ]
    model, images = nn.Sequential(*layers), torch.randn(32, 3, 32, 32)
    ours = seconds(lambda: gs.init(model, images, calibrate=True))
    theirs = seconds(lambda: peers.lsuv(model, images), repeats=1)
    print(f"calibrate, 60 convolutions: {theirs / ours:.0f}x lsuv ({ours:.2f} s)")


def depth():
    few, many, most = (seconds(partial(gs.init, mlp(count, nn.ReLU)), 2) for count in (300, 3000, 10_000))
    print(f"init, 3,000 layers: {many / few:.1f}x the {few:.2f} s of 300; 10,000 layers: {most:.1f} s")


def first_calls():
    for call in ("init", "check"):
        taken = float(subprocess.check_output([sys.executable, "-c", FIRST_CALL.format(call)]))
        print(f"first {call} in a new process, beyond importing torch: {taken:.2f} s")


CAUSAL = partial(text, transformers.AutoModelForCausalLM)
SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 8}
TRANSFORMERS = {
    "gpt2": partial(CAUSAL, "gpt2"),
    "bert": partial(text, transformers.AutoModelForMaskedLM, "bert"),
    "opt": partial(CAUSAL, "opt"),
    "vit": vit,
    "t5": partial(text, transformers.AutoModelForSeq2SeqLM, "t5", d_model=768, d_ff=3072, num_heads=12,
                  num_layers=12, decoder_start_token_id=0),
    "llama": partial(CAUSAL, "llama", num_hidden_layers=24, **SIZES),
    "mixtral": partial(CAUSAL, "mixtral", num_hidden_layers=6, **SIZES),
}  # fmt: skip
PARTS = {
    **{name: partial(transformer, name) for name in TRANSFORMERS},
    "meta": meta_model,
    "calibration": calibration,
    "depth": depth,
    "first": first_calls,
}

if __name__ == "__main__":
    if len(sys.argv) > 1:
        PARTS[sys.argv[1]]()
    else:
        # A process each, so that one part's memory is not another's.
        for part in PARTS:
            subprocess.run([sys.executable, "-m", __spec__.name, part], check=True)
