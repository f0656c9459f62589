"""Takes memory that a trainer may be holding, and really gives it back."""

import ctypes
import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import psutil
import torch

from pdray.model.hardware import free_gpu_bytes
from pdray.protocol.errors import EngineUnavailableError
from pdray.protocol.geometry import Device


@contextmanager
def taking(device: Device, wanted: Mapping[str, int], spared: int = 0) -> Iterator[None]:
    """Raises with the sizes, in bytes by purpose, unless they are free and the block can allocate them.

    `spared` of those bytes need not be free now.
    """
    if device == "cuda":
        torch.cuda.empty_cache()  # or what an update between two wakes has left there would count as taken
    free = free_gpu_bytes() if device == "cuda" else psutil.virtual_memory().available
    sizes = ", ".join(f"{num_bytes / 2**30:.2f} GiB for {purpose}" for purpose, num_bytes in wanted.items())
    needs = f"it needs {sizes}, and its {'GPU' if device == 'cuda' else 'host'} has {free / 2**30:.2f} GiB free"
    if sum(wanted.values()) - spared > free:
        raise EngineUnavailableError(needs)
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        raise EngineUnavailableError(f"{needs}, but allocating failed: {error}") from None


def give_back(device: Device) -> None:
    """Returns to the system what Python, torch and malloc would keep for reuse."""
    gc.collect()
    if device == "cuda":
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
