"""Access to safetensors checkpoints, in a folder or on the Hub."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from tqdm.auto import tqdm

from pdray.model.safetensors_file import SafetensorsFile, StoredTensor, open_safetensors
from pdray.protocol.digest import RankDigest
from pdray.protocol.errors import LaunchError, WeightUpdateError, quote
from pdray.protocol.weight_layout import EMBEDDING, LM_HEAD, WeightLayout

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


class Checkpoint:
    """A folder's tensors under the model's own names, with their shapes checked."""

    def __init__(self, files: list[SafetensorsFile], layout: WeightLayout) -> None:
        self._files = files
        self.tensors: dict[str, StoredTensor] = {}
        self.tied_head: StoredTensor | None = None
        for file in files:  # of two tensors with one name the later counts, as in transformers
            for name, stored in file.tensors.items():
                # A model that was saved without its head has no prefix.
                name = f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name
                self.tensors |= {part: stored[index] for part, index in layout.locate(name, stored.shape).items()}
                if name == LM_HEAD and layout.spec.tied_embeddings:
                    self.tied_head = stored
        # Of two tensors that share their memory, some savers keep only the head.
        if self.tied_head and layout.missing(self.tensors) == [EMBEDDING]:
            self.tensors[EMBEDDING], self.tied_head = self.tied_head, None

    def digest(self, checksum: str) -> RankDigest:
        files, names = [file.stamp for file in self._files], sorted(self.tensors)
        return RankDigest(_hash(files), _hash(names), int(checksum, 16))


@contextmanager
def open_checkpoint(folder: Path, layout: WeightLayout) -> Iterator[Checkpoint]:
    """Raises as it ends if any file has changed meanwhile."""
    _require_files(folder)
    with ExitStack() as stack:
        files = []
        for shard, names in _shards(folder).items():
            files.append(file := stack.enter_context(open_safetensors(folder / shard)))
            if absent := [name for name in names if name not in file.tensors]:
                raise WeightUpdateError(f"{file.path} lacks tensor {quote(absent[0])}, which {_INDEX_FILE} puts there")
        yield Checkpoint(files, layout)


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


def _shards(folder: Path) -> dict[str, list[str]]:
    """The files of a checkpoint, each with the tensors that its index expects there."""
    index = folder / _INDEX_FILE
    # Saving one file over a sharded checkpoint can leave the index behind. transformers ignores it too.
    if (folder / _SINGLE_FILE).is_file() or not index.is_file():
        return {_SINGLE_FILE: []}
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


def _hash(value: object) -> bytes:
    return hashlib.blake2b(msgspec.json.encode(value), digest_size=16).digest()
