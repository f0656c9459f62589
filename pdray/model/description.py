"""Turns a model's name into plain data, so that no node has to import transformers."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pdray.model.checkpoint import download_weights, open_checkpoint, read_row_checksums, refuse_adapter
from pdray.model.config_file import CONFIG_FILE, config_fields, end_tokens, read_config
from pdray.model.families.base import FamilyConfig
from pdray.model.hub import download
from pdray.model.quantization_config import fp8_parameters
from pdray.model.tokenizer_files import TOKENIZER_FILES, read_tokenizer
from pdray.protocol.adapter import ADAPTER_FILE
from pdray.protocol.deployment import TokenizerSpec
from pdray.protocol.errors import LaunchError, SettingsError, WeightUpdateError, quote
from pdray.protocol.geometry import DType
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.weight_layout import EMBEDDING, WeightLayout

_HALF_DTYPES: dict[torch.dtype, DType] = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


@dataclass(frozen=True)
class Description:
    folder: Path
    spec: ModelSpec
    tokenizer: TokenizerSpec | None
    commit: str | None  # of a model on the Hub


def describe(
    model: str,
    revision: str | None = None,
    context_length: int | None = None,
    quantization: str | None = None,
    *,
    has_weights: bool = True,
) -> Description:
    """Describes a folder or a Hub model. One whose config cannot be served is refused before its weights download."""
    folder, commit = _find_metadata(model, revision)
    try:
        refuse_adapter(folder)
        config = read_config(folder)
        spec = read_spec(folder, context_length, quantization)
        tokenizer, end_token = read_tokenizer(folder, config.model_type)
        if end_token is not None and end_token < spec.vocab_size:  # tuning for chat often changes only this one
            spec = replace(spec, eos_token_ids=tuple(sorted({*spec.eos_token_ids, end_token})))
        if not has_weights:
            return Description(folder, spec, tokenizer, commit)
        if commit:
            download_weights(model, commit)
        return Description(folder, _as_stored(spec, config, folder), tokenizer, commit)
    except WeightUpdateError as error:
        raise LaunchError(str(error)) from error


def read_spec(folder: Path, context_length: int | None = None, quantization: str | None = None) -> ModelSpec:
    """The model as its config alone gives it."""
    try:
        config = read_config(folder)
        reference: Any = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        frequencies, amplitude = _rope(config, reference)
        longest, eos_token_ids = _context_length(config), end_tokens(config, folder)
    except WeightUpdateError as error:
        raise LaunchError(str(error)) from error
    except Exception as error:  # transformers has no one type for a bad config
        raise LaunchError(f"cannot read {folder / CONFIG_FILE}: {error}") from error
    if context_length is not None and context_length > longest:
        raise SettingsError(
            f"context_length cannot be {context_length:,}, as the model takes {longest:,} tokens; "
            "lower it, or extend the model by rope_scaling in its config"
        )
    spec = ModelSpec(
        architecture=f"{config.CLASS_PREFIX}ForCausalLM",
        vocab_size=config.vocab_size,
        context_length=context_length or longest,
        eos_token_ids=tuple(sorted(eos_token_ids)),
        checkpoint_dtype=_HALF_DTYPES.get(reference.dtype or reference.get_text_config().dtype, "float32"),
        hidden_size=config.hidden_size,
        blocks=config.blocks,
        rms_norm_eps=config.rms_norm_eps,
        norm_offset=config.NORM_OFFSET,
        tied_embeddings=bool(config.tie_word_embeddings),
        rope_frequencies=tuple(frequencies.tolist()),
        rope_amplitude=float(amplitude),
        config_fields=config_fields(config),
        other_prefixes=config.OTHER_PREFIXES,
        skipped_prefixes=config.SKIPPED_PREFIXES,
    )
    if quantization or config.quantization_config:
        return replace(spec, fp8_parameters=fp8_parameters(spec, config.quantization_config or {}))
    return spec


def _find_metadata(model: str, revision: str | None) -> tuple[Path, str | None]:
    if os.path.isdir(folder := os.path.expanduser(model)):
        if revision is not None:
            raise SettingsError(f"revision is for a model on the Hugging Face Hub, but {quote(model)} is a folder")
        return Path(folder).resolve(), None
    snapshot = download(model, revision, [CONFIG_FILE])
    download(model, snapshot.name, [CONFIG_FILE], optional=[ADAPTER_FILE, "generation_config.json", *TOKENIZER_FILES])
    return snapshot, snapshot.name


def _rope(config: FamilyConfig, reference: Any) -> tuple[torch.Tensor, float]:
    rope = config.rope
    if rope["rope_type"] == "default":
        return 1 / rope["rope_theta"] ** (torch.arange(0, config.rotary_size, 2) / config.rotary_size), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](reference.get_text_config())


def _context_length(config: FamilyConfig) -> int:
    rope = config.rope
    if rope["rope_type"] == "linear":
        return int(config.max_position_embeddings * rope["factor"])
    if rope["rope_type"] == "yarn" and rope["factor"]:
        return int(rope["original_max_position_embeddings"] * rope["factor"])
    # Dynamic scaling stops here: beyond it the frequencies change with each token, and cached keys go stale.
    return config.max_position_embeddings


def _as_stored(spec: ModelSpec, config: FamilyConfig, folder: Path) -> ModelSpec:
    """As in transformers, the tensors decide a type that the config leaves open, and a head that differs is untied."""
    with open_checkpoint(folder, WeightLayout(spec)) as checkpoint:
        checkpoint.require_complete()
        embedding, head = checkpoint.tensors[EMBEDDING], checkpoint.tied_head
        if not (config.dtype or config.torch_dtype):
            spec = replace(spec, checkpoint_dtype=_HALF_DTYPES.get(embedding.dtype, "float32"))
        if head is not None:
            sums = [read_row_checksums(stored, range(spec.vocab_size), torch.float32) for stored in (embedding, head)]
            spec = replace(spec, tied_embeddings=torch.equal(*sums))
    return spec
