"""Qwen3, dense and with experts."""

from pdray.model.families.base import Size
from pdray.model.families.qwen2 import Qwen2Config
from pdray.protocol.layers import Attention, Block, Experts, Mlp


class Qwen3Config(Qwen2Config, kw_only=True):
    MODEL_TYPES = ("qwen3",)
    CLASS_PREFIX = "Qwen3"

    head_dim: Size | None = 128
    attention_bias: bool = False

    def block(self, index: int) -> Block:
        attention = Attention(
            num_heads=self.num_attention_heads,
            num_kv_heads=self.kv_heads,
            head_dim=self.head_size,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=True,
        )
        return Block(attention, Mlp(size=self.intermediate_size))

    def decisive_fields(self) -> dict[str, object]:
        return super().decisive_fields() | self.values_of("attention_bias")


class Qwen3MoeConfig(Qwen3Config, kw_only=True):
    MODEL_TYPES = ("qwen3_moe",)
    CLASS_PREFIX = "Qwen3Moe"

    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: Size = 24
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None

    num_experts: int = 128
    num_local_experts: int | None = None
    num_experts_per_tok: int = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        if self.num_local_experts is not None:
            self.num_experts = self.num_local_experts

    def block(self, index: int) -> Block:
        dense = super().block(index)
        if not self.num_experts or not is_sparse(index, self.decoder_sparse_step, self.mlp_only_layers):
            return dense
        experts = Experts(
            num_experts=self.num_experts,
            per_token=self.num_experts_per_tok,
            size=self.moe_intermediate_size,
            normalize=self.norm_topk_prob,
        )
        return Block(dense.mixer, experts)

    def has_window_layers(self) -> bool:
        return True


def is_sparse(index: int, step: int, dense_layers: list[int] | None) -> bool:
    return (index + 1) % step == 0 and index not in (dense_layers or ())
