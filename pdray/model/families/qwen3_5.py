"""Qwen3.5, dense and with experts: layers of the gated delta rule, with gated attention in every fourth."""

from typing import ClassVar

from pdray.model.families.base import FamilyConfig, Size
from pdray.protocol.layers import Attention, Block, DeltaNet, Experts, Mlp


class Qwen3_5Config(FamilyConfig, kw_only=True):
    MODEL_TYPES: ClassVar[tuple[str, ...]] = ("qwen3_5_text", "qwen3_5")
    CLASS_PREFIX = "Qwen3_5"
    LAYER_TYPES = ("full_attention", "linear_attention")
    PARTIAL_ROPE = True
    NORM_OFFSET = 1.0
    OTHER_PREFIXES = ("model.language_model.", "language_model.")
    SKIPPED_PREFIXES = ("model.visual.", "visual.", "mtp.")

    vocab_size: Size = 248320
    intermediate_size: Size = 12288
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: int = 32768
    partial_rotary_factor: float | None = 0.25

    attention_bias: bool = False
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32

    def block(self, index: int) -> Block:
        return Block(self.attention() if self._attends(index) else self.delta_net(), self.mlp(index))

    def attention(self) -> Attention:
        return Attention(
            num_heads=self.num_attention_heads,
            num_kv_heads=self.kv_heads,
            head_dim=self.head_size,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=True,
            gated=True,
        )

    def delta_net(self) -> DeltaNet:
        return DeltaNet(
            num_key_heads=self.linear_num_key_heads,
            num_value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_width=self.linear_conv_kernel_dim,
        )

    def mlp(self, index: int) -> Mlp | Experts:
        return Mlp(size=self.intermediate_size)

    def decisive_fields(self) -> dict[str, object]:
        attending = tuple(filter(self._attends, range(self.num_hidden_layers)))
        linear = [key for key in self.__struct_fields__ if key.startswith("linear_")]
        return (
            super().decisive_fields()
            | self.values_of("attention_bias", *linear)
            | {"the rotated size (by partial_rotary_factor)": self.rotary_size}
            | {"the attention layers (by layer_types or full_attention_interval)": attending}
        )

    def unsupported_feature(self) -> str | None:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            return "a list of another length than num_hidden_layers (layer_types)"
        if self.linear_num_value_heads % self.linear_num_key_heads:
            return "value heads that do not divide evenly among its key heads (linear_num_value_heads)"
        if self.linear_conv_kernel_dim < 2:
            return "a convolution of one token (linear_conv_kernel_dim)"
        return super().unsupported_feature()

    def _attends(self, index: int) -> bool:
        if self.layer_types is None:
            return (index + 1) % self.full_attention_interval == 0
        return self.layer_types[index] == "full_attention"


class Qwen3_5MoeConfig(Qwen3_5Config, kw_only=True):
    MODEL_TYPES: ClassVar[tuple[str, ...]] = ("qwen3_5_moe_text", "qwen3_5_moe")
    CLASS_PREFIX = "Qwen3_5Moe"

    hidden_size: Size = 2048
    num_hidden_layers: Size = 40
    num_key_value_heads: Size | None = 2

    num_experts: int = 256
    num_experts_per_tok: int = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    def mlp(self, index: int) -> Mlp | Experts:
        return self.experts(normalize=True)

    def experts(self, *, normalize: bool) -> Experts:
        return Experts(
            num_experts=self.num_experts,
            per_token=self.num_experts_per_tok,
            size=self.moe_intermediate_size,
            normalize=normalize,
            shared_size=self.shared_expert_intermediate_size,
        )
