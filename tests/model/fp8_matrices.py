"""Random matrices in FP8, each with the values that it stands for."""

import torch

from pdray.model.fp8 import Fp8Matrix
from tests.fp8 import FP8, dequantize_by_hand, quantize_by_hand, uneven

# Rows and columns: whole blocks; less than one; and a rank's part that cuts blocks on every side.
WINDOWS = [(range(128), range(256)), (range(7), range(21)), (range(100, 170), range(200, 419))]


def random_matrix(rows: range, columns: range, device="cpu") -> tuple[Fp8Matrix, torch.Tensor]:
    values, scales = quantize_by_hand(uneven(torch.randn(rows.stop, columns.stop) / len(columns) ** 0.5))
    held = slice(rows.start, None), slice(columns.start, None)
    tensors = values[held].contiguous(), scales, torch.tensor(rows, dtype=torch.int32) // 128
    matrix = Fp8Matrix(*(tensor.to(device) for tensor in tensors), columns.start)
    return matrix, dequantize_by_hand(values, scales)[held].to(device)


def random_stack(experts: int, parts: int, rows: int, columns: int, device="cpu") -> tuple[Fp8Matrix, torch.Tensor]:
    """Each expert joins `parts` matrices, whose blocks are their own."""
    matrices, floats = zip(
        *(random_matrix(range(rows), range(columns), device) for _ in range(experts * parts)), strict=True
    )

    def stacked(tensors):
        return torch.cat(list(tensors)).unflatten(0, (experts, -1))

    block_rows = torch.cat([each.block_rows + part * len(each.scales) for part, each in enumerate(matrices[:parts])])
    values, scales = stacked(each.values for each in matrices), stacked(each.scales for each in matrices)
    return Fp8Matrix(values, scales, block_rows), stacked(floats)


def every_value(device="cpu") -> tuple[Fp8Matrix, torch.Tensor]:
    """But for the two NaNs, which no checked weight has."""
    values = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8).view(FP8).view(2, 127)
    tensors = values, torch.ones(1, 1), torch.zeros(2, dtype=torch.int32)
    return Fp8Matrix(*(tensor.to(device) for tensor in tensors)), values.float().to(device)
