"""Large blocks of host memory that a GPU can copy to and from while it computes."""

import itertools
import time
import weakref
from collections.abc import Sequence
from typing import Any

import psutil
import torch
from torch import Tensor

_PIECE_BYTES = 128 << 20
_GAP_SECONDS = 0.002  # for a step that is waiting for the driver's lock to take it


def pinned_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Pins exactly what it returns, whereas `pin_memory=True` rounds up to a power of two and never frees it."""
    tensor = torch.empty(shape, dtype=dtype)
    _pin(tensor, owner=tensor)
    return tensor


def pinned_in_pieces(numel: int, dtype: torch.dtype) -> Tensor:
    """For use while steps run, which wait for the driver as long as it pins. Upload from it only by `copy_pinned`."""
    tensor = torch.empty(numel, dtype=dtype)
    for piece in _pieces(tensor):
        wanted, free = tensor[piece.start :].nbytes, psutil.virtual_memory().available
        if wanted > free:  # or the kernel would end some process to find it
            raise torch.OutOfMemoryError(
                f"{wanted / 2**30:.2f} GiB must be pinned, but the host has {free / 2**30:.2f}"
            )
        _pin(tensor[piece].zero_(), owner=tensor)  # touched first, so that its pages are not found under the lock
        time.sleep(_GAP_SECONDS)
    return tensor


def copy_pinned(target: Tensor, source: Tensor) -> Tensor:
    """Starts a copy between contiguous tensors. CUDA refuses one that spans two pieces that were pinned apart."""
    for piece in _pieces(source if source.is_cpu else target) if source.device != target.device else [slice(None)]:
        target.view(-1)[piece].copy_(source.view(-1)[piece], non_blocking=True)
    return target


def _pieces(tensor: Tensor) -> list[slice]:
    """They are cut by address, so any part of a block is cut where the block was, and no two share a page."""
    first, step = -tensor.data_ptr() % _PIECE_BYTES // tensor.itemsize, _PIECE_BYTES // tensor.itemsize
    edges = sorted({0, *range(first, tensor.numel(), step), tensor.numel()})
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def _pin(memory: Tensor, owner: Tensor) -> None:
    runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
    weakref.finalize(owner, runtime.cudaHostUnregister, memory.data_ptr())
