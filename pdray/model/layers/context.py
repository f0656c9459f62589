"""What the layers of one decoder share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from pdray.model.config import RunnerConfig
from pdray.model.kernels.interface import AttentionKernel, Kernels, TokenPlacement
from pdray.model.ranks import RankGroup


@dataclass(frozen=True)
class LayerContext:
    config: RunnerConfig
    tensors: Mapping[str, Tensor]
    kernels: Kernels
    group: RankGroup | None


@dataclass(frozen=True)
class ForwardPass:
    """What is worked out once for all layers of a step."""

    rotated: TokenPlacement
    unrotated: TokenPlacement  # for layers without RoPE
    attention: AttentionKernel
    most_tokens: int  # of any data-parallel rank
    routes: list[Tensor] = field(default_factory=list)  # each expert layer adds its own, [token, choice]
