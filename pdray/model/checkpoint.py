"""Access to safetensors checkpoints, in a folder or on the Hub."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm.auto import tqdm

from pdray.protocol.errors import LaunchError, WeightUpdateError, quote
from pdray.protocol.weight_layout import WeightLayout

_INDEX_FILE = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_METADATA_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _DownloadBar(tqdm):  # type: ignore[type-arg]
    """Shows only on a terminal, and not for files that are in the cache."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(disable=None, delay=1)
        super().__init__(*args, **kwargs)


def find_metadata(model: str) -> Path:
    """The folder with the model's config and tokenizer. No weights are downloaded."""
    return Path(model).resolve() if Path(model).is_dir() else _download(model, _METADATA_FILES)


def find_checkpoint(model: str) -> Path:
    """The folder with the model's config, tokenizer and weights."""
    folder = find_metadata(model)
    try:
        if not Path(model).is_dir():
            folder = _download(model, _METADATA_FILES + list(_shards(folder)))
        _require_files(folder)
    except WeightUpdateError as error:
        raise LaunchError(str(error)) from error
    return folder


def read_tensors(folder: Path, layout: WeightLayout) -> Iterator[tuple[str, Tensor | None]]:
    """The name of each tensor that the model uses, with what this rank holds of it. Shapes and kinds are checked.

    The values are views of a mapped file, so the rest of it is not read.
    """
    _require_files(folder)
    for file, names in _shards(folder).items():
        for name, tensor in _read_shard(folder / file, names):
            parts = layout.locate(name, tensor.shape)
            if parts and not tensor.is_floating_point():
                raise WeightUpdateError(f"tensor {name!r} is {tensor.dtype}, not a floating-point type")
            for part, index in parts.items():
                if entry := layout.entries.get(part):
                    yield part, tensor[index][entry.window.within(layout.whole(part))[: len(entry.shape)]]
                else:
                    yield part, None


def is_finite(tensor: Tensor) -> bool:
    # A sum is the quickest pass that shows a NaN or an infinity, but it may overflow, which the extremes cannot.
    return bool(tensor.sum().isfinite() or torch.stack(tensor.aminmax()).isfinite().all())


def require_finite(name: str, tensor: Tensor) -> None:
    if not is_finite(tensor):
        raise WeightUpdateError(f"tensor {name!r} has values that are not finite in {tensor.dtype}")


def _download(model: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, tqdm_class=_DownloadBar))
    except Exception as error:  # the Hub's client raises from several unrelated hierarchies
        reason = str(error).strip().partition("\n")[0]
        raise LaunchError(
            f"model {quote(model)} is not a folder, and cannot be had from the Hugging Face Hub: {reason}"
        ) from error


def _shards(folder: Path) -> dict[str, list[str] | None]:
    """The files of a checkpoint, each with the tensors to take from it, or None for all."""
    index = folder / _INDEX_FILE
    # Saving one file over a sharded checkpoint can leave the index behind. transformers ignores it too.
    if (folder / _SINGLE_FILE).is_file() or not index.is_file():
        return {_SINGLE_FILE: None}
    try:
        files = msgspec.json.decode(index.read_bytes(), type=_Index).weight_map
    except (OSError, msgspec.DecodeError) as error:
        raise WeightUpdateError(f"cannot read {index}: {error}") from error
    return {file: [name for name in files if files[name] == file] for file in sorted(set(files.values()))}


def _require_files(folder: Path) -> None:
    if not folder.is_dir():
        raise WeightUpdateError(f"there is no checkpoint folder {quote(str(folder))}")
    for file in _shards(folder):
        if not (folder / file).is_file():
            raise WeightUpdateError(f"{folder} has no {file}; weights are read only from safetensors files")


def _read_shard(path: Path, names: list[str] | None) -> Iterator[tuple[str, Tensor]]:
    try:
        with safe_open(path, framework="pt") as shard:
            for name in names or shard.keys():
                yield name, shard.get_tensor(name)
    except (OSError, SafetensorError) as error:
        raise WeightUpdateError(f"cannot read {path}: {error}") from error
