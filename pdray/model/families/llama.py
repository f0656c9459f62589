"""Llama."""

from pdray.model.families.base import FamilyConfig
from pdray.protocol.layers import Attention, Block, Mlp


class LlamaConfig(FamilyConfig, kw_only=True):
    MODEL_TYPES = ("llama",)
    CLASS_PREFIX = "Llama"

    eos_token_id: int | list[int] | None = 2
    attention_bias: bool = False
    mlp_bias: bool = False

    def block(self, index: int) -> Block:
        attention = Attention(
            num_heads=self.num_attention_heads,
            num_kv_heads=self.kv_heads,
            head_dim=self.head_size,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )
        return Block(attention, Mlp(size=self.intermediate_size, bias=self.mlp_bias))

    def decisive_fields(self) -> dict[str, object]:
        return super().decisive_fields() | self.values_of("attention_bias", "mlp_bias")
