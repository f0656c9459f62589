"""The tensors in a rank's flat buffer of weights."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from pdray.model.fp8 import Fp8Matrix, Matrix
from pdray.protocol.geometry import DType
from pdray.protocol.weight_layout import Extent, WeightLayout


class WeightTensors(dict[str, Tensor]):
    """By parameter."""

    in_fp8: dict[str, Fp8Matrix]

    def matrix(self, name: str) -> Matrix:
        """For a product: with its scales, if it has any."""
        return self.in_fp8[name] if name in self.in_fp8 else self[name]


def view_of(buffer: Tensor, layout: WeightLayout, dtype: DType, extent: Extent) -> Tensor:
    own: torch.dtype = getattr(torch, extent.dtype or dtype)
    start = layout.region_starts(dtype)[extent.dtype] + extent.offset * own.itemsize
    return buffer[start : start + extent.numel * own.itemsize].view(own).view(extent.shape)


def copy_on_host(target: Tensor, source: Tensor) -> None:
    """For whole buffers. libc writes a long run past the caches, which takes half as long as torch's copy."""
    assert target.is_cpu and source.is_cpu and target.shape == source.shape

    def copy(to: Tensor, of: Tensor) -> None:
        ctypes.memmove(to.data_ptr(), of.data_ptr(), to.nbytes)

    if target is not source:
        with ThreadPoolExecutor(ways := torch.get_num_threads()) as threads:
            list(threads.map(copy, torch.chunk(target, ways), torch.chunk(source, ways)))
