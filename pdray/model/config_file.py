"""Reads what decides a model's results from its config.json, as transformers does but without importing it.

Every node reads this file in every update from disk, and versions of transformers spell the same config differently.
"""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from pdray.model.families.base import FamilyConfig
from pdray.model.families.registry import FAMILIES
from pdray.model.quantization_config import unsupported_quantization
from pdray.protocol.errors import WeightUpdateError, quote
from pdray.protocol.json_items import with_few_items
from pdray.protocol.model_spec import ModelSpec

T = TypeVar("T")

CONFIG_FILE = "config.json"

_MAX_JSON_BYTES = 64 << 20
_CLASS_ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "Model", "TextModel")
_UNSUPPORTED = {
    "per_layer_config": "layers that differ from each other",
    "transformers_weights": "weights under another file name",
    "configuration_files": "a config under another file name",
}


class _EndTokens(Struct):
    eos_token_id: int | list[int] | None = None


def read_config(folder: Path) -> FamilyConfig:
    """Refuses a model that pdray would not compute as transformers does."""
    path = folder / CONFIG_FILE
    given = read_json(path, dict[str, Any])
    family = _find_family(given.get("model_type"), given.get("architectures"))
    if given["model_type"] != family.MODEL_TYPES[0]:
        given = _text_config(given)
    try:
        config = msgspec.convert(given, family)
    except msgspec.ValidationError as error:
        raise WeightUpdateError(f"cannot read {path}: {error}") from None
    named = [f"{feature} ({key})" for key, feature in _UNSUPPORTED.items() if given.get(key)]
    method = unsupported_quantization(config.quantization_config) if config.quantization_config else None
    if feature := named[0] if named else method or config.unsupported_feature():
        raise WeightUpdateError(f"the model in {folder} uses {feature}, which pdray does not support")
    return config


def end_tokens(config: FamilyConfig, folder: Path) -> set[int]:
    """`config` has only the inner level of a nested file, whereas trainers put their end token in the outer."""
    paths = folder / CONFIG_FILE, folder / "generation_config.json"
    sources = [config.eos_token_id, *(read_json(path, _EndTokens).eos_token_id for path in paths if path.is_file())]
    ids = {token for source in sources for token in ([source] if isinstance(source, int) else source or ())}
    return {token for token in ids if 0 <= token < config.vocab_size}


def config_fields(config: FamilyConfig) -> tuple[tuple[str, str], ...]:
    return tuple((name, repr(value)) for name, value in config.decisive_fields().items())


def require_same_model(config: FamilyConfig, folder: Path, spec: ModelSpec) -> None:
    fields = dict(config_fields(config))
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


def _find_family(model_type: object, architectures: object) -> type[FamilyConfig]:
    name = architectures[0] if isinstance(architectures, list) and architectures else None
    for family in FAMILIES:
        # FSDP2 renames the class that it wraps, and a model that was saved without its head may have a tied one.
        accepted = [f"{family.CLASS_PREFIX}{ending}".lower() for ending in _CLASS_ENDINGS]
        if model_type in family.MODEL_TYPES and (name is None or str(name).removeprefix("FSDP").lower() in accepted):
            return family
    raise WeightUpdateError(
        f"architecture {quote(name or model_type)} (model_type {quote(model_type)}) is not supported; "
        f"pdray serves {', '.join(f'{family.CLASS_PREFIX}ForCausalLM' for family in FAMILIES)}"
    )


def _text_config(whole: dict[str, Any]) -> dict[str, Any]:
    """Of a model that also reads images. What concerns the files may stand at either level."""
    text = whole["text_config"] if isinstance(whole.get("text_config"), dict) else {}
    keys = ["model_type", "dtype", "torch_dtype", "tie_word_embeddings", "quantization_config", *_UNSUPPORTED]
    return text | {key: whole[key] for key in keys if whole.get(key)}
