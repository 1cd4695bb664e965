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


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config())


def llama(width=1536, layers=16, inner=4096, heads=16, vocabulary=32000):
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


def transformer(build):
    gs.init(llama(64, 1, 128, 8), TOKENS)  # Loads the libraries, whose memory is not the model's cost.
    model = build()
    size = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")  # Building the model had a peak of its own.
    before = peak_mib()
    ours = seconds(lambda: gs.init(model, TOKENS))
    extra = peak_mib() - before
    loop = seconds(lambda: [parameter.data.normal_(0, 0.02) for parameter in model.parameters()])
    floor = seconds(lambda: (model(TOKENS), [parameter.data.fill_(0.01) for parameter in model.parameters()]))
    longer = seconds(lambda: gs.init(model, TOKENS.repeat(4, 8)), repeats=1)
    print(
        f"init, {build.__name__} of {size / 4:.0f} Mi parameters: {loop / ours:.1f}x the speed of normal_ "
        f"({ours:.2f} s) on 16 tokens, {loop / longer:.1f}x on 512; extra memory {extra / size:.1%}; "
        f"a forward pass and a constant fill alone: {loop / floor:.1f}x"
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


PARTS = {
    "gpt2": partial(transformer, gpt2),
    "llama": partial(transformer, llama),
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
