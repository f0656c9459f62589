"""SmolLM3: Llama, with no RoPE in some layers."""

from msgspec.structs import replace

from pdray.model.families.base import SLIDING_WINDOW, Size
from pdray.model.families.llama import LlamaConfig
from pdray.protocol.layers import Block


class SmolLM3Config(LlamaConfig, kw_only=True):
    MODEL_TYPES = ("smollm3",)
    CLASS_PREFIX = "SmolLM3"

    vocab_size: Size = 128256
    hidden_size: Size = 2048
    num_hidden_layers: Size = 36
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    max_position_embeddings: int = 32768
    eos_token_id: int | list[int] | None = 128001
    tie_word_embeddings: bool | None = True
    rope_theta: float | None = 2e6

    no_rope_layers: list[int] | None = None  # despite its name, 1 for a layer that has RoPE
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False
    sliding_window: int | None = None

    def block(self, index: int) -> Block:
        block = super().block(index)
        return Block(replace(block.mixer, rope=index not in self._layers_without_rope), block.mlp)

    def decisive_fields(self) -> dict[str, object]:
        name = "the layers without RoPE (by no_rope_layers or no_rope_layer_interval)"
        return super().decisive_fields() | {name: self._layers_without_rope}

    def unsupported_feature(self) -> str | None:
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            return "a list that is shorter than its layers (no_rope_layers)"
        has_window = self.use_sliding_window and self.sliding_window is not None
        if has_window and self.layer_types is None and self._layers_without_rope:
            return SLIDING_WINDOW
        return super().unsupported_feature()

    @property
    def _layers_without_rope(self) -> tuple[int, ...]:
        if self.no_rope_layers is None:
            return tuple(range(self.no_rope_layer_interval - 1, self.num_hidden_layers, self.no_rope_layer_interval))
        return tuple(index for index in range(self.num_hidden_layers) if not self.no_rope_layers[index])
