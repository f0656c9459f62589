"""The operations on single tokens, in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pdray.model.kernels.interface import HeadNorm, TokenPlacement


def add_rms_norm(
    update: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Returns the normed sum, and the sum as the next residual. `offset` is added to the weight."""
    residual = residual + update
    return _rms_norm(residual, weight, eps, offset), residual


def rotate_and_store(qkv: Tensor, norm: HeadNorm | None, placement: TokenPlacement, layer_kv: Tensor) -> Tensor:
    """Applies RoPE to `qkv` [token, head, dimension], caches its keys and values, and returns its queries.

    `qkv` may be overwritten.
    """
    kv_heads, head_dim = layer_kv.shape[1], qkv.shape[2]
    heads = qkv.shape[1] - 2 * kv_heads
    queries, rotated = qkv[:, :heads], qkv[:, : heads + kv_heads]
    if norm is not None:
        for part, weight in (queries, norm.query_weight), (rotated[:, heads:], norm.key_weight):
            part.copy_(_rms_norm(part, weight, norm.eps, norm.offset))
    rotated = rotated[:, :, : placement.cos.shape[2]]
    swapped = rotated.roll(rotated.shape[2] // 2, dims=2)
    rotated.mul_(placement.cos).addcmul_(swapped, placement.sin)
    keys_and_values = qkv[:, heads:].view(-1, 2, kv_heads, head_dim)
    layer_kv.permute(0, 3, 2, 1, 4).index_put_((placement.pages, placement.offsets), keys_and_values)
    return queries


def silu_mul(gate_up: Tensor) -> Tensor:
    """The SiLU of each row's first half, times its second half."""
    gate, up = torch.chunk(gate_up, 2, dim=1)
    return F.silu(gate).mul_(up)


def _rms_norm(values: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    if not offset:
        return F.rms_norm(values, weight.shape, weight, eps)
    return F.rms_norm(values.float(), weight.shape, weight.float() + offset, eps).to(values.dtype)
