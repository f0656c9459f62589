"""What a node needs to know of a model before it sees the weights."""

from msgspec import Struct

from pdray.protocol.geometry import DType


class ModelSpec(Struct, frozen=True, kw_only=True):
    """A decoder of the Llama, Qwen2, Qwen3 or Qwen3-MoE family."""

    architecture: str
    vocab_size: int
    context_length: int
    eos_token_ids: tuple[int, ...]
    checkpoint_dtype: DType
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rms_norm_eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    rope_frequencies: tuple[float, ...]  # radians a position for each pair of dimensions, after any scaling
    rope_amplitude: float  # multiplies the cosines and sines; 1 except under YaRN
    config_fields: tuple[tuple[str, str], ...] = ()  # what the config of an update must agree with, by name

    num_experts: int = 0  # in each expert layer; 0 in a dense model
    experts_per_token: int = 0
    expert_layers: tuple[int, ...] = ()  # the others have a dense MLP
    expert_size: int = 0  # each expert's intermediate size
    normalize_routing: bool = False  # the chosen experts' weights sum to 1
