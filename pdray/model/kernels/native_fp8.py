"""Products with matrices in FP8, in C++."""

import torch
from torch import Tensor

from pdray.model.fp8 import Fp8Matrix
from pdray.model.kernels.native_library import Library, tables

MOST_TOKENS = 16  # for more, it is quicker to expand the matrix once


def linear(inputs: Tensor, matrix: Fp8Matrix, bias: Tensor | None, library: Library = tables) -> Tensor:
    if inputs.shape[1] != matrix.shape[1]:
        raise ValueError(f"cannot multiply {inputs.shape} by {matrix.shape}")
    inputs, outputs = inputs.contiguous(), inputs.new_empty(len(inputs), len(matrix))
    bias_address = None if bias is None else bias.data_ptr()
    library()[inputs.dtype].linear_fp8(inputs.data_ptr(), bias_address, *_arguments(matrix, outputs), len(inputs))
    return outputs


def dequantize(matrix: Fp8Matrix, dtype: torch.dtype, library: Library = tables) -> Tensor:
    outputs = torch.empty(matrix.shape, dtype=dtype)
    library()[dtype].expand_fp8(*_arguments(matrix, outputs))
    return outputs


def _arguments(matrix: Fp8Matrix, outputs: Tensor) -> tuple[int, ...]:
    tensors = matrix.values, matrix.scales, matrix.block_rows, outputs
    return *map(Tensor.data_ptr, tensors), *matrix.shape, matrix.scales.shape[1], matrix.first_column
