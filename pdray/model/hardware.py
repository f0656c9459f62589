"""What this machine's processors offer."""

from pathlib import Path

import torch


def free_gpu_bytes() -> int:
    return torch.cuda.mem_get_info()[0]


def total_gpu_bytes() -> int:
    return torch.cuda.mem_get_info()[1]


def has_native_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 itself. Emulation is several times slower than float32."""
    return "bf16" in Path("/proc/cpuinfo").read_text()
