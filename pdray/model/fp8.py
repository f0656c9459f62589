"""Matrices in FP8, with one scale for each block of 128 by 128 values."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pdray.protocol.quantization import FP8_BLOCK

FP8 = torch.float8_e4m3fn

_LARGEST = torch.finfo(FP8).max
_SMALLEST_PEAK = 1e-10  # so that a block of zeros has a scale to divide by


@dataclass(frozen=True)
class Fp8Matrix:
    """What a rank holds of one matrix, or of a stack of them. It may join several tensors, and cut their blocks."""

    values: Tensor  # [..., row, column]
    scales: Tensor  # [..., block row, block column], in float32; each multiplies its block
    block_rows: Tensor  # [row], in int32: the row of `scales` for each row of `values`
    first_column: int = 0  # how far into the columns that `scales` covers those of `values` begin

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int) -> "Fp8Matrix":
        return Fp8Matrix(self.values[index], self.scales[index], self.block_rows, self.first_column)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def rows(self, first: int, count: int) -> "Fp8Matrix":
        rows = slice(first, first + count)
        return Fp8Matrix(self.values[rows], self.scales, self.block_rows[rows], self.first_column)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        columns = self.first_column + torch.arange(self.shape[-1], device=self.values.device)
        return (self.values.float() * self.scales[..., self.block_rows[:, None], columns // FP8_BLOCK]).to(dtype)


Matrix = Tensor | Fp8Matrix


def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Its values and scales, by the same steps in float32 as slime and verl take, so that all round alike."""
    rows, columns = matrix.shape
    padded = F.pad(matrix.float(), (0, -columns % FP8_BLOCK, 0, -rows % FP8_BLOCK))
    blocks = padded.reshape(-1, FP8_BLOCK, padded.shape[1] // FP8_BLOCK, FP8_BLOCK)
    peaks = blocks.abs().amax((1, 3), keepdim=True).clamp_(min=_SMALLEST_PEAK)
    scales = peaks / torch.full_like(peaks, _LARGEST)  # given a plain number, CUDA multiplies by its reciprocal
    values = (blocks * scales.reciprocal()).clamp_(-_LARGEST, _LARGEST).to(FP8)
    return values.reshape(padded.shape)[:rows, :columns], scales[:, 0, :, 0]
