"""The tensors in a rank's flat buffer of weights."""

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
