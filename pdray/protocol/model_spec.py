"""What a node needs to know of a model before it sees the weights."""

from collections.abc import Iterator
from typing import TypeVar

from msgspec import Struct

from pdray.protocol.geometry import DType
from pdray.protocol.layers import Attention, Block, DeltaNet, Experts, Layer
from pdray.protocol.parameters import ParameterSpec, parameter, split, uncut
from pdray.protocol.shard import Shard

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"

L = TypeVar("L", bound=Layer)


class ModelSpec(Struct, frozen=True, kw_only=True):
    """A decoder. At least one block has attention, and layers of one kind have caches of one shape."""

    architecture: str
    vocab_size: int
    context_length: int
    eos_token_ids: tuple[int, ...]
    checkpoint_dtype: DType
    hidden_size: int
    blocks: tuple[Block, ...]
    rms_norm_eps: float
    norm_offset: float = 0.0  # RMS norms multiply by their weight plus this
    tied_embeddings: bool
    rope_frequencies: tuple[float, ...]  # radians a position, for each pair of a head's first dimensions
    rope_amplitude: float  # multiplies the cosines and sines; 1 except under YaRN
    config_fields: tuple[tuple[str, str], ...] = ()  # what the config of an update must agree with, by name
    other_prefixes: tuple[str, ...] = ()  # which tensors' names may have in place of "model."
    skipped_prefixes: tuple[str, ...] = ()  # of tensors that generating text has no use for
    fp8_parameters: tuple[str, ...] = ()  # those that are held in FP8 blocks

    def parameters(self, shard: Shard) -> Iterator[ParameterSpec]:
        hidden, vocabulary = uncut(self.hidden_size), split(self.vocab_size, shard)
        yield parameter(EMBEDDING, vocabulary, hidden)
        for index, block in enumerate(self.blocks):
            yield from block.parameters(f"model.layers.{index}", hidden, shard)
        yield parameter("model.norm.weight", hidden)
        if not self.tied_embeddings:
            yield parameter(LM_HEAD, vocabulary, hidden)

    def layers(self, kind: type[L]) -> list[L]:
        return [layer for block in self.blocks for layer in (block.mixer, block.mlp) if isinstance(layer, kind)]

    def state_shape(self, shard: Shard) -> tuple[int, int, int]:
        """One sequence's recurrent state on a rank, in float32: [key head, delta layer, cell]."""
        if not (layers := self.layers(DeltaNet)):
            return 0, 0, 0
        return len(shard.tensor_part(self.num_state_heads)), len(layers), layers[0].state_cells

    @property
    def quantization(self) -> str | None:
        return "fp8" if self.fp8_parameters else None

    @property
    def num_attention_layers(self) -> int:
        return len(self.layers(Attention))

    @property
    def num_heads(self) -> int:
        return self.layers(Attention)[0].num_heads

    @property
    def num_kv_heads(self) -> int:
        return self.layers(Attention)[0].num_kv_heads

    @property
    def head_dim(self) -> int:
        return self.layers(Attention)[0].head_dim

    @property
    def num_state_heads(self) -> int:
        """0 in a model with no recurrent state."""
        return max((layer.num_key_heads for layer in self.layers(DeltaNet)), default=0)

    @property
    def num_experts(self) -> int:
        """In each expert layer; 0 in a dense model."""
        return max((layer.num_experts for layer in self.layers(Experts)), default=0)

    @property
    def experts_per_token(self) -> int:
        return max((layer.per_token for layer in self.layers(Experts)), default=0)

    @property
    def expert_layers(self) -> tuple[int, ...]:
        return tuple(index for index, block in enumerate(self.blocks) if isinstance(block.mlp, Experts))
