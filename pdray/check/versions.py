"""What a bug report should say of one host."""

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from pdray.protocol.version import VERSION

_PACKAGES = ("ray", "nixl", "triton", "transformers", "numpy")
_VARIABLES = ("UCX_", "NCCL_", "CUDA_", "PYTORCH_", "GLOO_")


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {
        "pdray": VERSION,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for package in _PACKAGES:
        found[package] = next((each.version for each in metadata.distributions(name=package)), None)
    driver = re.search(r"\d+\.\d+(\.\d+)?", _read("/proc/driver/nvidia/version"))
    return found | {"cuda": torch.version.cuda, "driver": driver and driver[0], "system": platform.platform()}


def devices() -> dict[str, Any]:
    processor = re.search(r"model name\s*: (.*)", _read("/proc/cpuinfo"))
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0  # it counts some that it cannot open
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    return {
        "processor": processor[1] if processor else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": [{"name": gpu.name, "sm": 10 * gpu.major + gpu.minor, "bytes": gpu.total_memory} for gpu in gpus],
        "rdma": sorted(path.name for path in Path("/sys/class/infiniband").glob("*")),
        "environment": {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)},
    }


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text()
    return ""
