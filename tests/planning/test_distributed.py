"""`init` on real gloo ranks gives the weights of one process."""

import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gainstage as gs
from examples import sharded

ROOT = Path(__file__).parents[2]
TOKENS = torch.ones(2, 5, dtype=torch.long)


def started_whole():
    model = sharded.build()
    gs.init(model, TOKENS, seed=0)
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def torchrun(ranks, *program):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, f"--nproc-per-node={ranks}", *program],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_example_starts_three_shards_as_one_model():
    printed = torchrun(3, "examples/sharded.py")
    assert printed.startswith("Healthy")
    assert sha256(started_whole().numpy()).hexdigest()[:16] in printed or torch.cuda.is_available()


def test_a_model_that_is_already_wrapped_or_sharded():
    assert torchrun(2, "-m", "tests.planning.test_distributed").count("equal") == 4


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for wrap in (DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
        wrapped = wrap(sharded.build())
        gs.init(wrapped, TOKENS, seed=0)
        found = [
            part.full_tensor() if hasattr(part, "full_tensor") else part for part in wrapped.parameters()
        ]
        assert torch.equal(torch.nn.utils.parameters_to_vector(found), started_whole())
        wrapped(TOKENS).sum().backward()
        print("equal")
    sharded.leave()
