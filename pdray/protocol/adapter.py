"""The terms in which a LoRA adapter reaches the nodes, and the options of PEFT's that it may have."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from pdray.protocol.errors import WeightUpdateError, quote
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.parameters import Shape

Role = Literal["lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "replacement"]
FACTORS: tuple[Role, ...] = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")

ADAPTER_FILE = "adapter_config.json"
MERGE_IT = "merge the adapter with merge_and_unload(), and send that model"

BaseSums = dict[str, int]
"""A checksum of each tensor of a base, or the terms of them that one rank has."""

# Any other option must be off, so one that a later PEFT adds is refused rather than ignored.
_HONOURED_TEXT = """
    peft_type r lora_alpha use_rslora rank_pattern alpha_pattern target_modules target_parameters exclude_modules
    layers_to_transform layers_pattern modules_to_save bias ensure_weight_tying modules_to_tie target_modules_to_tie
    task_type auto_mapping peft_version base_model_name_or_path revision inference_mode lora_dropout fan_in_fan_out
    megatron_core qalora_group_size runtime_config init_lora_weights loftq_config eva_config corda_config astra_config
    lora_ga_config
"""
_HONOURED = frozenset(_HONOURED_TEXT.split())


class AdapterKey(NamedTuple):
    """One of an adapter's tensors."""

    target: str  # the model's tensor that it changes
    role: Role


class AdapterPiece(NamedTuple):
    """Adjacent values of one of a trainer's adapter tensors."""

    key: AdapterKey
    shape: Shape  # of the whole
    spans: tuple[range, ...]
    dtype: str
    data: Any  # an array of bytes


class AdapterPart(NamedTuple):
    """What one of a trainer's ranks holds of an adapter."""

    pieces: list[AdapterPiece]
    scales: dict[str, float]  # by target


class AdapterShare(NamedTuple):
    """Where an `AdapterPart` waits, in the object store of its trainer's host."""

    call: str  # the shares of one call make an adapter
    reference: Any


def holds_adapter(folder: str | os.PathLike[str]) -> bool:
    return os.path.isfile(os.path.join(folder, ADAPTER_FILE))


def require_supported(config: Mapping[str, Any], spec: ModelSpec) -> None:
    """`config` has the fields of a `PeftConfig`."""
    if (kind := config.get("peft_type")) != "LORA":
        named = quote(getattr(kind, "value", kind))
        raise WeightUpdateError(f"the adapter's peft_type is {named}, but pdray applies only 'LORA'; {MERGE_IT}")
    for option, value in config.items():
        if value and option not in _HONOURED and (option == "_custom_modules" or not option.startswith("_")):
            raise WeightUpdateError(f"the adapter has the option {quote(option)}, which pdray lacks; {MERGE_IT}")
    if spec.quantization:
        raise WeightUpdateError(f"this engine holds its weights in FP8, which would round an adapter away; {MERGE_IT}")


def add_sums(terms: Iterable[BaseSums]) -> BaseSums:
    sums: BaseSums = {}
    for own in terms:
        sums |= {name: (sums.get(name, 0) + term) % 2**64 for name, term in own.items()}
    return sums
