"""What the decoder asks of a set of kernels."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from pdray.model.batch import Batch
from pdray.model.fp8 import Matrix
from pdray.model.kv_cache import KVCache
from pdray.protocol.layers import DeltaNet

INVARIANT_SPLITS = 8  # programs among which a GPU's invariant attention divides every token's context

AttentionKernel = Callable[[Tensor, int], Tensor]
"""Takes a step's queries [token, head, dimension] and a layer's index, and returns the same shape."""


@dataclass(frozen=True)
class TokenPlacement:
    """Where a step's tokens stand in their sequences and in the pool. All layers share it."""

    cos: Tensor  # [token, 1, dimension], for as many of a head's first dimensions as rotate
    sin: Tensor  # likewise, negated in its first half
    pages: Tensor  # [token]
    offsets: Tensor  # [token], within the page


@dataclass(frozen=True)
class HeadNorm:
    """Qwen3's RMS norm of each query head and key head."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float
    offset: float = 0.0  # added to the weights


@dataclass(frozen=True)
class DeltaWeights:
    taps: Tensor  # of the convolution: [Q | K | V channel, 1, tap], the oldest input's first
    log_rates: Tensor  # A_log, [value head] in float32
    dt_bias: Tensor  # likewise
    norm: Tensor  # [value dimension]
    eps: float


DeltaKernel = Callable[[Tensor, Tensor, DeltaWeights, int], Tensor]
"""Takes [token, Q | K | V | Z], [token, b | a], a layer's weights and its index, and returns [token, V]."""


@dataclass(frozen=True)
class Kernels:
    """The PyTorch versions document each operation."""

    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float, float], tuple[Tensor, Tensor]]
    rotate_and_store: Callable[[Tensor, HeadNorm | None, TokenPlacement, Tensor], Tensor]
    silu_mul: Callable[[Tensor], Tensor]
    plan_attention: Callable[[Batch, KVCache], AttentionKernel]
    plan_delta_rule: Callable[[Batch, DeltaNet, Tensor], DeltaKernel]
    run_experts: Callable[[Tensor, Tensor, Tensor, Matrix, Matrix, int], Tensor]
    linear: Callable[[Tensor, Matrix, Tensor | None], Tensor]
    linear_to_float32: Callable[[Tensor, Tensor], Tensor]
