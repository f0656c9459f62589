"""Products with matrices in FP8, in Triton. Activations keep their type, so a GPU needs no FP8 type of its own."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdray.model.fp8 import Fp8Matrix
from pdray.protocol.quantization import FP8_BLOCK

MOST_TOKENS = 768  # for more, expanding the matrix for cuBLAS costs little beside the product

# A few tokens are bound by reading the weights, which takes narrow tiles with many loads under way.
_FEW_TOKENS = 32
_NARROW_TILES = {"BLOCK_ROWS": 16, "BLOCK_COLUMNS": 32, "STAGES": 8, "num_warps": 4}
_WIDE_TILES = {"BLOCK_ROWS": 64, "BLOCK_COLUMNS": 64, "STAGES": 3, "num_warps": 4}


def linear(inputs: Tensor, matrix: Fp8Matrix, bias: Tensor | None, *, invariant: bool = False) -> Tensor:
    tokens, (width, depth) = len(inputs), matrix.shape
    outputs = inputs.new_empty(tokens, width)
    tiling = _NARROW_TILES if tokens <= _FEW_TOKENS and not invariant else _WIDE_TILES
    _project_fp8[(triton.cdiv(tokens, tiling["BLOCK_ROWS"]), triton.cdiv(width, tiling["BLOCK_COLUMNS"]))](
        inputs.contiguous(),
        *operands(matrix),
        bias,
        outputs,
        tokens,
        WIDTH=width,
        DEPTH=depth,
        FIRST_DEPTH=matrix.first_column,
        SCALE_STRIDE=matrix.scales.shape[1],
        BLOCK=FP8_BLOCK,
        BLOCK_DEPTH=FP8_BLOCK * 2 // inputs.itemsize,
        **tiling,
    )
    return outputs


def dequantize(matrix: Fp8Matrix, dtype: torch.dtype) -> Tensor:
    outputs, (height, width) = matrix.scales.new_empty(matrix.shape, dtype=dtype), matrix.shape
    first, block_rows = matrix.first_column, 32
    _expand_fp8[(triton.cdiv(first % FP8_BLOCK + width, FP8_BLOCK), triton.cdiv(height, block_rows))](
        *operands(matrix),
        outputs,
        HEIGHT=height,
        WIDTH=width,
        FIRST_COLUMN=first,
        BLOCK=FP8_BLOCK,
        SCALE_STRIDE=matrix.scales.shape[1],
        BLOCK_ROWS=block_rows,
    )
    return outputs


def operands(matrix: Fp8Matrix) -> tuple[Tensor, Tensor, Tensor]:
    return matrix.values.view(torch.int8), matrix.scales, matrix.block_rows


@triton.jit
def _as_float16(codes):
    """An e4m3 number's bits, moved into the fields of a float16, give exactly 1/256 of it, even if it is subnormal."""
    return ((codes.to(tl.int16) << 7) & ~0x407F).to(tl.float16, bitcast=True)


@triton.jit
def scaled_product(values, codes, scales):
    """`codes` is [depth, column], and lies within one block in depth, so that each column has one scale."""
    weights = _as_float16(codes)
    if values.dtype != tl.float16:  # by way of float32, as a GPU converts between its 16-bit types more slowly
        weights = weights.to(tl.float32).to(values.dtype)
    # Without "ieee", float32 is rounded to TF32. Other types ignore it.
    return tl.dot(values, weights, input_precision="ieee") * (scales * 256)[None, :]


@triton.jit(do_not_specialize=["tokens"])
def _project_fp8(
    inputs,
    matrix,
    scales,
    block_rows,
    bias,
    outputs,
    tokens,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    FIRST_DEPTH: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(1).to(tl.int64) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    is_row, is_column = (rows < tokens)[:, None], (columns < WIDTH)[None, :]
    own_scales = scales + tl.load(block_rows + columns, columns < WIDTH, 0) * SCALE_STRIDE
    product = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    # The steps follow the blocks, so the first may begin before the depths that this rank holds.
    for block in tl.range(-(FIRST_DEPTH % BLOCK_DEPTH), DEPTH, BLOCK_DEPTH, num_stages=STAGES):
        depths = block + tl.arange(0, BLOCK_DEPTH)
        is_held = (depths >= 0) & (depths < DEPTH)
        values = tl.load(inputs + rows[:, None] * DEPTH + depths[None, :], is_row & is_held[None, :], 0.0)
        codes = tl.load(matrix + columns[None, :] * DEPTH + depths[:, None], is_column & is_held[:, None], 0)
        product += scaled_product(values, codes, tl.load(own_scales + (FIRST_DEPTH + block) // BLOCK))
    if bias is not None:
        product += tl.load(bias + columns[None, :], is_column, 0.0)
    tl.store(outputs + rows[:, None] * WIDTH + columns[None, :], product, is_row & is_column)


@triton.jit
def _expand_fp8(
    matrix,
    scales,
    block_rows,
    outputs,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    FIRST_COLUMN: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    rows = tl.program_id(1).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(0) * BLOCK - FIRST_COLUMN % BLOCK + tl.arange(0, BLOCK)[None, :]
    scale_rows = tl.load(block_rows + rows, rows < HEIGHT, 0)
    own_scales = tl.load(scales + scale_rows * SCALE_STRIDE + FIRST_COLUMN // BLOCK + tl.program_id(0))
    cells, is_held = rows * WIDTH + columns, (rows < HEIGHT) & (columns >= 0) & (columns < WIDTH)
    tl.store(outputs + cells, _as_float16(tl.load(matrix + cells, is_held, 0)) * (own_scales * 256), is_held)
