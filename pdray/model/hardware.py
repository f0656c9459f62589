"""What this machine's processors offer."""

from pathlib import Path

import torch

from pdray.protocol.geometry import Device


def free_gpu_bytes() -> int:
    return torch.cuda.mem_get_info()[0]


def total_gpu_bytes() -> int:
    return torch.cuda.mem_get_info()[1]


def device_kind(device: Device) -> str:
    """A GPU's name, or the vector instructions by which a CPU's kernels are chosen."""
    if device == "cuda":
        return torch.cuda.get_device_name()
    return torch.backends.cpu.get_cpu_capability() + (" with bfloat16" if has_native_bfloat16() else "")


def has_native_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 itself. Emulation is several times slower than float32."""
    return "bf16" in Path("/proc/cpuinfo").read_text()
