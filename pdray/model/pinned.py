"""Large blocks of host memory that a GPU can copy to and from while it computes."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def pinned_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Pins exactly what it returns, whereas `pin_memory=True` rounds up to a power of two and never frees it."""
    tensor = torch.empty(shape, dtype=dtype)
    runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
    weakref.finalize(tensor, runtime.cudaHostUnregister, tensor.data_ptr())
    return tensor
