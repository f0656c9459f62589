"""Reads an adapter as PEFT's `save_pretrained` leaves it."""

import hashlib
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import torch
from torch import Tensor

from pdray.model.adapter import Adapter, place
from pdray.model.checkpoint import has_model, refuse_adapter
from pdray.model.config_file import read_json
from pdray.model.safetensors_file import StoredTensor, open_safetensors
from pdray.protocol.adapter import ADAPTER_FILE, FACTORS, MERGE_IT, AdapterKey, require_supported
from pdray.protocol.digest import RankDigest
from pdray.protocol.errors import WeightUpdateError, quote
from pdray.protocol.weight_layout import WeightLayout, Window

T = TypeVar("T")

_WEIGHTS_FILE = "adapter_model.safetensors"
_KEEPING_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # values of init_lora_weights
_EXPERTS_SINCE = (0, 19)  # earlier versions of PEFT swap the inputs and outputs of fused experts


class _Config(msgspec.Struct):
    r: Annotated[int, msgspec.Meta(ge=1)] = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Annotated[int, msgspec.Meta(ge=1)]] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_parameters: list[str] | None = None
    init_lora_weights: bool | str = True
    peft_version: str | None = None


def read_adapter(folder: Path, layout: WeightLayout) -> tuple[Adapter, RankDigest]:
    if has_model(folder):
        refuse_adapter(folder)
    config, tensors, scales = _read_config(folder, layout), dict[AdapterKey, Tensor](), dict[str, float]()
    if not os.path.isfile(folder / _WEIGHTS_FILE):
        raise WeightUpdateError(f"{folder} has no {_WEIGHTS_FILE}; adapters are read only from safetensors files")
    content = hashlib.blake2b(msgspec.json.encode(config), digest_size=16)
    with open_safetensors(folder / _WEIGHTS_FILE) as file:
        for name, stored in file.tensors.items():
            key = _key_of(name, stored, config, layout)
            tensors[key] = _read(stored)
            content.update(name.encode())
            content.update(tensors[key].view(-1).view(torch.uint8).numpy().data)
            if key.role in ("lora_A", "lora_embedding_A"):
                scales[key.target] = _scale(key.target, stored, config, layout)
        if not tensors:
            raise WeightUpdateError(f"{file.path} holds no tensor; it may have been saved from a sharded model")
        return place(tensors, scales, layout), RankDigest(repr(file.stamp).encode(), content.digest(), 0)


def _read_config(folder: Path, layout: WeightLayout) -> _Config:
    given = read_json(path := folder / ADAPTER_FILE, dict[str, Any])
    require_supported(given, layout.spec)
    try:
        config = msgspec.convert(given, _Config)
    except msgspec.ValidationError as error:
        raise WeightUpdateError(f"cannot read {path}: {error}") from None
    if config.init_lora_weights not in _KEEPING_THE_BASE:
        raise WeightUpdateError(
            f"the adapter has init_lora_weights={quote(config.init_lora_weights)}, which alters the base, and its "
            "folder lacks that base; pass the PEFT model to update_weights, or save it with "
            "path_initial_model_for_weight_conversion"
        )
    return config


def _key_of(name: str, stored: StoredTensor, config: _Config, layout: WeightLayout) -> AdapterKey:
    path = ".".join(part for part in name.removeprefix("base_model.model.").split(".") if part != "base_layer")
    module, _, last = path.removesuffix(".weight").rpartition(".")
    if (role := next((role for role in FACTORS if role == last), None)) is None:
        return AdapterKey(path, "replacement")
    if not module.endswith(".experts") or len(stored.shape) != 2 or layout.shape_of(f"{module}.down_proj") is None:
        return AdapterKey(f"{module}.weight", role)
    if tuple(map(int, re.findall(r"\d{1,9}", config.peft_version or "")[:2])) < _EXPERTS_SINCE:
        raise WeightUpdateError(
            f"the adapter's target_parameters are experts, as PEFT had them before 0.19; {MERGE_IT}"
        )
    # The name does not say which of the module's parameters is meant. PEFT wraps gate_up_proj first, if it is a target.
    is_down = _is_target(f"{module}.down_proj", config) and ".base_layer." not in name
    return AdapterKey(f"{module}.{'down_proj' if is_down else 'gate_up_proj'}", role)


def _is_target(parameter: str, config: _Config) -> bool:
    return any(f".{parameter}".endswith(f".{each}") for each in config.target_parameters or ())


def _read(stored: StoredTensor) -> Tensor:
    if stored.dtype.itemsize == 1 or not stored.shape or not math.prod(stored.shape):
        raise WeightUpdateError(f"tensor {quote(stored.name)} is {stored.dtype_name}, of shape {stored.shape}")
    whole = Window(range(stored.shape[0]), range(math.prod(stored.shape[1:])))
    return stored.read(torch.device("cpu"), whole).view(stored.shape)


def _scale(target: str, first_factor: StoredTensor, config: _Config, layout: WeightLayout) -> float:
    key = target if _is_target(target, config) else target.removesuffix(".weight")
    rank, alpha = _matching(config.rank_pattern, key, config.r), _matching(config.alpha_pattern, key, config.lora_alpha)
    shape = layout.shape_of(target)
    if shape and first_factor.shape[0] != rank * math.prod(shape[:-2]) and len(first_factor.shape) == 2:
        raise WeightUpdateError(
            f"tensor {quote(first_factor.name)} has shape {first_factor.shape}, but {ADAPTER_FILE} gives it rank {rank}"
        )
    return alpha / (math.sqrt(rank) if config.use_rslora else rank)


def _matching(patterns: Mapping[str, T] | None, key: str, default: T) -> T:
    """A pattern is a regular expression for the last parts of a name."""
    try:
        values = (value for each, value in (patterns or {}).items() if re.fullmatch(rf"(?:.*\.)?(?:{each})", key))
        return next(values, default)
    except re.error as error:
        raise WeightUpdateError(f"the adapter's rank_pattern or alpha_pattern cannot be read: {error}") from None
