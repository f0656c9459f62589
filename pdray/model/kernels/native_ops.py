"""The operations on single tokens, in C++."""

import torch
from torch import Tensor

from pdray.model.kernels.interface import HeadNorm, TokenPlacement
from pdray.model.kernels.native_library import Library, tables


def add_rms_norm(
    update: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float = 0.0, library: Library = tables
) -> tuple[Tensor, Tensor]:
    normed, total = torch.empty_like(update), torch.empty_like(update)
    pointers = addresses(update, residual, weight, normed, total)
    library()[update.dtype].add_rms_norm(*pointers, *update.shape, eps, offset)
    return normed, total


def rotate_and_store(
    qkv: Tensor, norm: HeadNorm | None, placement: TokenPlacement, layer_kv: Tensor, library: Library = tables
) -> Tensor:
    tokens, all_heads, head_dim = qkv.shape
    kv_heads = layer_kv.shape[1]
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty(tokens, heads, head_dim)
    library()[qkv.dtype].rotate_and_store(
        *addresses(qkv, queries, placement.cos, placement.sin, placement.pages, placement.offsets),
        *(addresses(norm.query_weight, norm.key_weight) if norm else (None, None)),
        layer_kv.data_ptr(),
        *layer_kv.stride()[:2],
        *(tokens, heads, kv_heads, head_dim, placement.cos.shape[2]),
        *((norm.eps, norm.offset) if norm else (0, 0)),
    )
    return queries


def silu_mul(gate_up: Tensor, library: Library = tables) -> Tensor:
    tokens, size = gate_up.shape
    outputs = gate_up.new_empty(tokens, size // 2)
    library()[gate_up.dtype].silu_mul(*addresses(gate_up, outputs), tokens, size // 2)
    return outputs


def addresses(*tensors: Tensor) -> list[int]:
    if not all(map(Tensor.is_contiguous, tensors)):
        raise ValueError("the C++ kernels take only contiguous tensors")
    return list(map(Tensor.data_ptr, tensors))
