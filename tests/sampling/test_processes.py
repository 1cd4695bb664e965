"""What needs a process of its own."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from gainstage.sampling import fill_


def run(script, *arguments, **environment):
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr[-5000:]
    return result.stdout


def test_weights_are_identical_at_every_world_size(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    assert run("ranks.py", tmp_path, GLOO_SOCKET_IFNAME=loopback).splitlines()[-1] == "4"


@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
@pytest.mark.parametrize("interpret", ["1", "0"], ids=["gives the values of the CPU", "compiles"])
def test_the_triton_kernel(interpret, tmp_path):
    run("triton_checks.py", TRITON_INTERPRET=interpret, TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error")
def test_a_gpu_gives_the_values_of_the_cpu():
    found, expected = (fill_(torch.empty(999, 77, device=place), std=1, seed=0) for place in ("cuda", "cpu"))
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-5, atol=1e-6)
