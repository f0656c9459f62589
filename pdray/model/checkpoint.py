"""A folder of weights, as transformers and trainers save it."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from pdray.model.checksum import row_checksums
from pdray.model.config_file import CONFIG_FILE, read_config, read_json, require_same_model
from pdray.model.fp8 import FP8
from pdray.model.hub import download
from pdray.model.quantizing import quantized_patches
from pdray.model.safetensors_file import SafetensorsFile, StoredTensor, open_safetensors
from pdray.protocol.adapter import ADAPTER_FILE, holds_adapter
from pdray.protocol.arrival import place_arrival
from pdray.protocol.digest import RankDigest
from pdray.protocol.errors import WeightUpdateError, quote
from pdray.protocol.quantization import unpaired_message
from pdray.protocol.weight_layout import EMBEDDING, LM_HEAD, Entry, WeightLayout, Window

_INDEX_FILE = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_OTHER_FORMATS = {
    "pytorch_model*.bin": "a pickle; load it with transformers and call save_pretrained",
    "model_world_size_*.pt": "a shard of FSDP's; merge the shards into a Hugging Face model",
    "*.distcp": "a shard of a distributed checkpoint; convert that to a Hugging Face model",
    "*.gguf": "in GGUF; use the model's original weights",
    "*.safetensors": f"not listed by a {_INDEX_FILE}; the save may be unfinished",
}
_ROWS_AT_ONCE = 4096


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint:
    """A folder's tensors under the model's own names, with their shapes checked."""

    def __init__(self, folder: Path, files: list[SafetensorsFile], layout: WeightLayout) -> None:
        self._folder, self._files, self._layout = folder, files, layout
        self.tensors: dict[str, StoredTensor] = {}
        self.tied_head: StoredTensor | None = None
        self._to_quantize: dict[str, StoredTensor] = {}
        partners: dict[str, str] = {}
        for file in files:  # of two tensors with one name the later counts, as in transformers
            for name, stored in file.tensors.items():
                # A model that was saved without its head has no prefix.
                name = f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name
                arrival = place_arrival(layout, name, stored.shape, stored.dtype_name)
                self.tensors |= {part: stored[index] for part, index in arrival.copied.items()}
                self._to_quantize |= {matrix: stored[index] for matrix, index in arrival.quantized.items()}
                partners |= arrival.partners
                if name == LM_HEAD and layout.spec.tied_embeddings:
                    self.tied_head = stored
        for name, partner in partners.items():
            if partner not in partners or partner in self._to_quantize:
                raise WeightUpdateError(f"in {folder}, {unpaired_message(name, partner)}")
        self.names = {*self.tensors, *(name for matrix in self._to_quantize for name in layout.tensors_of(matrix))}
        # Of two tensors that share their memory, some savers keep only the head.
        if self.tied_head and layout.missing(self.names) == [EMBEDDING]:
            self.tensors[EMBEDDING], self.tied_head = self.tied_head, None
            self.names.add(EMBEDDING)

    def require_complete(self) -> None:
        if missing := self._layout.missing(self.names):
            raise WeightUpdateError(
                f"{self._folder} lacks {len(missing)} of the model's tensors, such as {missing[0]!r}"
            )

    def read(self, target_for: Callable[[Entry], Tensor], device: torch.device) -> Iterator[tuple[Entry, Tensor]]:
        """Fills and checks a target for each entry that the rank holds. What it quantises, it does on `device`."""
        entries = self._layout.entries
        for name, stored in self.tensors.items():
            if entry := entries.get(name):
                stored.read_into(values := target_for(entry), entry.window)
                require_finite(name, values)
                yield entry, values
        for matrix, stored in self._to_quantize.items():
            targets = {name: target_for(entries[name]) for name in self._layout.tensors_of(matrix) if name in entries}
            for name, window, values in quantized_patches(self._layout, matrix, partial(stored.read, device)):
                targets[name][window.within(entries[name].window)] = values.to(targets[name].device)
            for name, values in targets.items():
                require_finite(matrix, values)
                yield entries[name], values

    def digest(self, checksum: str) -> RankDigest:
        files, names = [file.stamp for file in self._files], sorted(self.names)
        return RankDigest(_hash(files), _hash(names), int(checksum, 16))


@contextmanager
def open_checkpoint(folder: Path, layout: WeightLayout) -> Iterator[Checkpoint]:
    """Refuses another model's folder. It raises as it ends if any file of weights has changed meanwhile."""
    refuse_adapter(folder)
    shards = _require_files(folder)
    with ExitStack() as stack:
        files = []
        for shard, names in shards.items():
            files.append(file := stack.enter_context(open_safetensors(folder / shard)))
            if absent := [name for name in names if name not in file.tensors]:
                raise WeightUpdateError(f"{file.path} lacks tensor {quote(absent[0])}, which {_INDEX_FILE} puts there")
        is_tied = layout.spec.tied_embeddings
        if os.path.isfile(folder / CONFIG_FILE):  # an update may be weights alone
            config = read_config(folder)
            require_same_model(config, folder, layout.spec)
            is_tied = bool(config.tie_word_embeddings)
        # With both tensors at hand, they decide, whatever the config says.
        if is_tied != layout.spec.tied_embeddings and not any(LM_HEAD in file.tensors for file in files):
            raise WeightUpdateError(
                f"tie_word_embeddings is {is_tied} in {folder} but {not is_tied} in the engine, "
                f"and the folder has no {LM_HEAD!r}"
            )
        yield Checkpoint(folder, files, layout)


def refuse_adapter(folder: Path) -> None:
    if holds_adapter(folder):
        raise WeightUpdateError(
            f"{folder} holds a PEFT adapter ({ADAPTER_FILE}), where a model alone is needed. Launch its base, and send "
            "the adapter in a folder of its own with update_weights_from_disk; or save what merge_and_unload() returns"
        )


def has_model(folder: Path) -> bool:
    return any(os.path.isfile(folder / file) for file in (_SINGLE_FILE, _INDEX_FILE))


def download_weights(model: str, commit: str, token: str | None = None) -> Path:
    """The folder with the config and the weights of a model on the Hub."""
    folder = download(model, commit, [CONFIG_FILE], token, optional=[_SINGLE_FILE, _INDEX_FILE])
    return download(model, commit, [CONFIG_FILE, *_shards(folder)], token)


def is_complete(folder: Path) -> bool:
    """A snapshot's folder exists as soon as any of its files has been downloaded."""
    return all(os.path.isfile(folder / file) for file in _shards(folder))


def read_row_checksums(matrix: StoredTensor, rows: range, dtype: torch.dtype) -> Tensor:
    """Those of the values once they are cast."""
    sums = []
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        window = Window(rows[first : first + _ROWS_AT_ONCE], range(matrix.shape[1]))
        matrix.read_into(values := torch.empty(len(window.rows), len(window.columns), dtype=dtype), window)
        sums.append(row_checksums(values))
    return torch.cat(sums)


def is_finite(tensor: Tensor) -> bool:
    if tensor.dtype == FP8:  # it has no infinity, and its two NaNs are the largest signed and unsigned bytes
        return bool(tensor.view(torch.int8).max() < 127 and tensor.view(torch.uint8).max() < 255)
    # A sum is the quickest pass that shows a NaN or an infinity, but it may overflow, which the extremes cannot.
    return bool(tensor.sum().isfinite() or torch.stack(tensor.aminmax()).isfinite().all())


def require_finite(name: str, tensor: Tensor) -> None:
    if not is_finite(tensor):
        raise WeightUpdateError(f"tensor {name!r} has values that are not finite in {tensor.dtype}")


def _shards(folder: Path) -> dict[str, list[str]]:
    """The files of a checkpoint, each with the tensors that its index expects there."""
    index = folder / _INDEX_FILE
    # Saving one file over a sharded checkpoint can leave the index behind. transformers ignores it too.
    if os.path.isfile(folder / _SINGLE_FILE) or not os.path.isfile(index):
        return {_SINGLE_FILE: []}
    files = read_json(index, _Index).weight_map
    shards: dict[str, list[str]] = {file: [] for file in sorted(set(files.values()))}
    for name, file in files.items():
        shards[file].append(name)
    return shards


def _require_files(folder: Path) -> dict[str, list[str]]:
    """Only plain files count, as opening a pipe would wait for ever."""
    if not os.path.isdir(folder):
        raise WeightUpdateError(f"there is no checkpoint folder {quote(str(folder))}")
    if not os.access(folder, os.X_OK):
        raise WeightUpdateError(f"cannot read {folder}: permission denied")
    shards = _shards(folder)
    for file in shards:
        if not os.path.isfile(folder / file):
            others = _OTHER_FORMATS if file == _SINGLE_FILE else {}
            found = [f". {path.name} is {what}" for pattern, what in others.items() for path in folder.glob(pattern)]
            raise WeightUpdateError(
                f"{folder} has no {file}; weights are read only from safetensors files{found[0] if found else ''}"
            )
    return shards


def _hash(value: object) -> bytes:
    return hashlib.blake2b(msgspec.json.encode(value), digest_size=16).digest()
