"""Turns a model's name into plain data, so that no node has to import transformers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from transformers import AutoConfig, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pdray.model.checkpoint import find_checkpoint, find_metadata
from pdray.protocol.deployment import TokenizerSpec
from pdray.protocol.errors import LaunchError, quote
from pdray.protocol.geometry import DType
from pdray.protocol.model_spec import ModelSpec

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
_HALF_DTYPES: dict[torch.dtype, DType] = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Description:
    folder: Path
    spec: ModelSpec
    tokenizer: TokenizerSpec | None


class _Identity(msgspec.Struct):
    model_type: str
    architectures: list[str] | None = None


class _GenerationConfig(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


def describe(model: str) -> Description:
    """Describes a folder or a Hub model. One that cannot be served is refused before its weights download."""
    try:
        spec = read_spec(find_metadata(model))
    except LaunchError:
        raise
    except Exception as error:  # transformers has no one type for a bad config
        raise LaunchError(f"cannot read the config of {quote(model)}: {error}") from error
    folder = find_checkpoint(model)
    return Description(folder, spec, _read_tokenizer(folder))


def read_spec(folder: Path) -> ModelSpec:
    architecture = _read_architecture(folder)
    config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if feature := _unsupported_feature(config, head_dim):
        raise LaunchError(f"the model in {folder} uses {feature}, which pdray does not support")
    family = config.model_type
    attention_bias = family != "qwen2" and config.attention_bias
    frequencies, amplitude = _rope(config, head_dim)
    return ModelSpec(
        architecture=architecture,
        vocab_size=config.vocab_size,
        context_length=_context_length(config),
        eos_token_ids=_eos_token_ids(config, folder),
        checkpoint_dtype=_HALF_DTYPES.get(config.dtype, "float32"),
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        rms_norm_eps=config.rms_norm_eps,
        qkv_bias=family == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family in ("qwen3", "qwen3_moe"),
        tied_embeddings=config.tie_word_embeddings,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_amplitude=float(amplitude),
        **(_experts(config) if family == "qwen3_moe" else {}),
    )


def _experts(config: Any) -> dict[str, Any]:
    step = config.decoder_sparse_step
    layers = [index for index in range(step - 1, config.num_hidden_layers, step) if index not in config.mlp_only_layers]
    if not (layers and config.num_experts):
        return {}
    if not 1 <= config.num_experts_per_tok <= config.num_experts:
        raise ValueError(f"it routes each token to {config.num_experts_per_tok} of {config.num_experts} experts")
    return {
        "num_experts": config.num_experts,
        "experts_per_token": config.num_experts_per_tok,
        "expert_layers": tuple(layers),
        "expert_size": config.moe_intermediate_size,
        "normalize_routing": config.norm_topk_prob,
    }


def _read_architecture(folder: Path) -> str:
    """Reads the raw file, so that an architecture unknown to transformers is also refused by name."""
    identity = msgspec.json.decode((folder / "config.json").read_bytes(), type=_Identity)
    supported = _ARCHITECTURES.get(identity.model_type)
    name = identity.architectures[0] if identity.architectures else supported or identity.model_type
    if name != supported:
        raise LaunchError(
            f"architecture {quote(name)} (model type {quote(identity.model_type)}) is not supported; "
            f"pdray serves {', '.join(_ARCHITECTURES.values())}"
        )
    return name


def _unsupported_feature(config: Any, head_dim: int) -> str | None:
    rope = config.rope_parameters
    if getattr(config, "quantization_config", None):
        return "quantised weights"
    all_layers_slide = config.model_type == "qwen3_moe" and config.sliding_window
    if all_layers_slide or "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "sliding-window attention"
    if config.hidden_act not in ("silu", "swish"):
        return f"the activation {quote(config.hidden_act)}"
    if rope["rope_type"] not in _ROPE_TYPES:
        return f"RoPE of type {quote(rope['rope_type'])}"
    if rope.get("partial_rotary_factor", 1) != 1 or head_dim % 2:
        return "partial rotary embeddings"
    if config.num_attention_heads % config.num_key_value_heads:
        return "query heads that do not divide evenly among its KV heads"
    return None


def _rope(config: Any, head_dim: int) -> tuple[torch.Tensor, float]:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        return 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)


def _context_length(config: Any) -> int:
    rope = config.rope_parameters
    if rope["rope_type"] == "linear":
        return int(config.max_position_embeddings * rope["factor"])
    if rope["rope_type"] == "yarn" and rope["factor"]:
        return int(rope["original_max_position_embeddings"] * rope["factor"])
    # Dynamic scaling stops here: beyond it the frequencies change with each token, and cached keys go stale.
    return int(config.max_position_embeddings)


def _eos_token_ids(config: Any, folder: Path) -> tuple[int, ...]:
    sources = [config.eos_token_id]
    if (path := folder / "generation_config.json").is_file():
        sources.append(msgspec.json.decode(path.read_bytes(), type=_GenerationConfig).eos_token_id)
    ids = {token for source in sources for token in ([source] if isinstance(source, int) else source or ())}
    return tuple(sorted(token for token in ids if 0 <= token < config.vocab_size))


def _read_tokenizer(folder: Path) -> TokenizerSpec | None:
    if not any((folder / name).is_file() for name in _TOKENIZER_FILES):
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        backend, template = tokenizer.backend_tokenizer, tokenizer.chat_template
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise LaunchError(f"cannot read the tokenizer in {folder}: {error}") from error
    backend.no_truncation()
    backend.no_padding()
    special_tokens = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    return TokenizerSpec(
        backend.to_str(), template.get("default") if isinstance(template, dict) else template, special_tokens
    )
