"""Matrix products in Triton with one kernel for any number of tokens. cuBLAS picks its order of sums by that number."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdray.model.fp8 import Fp8Matrix, Matrix
from pdray.model.kernels import triton_fp8

# A decode step has one tile of rows, so the columns alone must give every multiprocessor a program.
_WIDE_MATRIX = 16_384
_NARROW_TILES = {"BLOCK_ROWS": 64, "BLOCK_COLUMNS": 64, "BLOCK_DEPTH": 128, "num_warps": 4}
_WIDE_TILES = {"BLOCK_ROWS": 128, "BLOCK_COLUMNS": 128, "BLOCK_DEPTH": 64, "num_warps": 8}
_BAND_TILES = tl.constexpr(8)  # of rows, whose inputs stay in the second-level cache while the matrix passes


def linear(inputs: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, Fp8Matrix):
        return triton_fp8.linear(inputs, weight, bias, invariant=True)
    return _product(inputs, weight, bias, inputs.dtype)


def linear_to_float32(inputs: Tensor, weight: Tensor) -> Tensor:
    return _product(inputs, weight, None, torch.float32)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    tokens, (width, depth) = len(inputs), weight.shape
    outputs = inputs.new_empty(tokens, width, dtype=dtype)
    tiling = _WIDE_TILES if width >= _WIDE_MATRIX else _NARROW_TILES
    tiling = tiling | {"BLOCK_DEPTH": tiling["BLOCK_DEPTH"] * 2 // inputs.itemsize}
    _project[(triton.cdiv(tokens, tiling["BLOCK_ROWS"]) * triton.cdiv(width, tiling["BLOCK_COLUMNS"]),)](
        inputs.contiguous(), weight.contiguous(), bias, outputs, tokens, WIDTH=width, DEPTH=depth, **tiling
    )
    return outputs


@triton.jit(do_not_specialize=["tokens"])
def _project(
    inputs,
    matrix,
    bias,
    outputs,
    tokens,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
):
    band_programs = _BAND_TILES * tl.cdiv(WIDTH, BLOCK_COLUMNS)
    first_tile, place = tl.program_id(0) // band_programs * _BAND_TILES, tl.program_id(0) % band_programs
    band_tiles = tl.minimum(tl.cdiv(tokens, BLOCK_ROWS) - first_tile, _BAND_TILES)
    rows = (first_tile + place % band_tiles).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = (place // band_tiles).to(tl.int64) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    is_row, is_column = (rows < tokens)[:, None], (columns < WIDTH)[None, :]
    product = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for block in range(0, DEPTH, BLOCK_DEPTH):
        depths = block + tl.arange(0, BLOCK_DEPTH)
        values = tl.load(inputs + rows[:, None] * DEPTH + depths[None, :], is_row & (depths < DEPTH)[None, :], 0.0)
        cells = matrix + columns[None, :] * DEPTH + depths[:, None]
        weights = tl.load(cells, is_column & (depths < DEPTH)[:, None], 0.0)
        # Without "ieee", float32 is rounded to TF32. Other types ignore it.
        product = tl.dot(values, weights, product, input_precision="ieee")
    if bias is not None:
        product += tl.load(bias + columns[None, :], is_column, 0.0)
    tl.store(outputs + rows[:, None] * WIDTH + columns[None, :], product, is_row & is_column)
