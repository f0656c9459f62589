"""Qwen2 and Qwen2.5."""

from pdray.model.families.base import SLIDING_WINDOW, FamilyConfig, Size
from pdray.protocol.layers import Attention, Block, Mlp


class Qwen2Config(FamilyConfig, kw_only=True):
    MODEL_TYPES = ("qwen2",)
    CLASS_PREFIX = "Qwen2"

    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: int = 32768

    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28

    def block(self, index: int) -> Block:
        attention = Attention(
            num_heads=self.num_attention_heads, num_kv_heads=self.kv_heads, head_dim=self.head_size, qkv_bias=True
        )
        return Block(attention, Mlp(size=self.intermediate_size))

    def unsupported_feature(self) -> str | None:
        if self.use_sliding_window and self.sliding_window is not None and self.has_window_layers():
            return SLIDING_WINDOW
        return super().unsupported_feature()

    def has_window_layers(self) -> bool:
        return self.layer_types is None and self.max_window_layers < self.num_hidden_layers
