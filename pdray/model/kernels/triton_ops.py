"""The operations on single tokens, each fused into one Triton kernel."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdray.model.kernels.interface import HeadNorm, TokenPlacement

# No kernel here works in place: threads that hold copies of one element could see each other's stores.


def add_rms_norm(
    update: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    tokens, size = update.shape
    normed, total = torch.empty_like(update), torch.empty_like(update)
    block = triton.next_power_of_2(size)
    _add_rms_norm[(tokens,)](
        update,
        residual,
        weight,
        normed,
        total,
        eps,
        OFFSET=offset,
        SIZE=size,
        BLOCK=block,
        num_warps=4 if block < 4096 else 8,
    )
    return normed, total


def rotate_and_store(qkv: Tensor, norm: HeadNorm | None, placement: TokenPlacement, layer_kv: Tensor) -> Tensor:
    tokens, all_heads, head_dim = qkv.shape
    kv_heads = layer_kv.shape[1]
    group = all_heads // kv_heads - 2
    queries = qkv.new_empty(tokens, kv_heads * group, head_dim)
    _rotate_and_store[(tokens, kv_heads)](
        qkv,
        queries,
        layer_kv,
        placement.cos,
        placement.sin,
        placement.pages,
        placement.offsets,
        norm.query_weight if norm else None,
        norm.key_weight if norm else None,
        norm.eps if norm else 0.0,
        *layer_kv.stride()[:4],
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        ROTARY=placement.cos.shape[2],
        OFFSET=norm.offset if norm else 0.0,
        BLOCK_GROUP=triton.next_power_of_2(group),
        BLOCK_DIM=triton.next_power_of_2(head_dim),
        num_warps=1,
    )
    return queries


def silu_mul(gate_up: Tensor) -> Tensor:
    tokens, size, block = gate_up.shape[0], gate_up.shape[1] // 2, 1024
    outputs = gate_up.new_empty(tokens, size)
    _silu_mul[(tokens, triton.cdiv(size, block))](gate_up, outputs, SIZE=size, BLOCK=block)
    return outputs


@triton.jit
def _add_rms_norm(
    update, residual, weight, normed, total, eps, OFFSET: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    inside = columns < SIZE
    cells = tl.program_id(0).to(tl.int64) * SIZE + columns
    values = tl.load(update + cells, inside, 0.0) + tl.load(residual + cells, inside, 0.0)
    tl.store(total + cells, values, inside)
    values = values.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + eps)
    tl.store(normed + cells, values * (tl.load(weight + columns, inside, 0.0).to(tl.float32) + OFFSET), inside)


@triton.jit
def _rotate_and_store(
    qkv,
    queries,
    kv,
    cos,
    sin,
    pages,
    offsets,
    query_weight,
    key_weight,
    eps,
    page_stride,
    head_stride,
    value_stride,
    token_stride,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    """Handles one token's key and value for one KV head, with the queries that read them."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    in_head = dims < HEAD_DIM
    cosines = tl.load(cos + token * ROTARY + dims, dims < ROTARY, 1.0).to(tl.float32)
    sines = tl.load(sin + token * ROTARY + dims, dims < ROTARY, 0.0).to(tl.float32)
    source = qkv + token * (KV_HEADS * (GROUP + 2) * HEAD_DIM)

    members = tl.arange(0, BLOCK_GROUP)[:, None]
    heads = (kv_head * GROUP + members) * HEAD_DIM
    in_group = (members < GROUP) & in_head
    rotated = _rotate(source + heads, dims, in_group, cosines, sines, query_weight, eps, HEAD_DIM, ROTARY, OFFSET)
    tl.store(queries + token * (KV_HEADS * GROUP * HEAD_DIM) + heads + dims, rotated, in_group)

    key = source + (KV_HEADS * GROUP + kv_head) * HEAD_DIM
    page = tl.load(pages + token).to(tl.int64)
    target = kv + page * page_stride + kv_head * head_stride + tl.load(offsets + token) * token_stride + dims
    tl.store(target, _rotate(key, dims, in_head, cosines, sines, key_weight, eps, HEAD_DIM, ROTARY, OFFSET), in_head)
    tl.store(target + value_stride, tl.load(key + KV_HEADS * HEAD_DIM + dims, in_head), in_head)


@triton.jit
def _rotate(
    heads,
    dims,
    mask,
    cosines,
    sines,
    norm_weight,
    eps,
    HEAD_DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    OFFSET: tl.constexpr,
):
    partners = (dims + ROTARY // 2) % ROTARY
    values = tl.load(heads + dims, mask, 0.0).to(tl.float32)
    swapped = tl.load(heads + partners, mask, 0.0).to(tl.float32)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / HEAD_DIM + eps)
        values *= scale * (tl.load(norm_weight + dims, dims < HEAD_DIM, 0.0).to(tl.float32) + OFFSET)
        swapped *= scale * (tl.load(norm_weight + partners).to(tl.float32) + OFFSET)
    return values * cosines + swapped * sines


@triton.jit
def _silu_mul(gate_up, outputs, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < SIZE
    gate = tl.load(gate_up + token * 2 * SIZE + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * SIZE + SIZE + columns, inside, 0.0).to(tl.float32)
    tl.store(outputs + token * SIZE + columns, gate * tl.sigmoid(gate) * up, inside)
