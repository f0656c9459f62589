"""What the decoder asks of a set of kernels."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from pdray.model.batch import Batch
from pdray.model.kv_cache import KVCache

AttentionKernel = Callable[[Tensor, int], Tensor]
"""Takes a step's queries [token, head, dimension] and a layer's index, and returns the same shape."""


@dataclass(frozen=True)
class TokenPlacement:
    """Where a step's tokens stand in their sequences and in the pool. All layers share it."""

    cos: Tensor  # [token, 1, dimension]
    sin: Tensor  # likewise, negated in its first half
    pages: Tensor  # [token]
    offsets: Tensor  # [token], within the page


@dataclass(frozen=True)
class HeadNorm:
    """Qwen3's RMS norm of each query head and key head."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float


@dataclass(frozen=True)
class Kernels:
    """The PyTorch versions document each operation."""

    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
    rotate_and_store: Callable[[Tensor, HeadNorm | None, TokenPlacement, Tensor], Tensor]
    silu_mul: Callable[[Tensor], Tensor]
    plan_attention: Callable[[Batch, KVCache], AttentionKernel]
