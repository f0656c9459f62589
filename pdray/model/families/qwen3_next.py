"""Qwen3-Next: Qwen3.5 with experts, whose checkpoints order the delta layers' inputs by key head."""

from msgspec.structs import replace

from pdray.model.families.base import Size
from pdray.model.families.qwen3 import is_sparse
from pdray.model.families.qwen3_5 import Qwen3_5MoeConfig
from pdray.protocol.layers import DeltaNet, Experts, Mlp


class Qwen3NextConfig(Qwen3_5MoeConfig, kw_only=True):
    MODEL_TYPES = ("qwen3_next",)
    CLASS_PREFIX = "Qwen3Next"

    vocab_size: Size = 151936
    intermediate_size: Size = 5632
    num_hidden_layers: Size = 48
    num_experts: int = 512
    num_experts_per_tok: int = 10

    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def delta_net(self) -> DeltaNet:
        return replace(super().delta_net(), interleaved=True)

    def mlp(self, index: int) -> Mlp | Experts:
        if self.num_experts and is_sparse(index, self.decoder_sparse_step, self.mlp_only_layers):
            return self.experts(normalize=self.norm_topk_prob)
        return Mlp(size=self.intermediate_size)
