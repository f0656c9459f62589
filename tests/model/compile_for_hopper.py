"""Launches steps on a stand-in for Triton's driver, so each kernel compiles for an H100 but never runs."""

import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from pdray.model.backend import Backend, triton_kernels
from pdray.model.kernels.triton_experts import run_experts
from pdray.model.kernels.triton_truncation import search_lowest_kept
from pdray.model.runner import Runner
from tests.model.driver import generate, model_spec, random_prompts, runner_config

HOPPER_SHARED_BYTES = 227 << 10
MODELS = {
    "bfloat16": model_spec(num_heads=32, num_kv_heads=8, head_dim=128, qk_norm=True),
    "float32": model_spec(num_heads=9, num_kv_heads=3, head_dim=80),
}


def launch_experts(dtype: torch.dtype) -> None:
    """Four of Qwen3-30B-A3B's experts, in narrow tiles and in wide ones."""
    gate_up, down = torch.empty(4, 1536, 2048, dtype=dtype), torch.empty(4, 2048, 768, dtype=dtype)
    for tokens in 1, 200:
        ids = torch.zeros(tokens, 8, dtype=torch.int64)
        run_experts(torch.empty(tokens, 2048, dtype=dtype), ids, ids.float(), gate_up, down, 0)


def main(dtype: str) -> None:
    hopper = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    driver.set_active(hopper)
    compiled = {}

    def compile_only(function, grid):
        def launch(*args, **kwargs):
            kernel = function.warmup(*args, grid=grid, **kwargs)
            compiled[kernel.hash] = kernel

        return launch

    JITFunction.__getitem__ = compile_only
    config = runner_config(MODELS[dtype], dtype=dtype, max_sequences=128)
    runner = Runner(config, Backend(triton_kernels(), capture=lambda run: run() or run))
    at_start = set(compiled)
    generate(runner, random_prompts(1, 2, 3, 4, 5, 6, 7, 16, 17, 45), chunk=16)
    assert set(compiled) == at_start, "a kernel was compiled while serving"
    launch_experts(getattr(torch, dtype))
    search_lowest_kept(torch.empty(1, 151_936), torch.empty(1, 1, dtype=torch.int64), torch.empty(1, 1))

    for kernel in compiled.values():
        assert kernel.metadata.shared <= HOPPER_SHARED_BYTES
        print(kernel.name, kernel.metadata.shared, len(kernel.asm["cubin"]))


if __name__ == "__main__":
    main(sys.argv[1])
