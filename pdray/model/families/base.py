"""The keys of config.json that all families share, read as transformers reads them."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from pdray.protocol.errors import quote
from pdray.protocol.layers import Attention, Block, Experts, Mlp

Size = Annotated[int, Meta(ge=1, le=1 << 24)]
SLIDING_WINDOW = "sliding-window attention (use_sliding_window)"

_MAX_LAYERS = 4096
_ROPE_DEFAULTS: dict[str, dict[str, float | None]] = {
    "default": {},
    "linear": {"factor": None},
    "dynamic": {"factor": None},
    "llama3": dict.fromkeys(["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]),
    "yarn": dict.fromkeys(
        ["factor", "attention_factor", "mscale", "mscale_all_dim", "original_max_position_embeddings"]
    )
    | {"beta_fast": 32, "beta_slow": 1, "truncate": True},
}


class FamilyConfig(Struct, kw_only=True):
    """A family adds its own keys, repeats those whose defaults differ, and builds its blocks from them."""

    MODEL_TYPES: ClassVar[tuple[str, ...]]  # the first is that of a config for text alone
    CLASS_PREFIX: ClassVar[str]  # of its classes in transformers
    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention",)
    PARTIAL_ROPE: ClassVar[bool] = False
    NORM_OFFSET: ClassVar[float] = 0.0
    OTHER_PREFIXES: ClassVar[tuple[str, ...]] = ()
    SKIPPED_PREFIXES: ClassVar[tuple[str, ...]] = ()

    model_type: str
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    layer_types: list[str] | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool | None = False
    is_causal: bool = True
    eos_token_id: int | list[int] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    quantization_config: dict[str, Any] | None = None

    max_position_embeddings: int = 2048
    rope_theta: float | None = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: int | None = None

    def block(self, index: int) -> Block:
        raise NotImplementedError

    def decisive_fields(self) -> dict[str, object]:
        """Two configs that agree in these compute the same from the same tensors."""
        rope, mlps = self.rope, [block.mlp for block in self.blocks]
        scaling = {key: _number(rope[key]) for key in ["rope_type", *_ROPE_DEFAULTS[rope["rope_type"]]]}
        expert_layers = {index: mlp for index, mlp in enumerate(mlps) if isinstance(mlp, Experts)}
        fields: dict[str, object] = {"model_type": self.MODEL_TYPES[0]}
        fields |= self.values_of("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
        fields |= {
            "rms_norm_eps": self.rms_norm_eps,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "rope_theta": _number(rope["rope_theta"]),
            "rope_scaling (or rope_parameters)": {key: value for key, value in scaling.items() if value is not None},
            "the expert layers (by decoder_sparse_step and mlp_only_layers)": tuple(expert_layers),
        }
        if rope["rope_type"] == "dynamic" or (rope["rope_type"] == "yarn" and not rope["factor"]):
            fields["max_position_embeddings"] = self.max_position_embeddings
        if any(isinstance(mlp, Mlp) for mlp in mlps):
            fields["intermediate_size"] = self.intermediate_size
        if experts := next(iter(expert_layers.values()), None):
            fields |= {
                "num_experts": experts.num_experts,
                "num_experts_per_tok": experts.per_token,
                "moe_intermediate_size": experts.size,
                "norm_topk_prob": experts.normalize,
                "shared_expert_intermediate_size": experts.shared_size,
            }
        return fields

    def unsupported_feature(self) -> str | None:
        """What pdray would not compute as transformers does, with the key that asks for it."""
        rope = self.rope
        if self.num_hidden_layers > _MAX_LAYERS:
            return f"over {_MAX_LAYERS:,} layers (num_hidden_layers)"
        if others := set(self.layer_types or ()) - set(self.LAYER_TYPES):
            return f"layers of type {quote(min(others))} (layer_types)"
        if not self.is_causal:
            return "attention to later tokens (is_causal)"
        if self.hidden_act not in ("silu", "swish"):
            return f"the activation {quote(self.hidden_act)} (hidden_act)"
        if str(rope["rope_type"]) not in _ROPE_DEFAULTS:
            return f"RoPE of type {quote(rope['rope_type'])} (rope_type)"
        if any(isinstance(value, dict) for value in rope.values()):
            return "RoPE by type of layer (rope_parameters)"
        share = rope["partial_rotary_factor"]
        is_served = share in (None, 1) or (self.PARTIAL_ROPE and isinstance(share, float) and 0 < share < 1)
        if not is_served or self.rotary_size % 2 or not self.rotary_size:
            return f"partial rotary embeddings of {quote(share)} of a head (partial_rotary_factor, or an odd head_dim)"
        if self.num_attention_heads % self.kv_heads:
            return "query heads that do not divide evenly among its KV heads (num_key_value_heads)"
        blocks = self.blocks
        if not any(isinstance(block.mixer, Attention) for block in blocks):
            return "no layer of full attention (layer_types)"
        for mlp in (block.mlp for block in blocks):
            if isinstance(mlp, Experts) and not 1 <= mlp.per_token <= mlp.num_experts:
                return f"routing to {mlp.per_token} of {mlp.num_experts} experts (num_experts_per_tok)"
        return None

    def values_of(self, *keys: str) -> dict[str, object]:
        return {key: getattr(self, key) for key in keys}

    @property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(map(self.block, range(self.num_hidden_layers)))

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * (self.rope["partial_rotary_factor"] or 1))

    @property
    def rope(self) -> dict[str, Any]:
        """In its newest spelling, with the defaults filled in."""
        given = self.rope_scaling or self.rope_parameters or {}
        rope = {
            "rope_type": given.get("type", "default"),
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": self.max_position_embeddings,
        } | given
        if self.original_max_position_embeddings:
            rope["original_max_position_embeddings"] = self.original_max_position_embeddings
        return _ROPE_DEFAULTS.get(str(rope["rope_type"]), {}) | rope


def _number(value: object) -> object:
    """Savers write 10000 or 10000.0 as they please."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
