"""What the layers of one decoder share."""

from dataclasses import dataclass, field

from torch import Tensor

from pdray.model.arithmetic import Arithmetic
from pdray.model.config import RunnerConfig
from pdray.model.kernels.interface import AttentionKernel, DeltaKernel, Kernels, TokenPlacement
from pdray.model.ranks import RankGroup
from pdray.model.weight_buffer import WeightTensors


@dataclass(frozen=True)
class LayerContext:
    config: RunnerConfig
    tensors: WeightTensors
    kernels: Kernels
    arithmetic: Arithmetic
    group: RankGroup | None


@dataclass(frozen=True)
class ForwardPass:
    """What is worked out once for all layers of a step."""

    rotated: TokenPlacement
    unrotated: TokenPlacement  # for layers without RoPE
    attention: AttentionKernel
    delta_rule: DeltaKernel | None
    most_tokens: int  # of any data-parallel rank
    routes: list[Tensor] = field(default_factory=list)  # each expert layer adds its own, [token, choice]
