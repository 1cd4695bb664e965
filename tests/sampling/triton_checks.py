"""A script: Triton's kernel compiles for an H100, or with TRITON_INTERPRET=1 gives the CPU's values."""

import itertools
import os

import torch

from gainstage.sampling import cpu_kernel
from gainstage.sampling.stream import LAWS, Rows


def compare():
    places = Rows(0, 1), Rows(0, 5000), Rows(2**34 - 99, 2040), Rows(2**31 - 900, 70, 3, 2**30 + 1)
    dtypes = torch.float32, torch.bfloat16, torch.float16
    for rows, dtype, law, key in itertools.product(places, dtypes, LAWS.values(), (1, 2**64 - 3)):
        found, expected = torch.full((2, rows.height * rows.length + 200), 7.0, dtype=dtype)
        cuda_kernel.launch(found[100:-100], rows, key, law.mass, law.factor)
        cpu_kernel.launch(expected[100:-100], rows, key, law.mass, law.factor)
        torch.testing.assert_close(found, expected, rtol=max(3e-6, torch.finfo(dtype).eps), atol=1e-7)


def compile_for_a_gpu():
    for element, law in zip(("fp32", "bf16", "fp16"), LAWS.values(), strict=True):
        kinds = f"*{element}", "i64", "i32", "i32", "i32", "u64", "fp32", "constexpr", "constexpr"
        signature = dict(zip(cuda_kernel.draw.arg_names, kinds, strict=True))
        source = triton.compiler.ASTSource(cuda_kernel.draw, signature, {"mass": law.mass, "nvidia": True})
        assert "st.global" in triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]


if __name__ == "__main__":
    import triton
    from triton.backends.compiler import GPUTarget

    from gainstage.sampling import cuda_kernel

    compare() if os.environ["TRITON_INTERPRET"] == "1" else compile_for_a_gpu()
