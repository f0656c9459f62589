"""A mixture of experts in Triton, as grouped matrix products over tiles of tokens that chose one expert."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdray.model.fp8 import Fp8Matrix, Matrix
from pdray.model.kernels.triton_fp8 import operands, scaled_product
from pdray.protocol.quantization import FP8_BLOCK

# A step of few tokens is bound by reading the weights, and narrow tiles spread that over the whole GPU.
_FEW_TOKENS = 128
_NARROW_TILES = {"BLOCK_ROWS": 16, "BLOCK_COLUMNS": 32, "BLOCK_DEPTH": 128, "num_warps": 4}
_WIDE_TILES = {"BLOCK_ROWS": 64, "BLOCK_COLUMNS": 128, "BLOCK_DEPTH": 64, "num_warps": 8}
_WIDE_FP8_TILES = _WIDE_TILES | {"BLOCK_COLUMNS": 64}  # wider ones spill registers on an H100
_INVARIANT_TILES = {"BLOCK_ROWS": 32, "BLOCK_COLUMNS": 64, "BLOCK_DEPTH": 64, "num_warps": 4}  # between the two


def run_experts(
    hidden: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    first_expert: int,
    *,
    invariant: bool = False,
) -> Tensor:
    """The launches depend on shapes alone, so a CUDA graph can hold them. Every sum has a fixed order.

    If `invariant`, that is the same order for any number of tokens.
    """
    hidden, expert_ids, weights = hidden.contiguous(), expert_ids.contiguous(), weights.contiguous()
    tokens, top_k = expert_ids.shape
    experts, size, inner = down.shape
    choices = tokens * top_k
    order, counts = (expert_ids.new_empty(length, dtype=torch.int32) for length in (choices, experts))
    _sort_choices[(experts,)](expert_ids, order, counts, choices, first_expert, BLOCK=1024)

    wide = _WIDE_FP8_TILES if isinstance(gate_up, Fp8Matrix) else _WIDE_TILES
    tiling = _INVARIANT_TILES if invariant else _NARROW_TILES if tokens <= _FEW_TOKENS else wide
    # The depths are for two-byte types. As deep a tile of float32 would overflow an L40S's shared memory.
    tiling = tiling | {"BLOCK_DEPTH": tiling["BLOCK_DEPTH"] * 2 // hidden.itemsize}
    most_tiles = min(choices, choices // tiling["BLOCK_ROWS"] + experts)

    def project(inputs: Tensor, stack: Matrix, width: int, gated: bool) -> Tensor:
        outputs = inputs.new_empty(choices, width)
        matrices, scales, block_rows = operands(stack) if isinstance(stack, Fp8Matrix) else (stack, None, None)
        _project_by_expert[(triton.cdiv(width, tiling["BLOCK_COLUMNS"]), most_tiles)](
            inputs,
            matrices,
            scales,
            block_rows,
            outputs,
            order,
            counts,
            *matrices.stride(),
            SCALES_PER_EXPERT=0 if scales is None else scales.stride(0),
            FP8_BLOCK=FP8_BLOCK,
            CHOICES_PER_INPUT=top_k if gated else 1,
            GATED=gated,
            WIDTH=width,
            DEPTH=inputs.shape[1],
            EXPERTS=experts,
            BLOCK_EXPERTS=triton.next_power_of_2(experts),
            **tiling,
        )
        return outputs

    results = project(project(hidden, gate_up, inner, gated=True), down, size, gated=False)
    total, block = torch.empty_like(hidden), 512
    _sum_choices[(tokens, triton.cdiv(size, block))](
        results,
        expert_ids,
        weights,
        total,
        first_expert,
        EXPERTS=experts,
        TOP_K=top_k,
        SIZE=size,
        BLOCK_CHOICES=triton.next_power_of_2(top_k),
        BLOCK=block,
    )
    return total


@triton.jit(do_not_specialize=["expert_ids", "choices", "first_expert"])
def _sort_choices(expert_ids, order, counts, choices, first_expert, BLOCK: tl.constexpr):
    """A stable counting sort of the choices of this rank's experts. Each program places those of one expert."""
    expert = first_expert + tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for block in range(0, choices, BLOCK):
        indices = block + tl.arange(0, BLOCK)
        ids = tl.load(expert_ids + indices, indices < choices, -1)
        earlier += ((ids >= first_expert) & (ids < expert)).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for block in range(0, choices, BLOCK):
        indices = block + tl.arange(0, BLOCK)
        own = tl.load(expert_ids + indices, indices < choices, -1) == expert
        tl.store(order + end + tl.cumsum(own.to(tl.int32), 0) - 1, indices, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(counts + tl.program_id(0), end - start)


@triton.jit
def _project_by_expert(
    inputs,
    matrices,
    scales,
    block_rows,
    outputs,
    order,
    counts,
    expert_stride,
    column_stride,
    depth_stride,
    SCALES_PER_EXPERT: tl.constexpr,
    FP8_BLOCK: tl.constexpr,
    CHOICES_PER_INPUT: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
):
    """Multiplies one tile of choices by its expert's matrix. A gated matrix has two halves, joined by SiLU."""
    tile, all_experts = tl.program_id(1), tl.arange(0, BLOCK_EXPERTS)
    all_counts = tl.load(counts + all_experts, all_experts < EXPERTS, 0)
    all_tiles = (all_counts + BLOCK_ROWS - 1) // BLOCK_ROWS
    earlier = tl.cumsum(all_tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    members = (tile - tl.sum(tl.where(earlier, all_tiles, 0))) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    in_tile = members < tl.load(counts + expert)
    choices = tl.load(order + tl.sum(tl.where(earlier, all_counts, 0)) + members, in_tile, 0).to(tl.int64)

    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    input_rows = inputs + (choices // CHOICES_PER_INPUT * DEPTH)[:, None]
    matrix_columns = matrices + expert.to(tl.int64) * expert_stride + (columns * column_stride)[None, :]
    product = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    up = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    if scales is not None:
        own_scales, scale_stride = scales + expert * SCALES_PER_EXPERT, (DEPTH + FP8_BLOCK - 1) // FP8_BLOCK
        column_scales = own_scales + tl.load(block_rows + columns, columns < WIDTH, 0) * scale_stride
        if GATED:
            up_scales = own_scales + tl.load(block_rows + WIDTH + columns, columns < WIDTH, 0) * scale_stride
    for block in range(0, DEPTH, BLOCK_DEPTH):
        depths = block + tl.arange(0, BLOCK_DEPTH)
        values = tl.load(input_rows + depths[None, :], in_tile[:, None] & (depths < DEPTH)[None, :], 0.0)
        cells = matrix_columns + (depths * depth_stride)[:, None]
        real = (depths < DEPTH)[:, None] & (columns < WIDTH)[None, :]
        up_cells = cells + WIDTH * column_stride
        if scales is not None:
            product += scaled_product(values, tl.load(cells, real, 0), tl.load(column_scales + block // FP8_BLOCK))
            if GATED:
                up += scaled_product(values, tl.load(up_cells, real, 0), tl.load(up_scales + block // FP8_BLOCK))
        else:
            # Without "ieee", float32 is rounded to TF32. Other types ignore it.
            product = tl.dot(values, tl.load(cells, real, 0.0), product, input_precision="ieee")
            if GATED:
                up = tl.dot(values, tl.load(up_cells, real, 0.0), up, input_precision="ieee")
    if GATED:
        product = product * tl.sigmoid(product) * up
    cells = outputs + choices[:, None] * WIDTH + columns[None, :]
    tl.store(cells, product, in_tile[:, None] & (columns < WIDTH)[None, :])


@triton.jit(do_not_specialize=["expert_ids", "weights", "first_expert"])
def _sum_choices(
    results,
    expert_ids,
    weights,
    total,
    first_expert,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_CHOICES)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    choices = token * TOP_K + ranks
    experts = tl.load(expert_ids + choices, ranks < TOP_K, -1) - first_expert
    held = (experts >= 0) & (experts < EXPERTS)
    values = tl.load(results + choices * SIZE + columns[None, :], held & (columns < SIZE)[None, :], 0.0)
    shares = tl.load(weights + choices, held, 0.0)
    tl.store(total + token * SIZE + columns, tl.sum(values.to(tl.float32) * shares.to(tl.float32), 0), columns < SIZE)
