"""Reads what decides a model's results from its config.json, as transformers does but without importing it.

Every node reads this file in every update from disk, and versions of transformers spell the same config differently.
"""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from pdray.protocol.errors import WeightUpdateError, quote
from pdray.protocol.json_items import with_few_items
from pdray.protocol.model_spec import ModelSpec

T = TypeVar("T")
_Size = Annotated[int, Meta(ge=1, le=1 << 24)]

CONFIG_FILE = "config.json"
FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe"}

_MAX_JSON_BYTES = 64 << 20
_QWEN = {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"eos_token_id": 2},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _QWEN
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4},
}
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
_UNSUPPORTED = {
    "quantization_config": "quantised weights",
    "per_layer_config": "layers that differ from each other",
    "transformers_weights": "weights under another file name",
    "configuration_files": "a config under another file name",
}


class _EndTokens(Struct):
    eos_token_id: int | list[int] | None = None


class ConfigFile(_EndTokens, kw_only=True):
    """The keys that matter. Once it is built, those that the family ignores have their neutral values."""

    model_type: str
    vocab_size: _Size = 32000
    hidden_size: _Size = 4096
    intermediate_size: _Size = 11008
    num_hidden_layers: Annotated[int, Meta(ge=1, le=4096)] = 32
    num_attention_heads: _Size = 32
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool | None = False
    is_causal: bool = True
    dtype: str | None = None
    torch_dtype: str | None = None

    max_position_embeddings: int = 2048
    rope_theta: float | None = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: int | None = None

    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    layer_types: list[str] | None = None

    num_experts: int = 128
    num_local_experts: int | None = None
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: _Size = 1
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        self.attention_bias &= self.model_type != "qwen2"
        self.mlp_bias &= self.model_type == "llama"
        if self.num_local_experts is not None:
            self.num_experts = self.num_local_experts

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def expert_layers(self) -> tuple[int, ...]:
        if self.model_type != "qwen3_moe" or not self.num_experts:
            return ()
        step, dense = self.decoder_sparse_step, self.mlp_only_layers or ()
        return tuple(index for index in range(step - 1, self.num_hidden_layers, step) if index not in dense)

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

    def decisive_fields(self) -> tuple[tuple[str, str], ...]:
        """Two configs that agree in these compute the same from the same tensors."""
        names = ["model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"]
        names += ["rms_norm_eps", "attention_bias", "mlp_bias"]
        if len(self.expert_layers) < self.num_hidden_layers:
            names += ["intermediate_size"]
        if self.expert_layers:
            names += ["num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"]
        rope = self.rope
        scaling = {key: _number(rope[key]) for key in ["rope_type", *_ROPE_DEFAULTS[rope["rope_type"]]]}
        fields = {name: getattr(self, name) for name in names} | {
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "rope_theta": _number(rope["rope_theta"]),
            "rope_scaling (or rope_parameters)": {key: value for key, value in scaling.items() if value is not None},
            "the expert layers (by decoder_sparse_step and mlp_only_layers)": self.expert_layers,
        }
        if rope["rope_type"] == "dynamic" or (rope["rope_type"] == "yarn" and not rope["factor"]):
            fields["max_position_embeddings"] = self.max_position_embeddings
        return tuple((name, repr(value)) for name, value in fields.items())


def read_config(folder: Path) -> ConfigFile:
    """Refuses a model that pdray would not compute as transformers does."""
    path = folder / CONFIG_FILE
    given = read_json(path, dict[str, Any])
    _require_family(given.get("model_type"), given.get("architectures"))
    try:
        config = msgspec.convert(_DEFAULTS[given["model_type"]] | given, ConfigFile)
    except msgspec.ValidationError as error:
        raise WeightUpdateError(f"cannot read {path}: {error}") from None
    named = [f"{feature} ({key})" for key, feature in _UNSUPPORTED.items() if given.get(key)]
    if feature := named[0] if named else _unsupported_feature(config):
        raise WeightUpdateError(f"the model in {folder} uses {feature}, which pdray does not support")
    return config


def end_tokens(config: ConfigFile, folder: Path) -> set[int]:
    sources = [config.eos_token_id]
    if (path := folder / "generation_config.json").is_file():
        sources.append(read_json(path, _EndTokens).eos_token_id)
    ids = {token for source in sources for token in ([source] if isinstance(source, int) else source or ())}
    return {token for token in ids if 0 <= token < config.vocab_size}


def require_same_model(config: ConfigFile, folder: Path, spec: ModelSpec) -> None:
    fields = dict(config.decisive_fields())
    differences = [
        f"{name} is {fields[name]} there but {served} here"
        for name, served in spec.config_fields
        if fields.get(name, served) != served
    ]
    if others := end_tokens(config, folder) - set(spec.eos_token_ids):
        differences.append(f"eos_token_id has {min(others)} there but is {list(spec.eos_token_ids)} here")
    if differences:
        raise WeightUpdateError(
            f"the config in {folder} differs from the one that the engine was launched with: "
            f"{'; '.join(differences)}. Only weights can change; launch a new engine for that model"
        )


def read_json(path: Path, shape: type[T]) -> T:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError(f"it has over {_MAX_JSON_BYTES:,} bytes")
        # Python's own parser, as transformers also writes NaN and Infinity.
        return msgspec.convert(json.loads(with_few_items(path.read_bytes(), path)), shape)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise WeightUpdateError(f"cannot read {path}: {error}") from None


def _require_family(model_type: object, architectures: object) -> None:
    name = architectures[0] if isinstance(architectures, list) and architectures else None
    if family := FAMILIES.get(str(model_type)):
        # FSDP2 renames the class that it wraps, and a model that was saved without its head may have a tied one.
        accepted = (f"{family}ForCausalLM".lower(), f"{family}Model".lower())
        if name is None or str(name).removeprefix("FSDP").lower() in accepted:
            return
    raise WeightUpdateError(
        f"architecture {quote(name or model_type)} (model_type {quote(model_type)}) is not supported; "
        f"pdray serves {', '.join(f'{family}ForCausalLM' for family in FAMILIES.values())}"
    )


def _unsupported_feature(config: ConfigFile) -> str | None:
    rope, has_window = config.rope, config.use_sliding_window and config.sliding_window is not None
    if config.layer_types is None and config.model_type in ("qwen2", "qwen3"):
        slides = has_window and config.max_window_layers < config.num_hidden_layers
    else:
        slides = has_window and config.model_type == "qwen3_moe"
    if slides:
        return "sliding-window attention (use_sliding_window)"
    if others := set(config.layer_types or ()) - {"full_attention"}:
        return f"layers of type {quote(min(others))} (layer_types)"
    if not config.is_causal:
        return "attention to later tokens (is_causal)"
    if config.hidden_act not in ("silu", "swish"):
        return f"the activation {quote(config.hidden_act)} (hidden_act)"
    if str(rope["rope_type"]) not in _ROPE_DEFAULTS:
        return f"RoPE of type {quote(rope['rope_type'])} (rope_type)"
    if any(isinstance(value, dict) for value in rope.values()):
        return "RoPE by type of layer (rope_parameters)"
    if rope["partial_rotary_factor"] not in (None, 1) or config.head_size % 2:
        return "partial rotary embeddings (partial_rotary_factor, or an odd head_dim)"
    if config.num_attention_heads % config.kv_heads:
        return "query heads that do not divide evenly among its KV heads (num_key_value_heads)"
    if config.expert_layers and not 1 <= config.num_experts_per_tok <= config.num_experts:
        return f"routing to {config.num_experts_per_tok} of {config.num_experts} experts (num_experts_per_tok)"
    return None


def _number(value: object) -> object:
    """Savers write 10000 or 10000.0 as they please."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
