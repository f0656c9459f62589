"""Lets verl train on a CPU, with GPUs that only Ray believes in. `VERL_USE_EXTERNAL_MODULES` names this module."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import distributed
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


def _nothing(*_):
    return 0


_MEMORY = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
_DEVICE = SimpleNamespace(
    is_available=lambda: False,
    get_device_name=lambda: "CPU",
    mem_get_info=lambda: (0, 0),
    **dict.fromkeys(("empty_cache", "synchronize", "set_device", *_MEMORY), _nothing),
)


class CpuPlatform(PlatformCUDA):
    device_name = "cpu"
    device_module = _DEVICE
    set_device = synchronize = empty_cache = set_allocator_settings = _nothing

    def current_device(self):
        return torch.device("cpu")

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, msg):
        return nullcontext()


def _init_process_group(backend, _original=distributed.init_process_group, **keywords):
    """verl asks for "cpu:gloo,cpu:gloo", which torch refuses."""
    _original("gloo", **keywords)


distributed.init_process_group = _init_process_group
set_platform(CpuPlatform())
