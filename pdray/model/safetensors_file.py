"""Reads a safetensors file that another process may overwrite at any time.

The safetensors library maps its files, and a mapped file that is cut short kills its reader with SIGBUS.
"""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from pdray.protocol.errors import WeightUpdateError, quote
from pdray.protocol.json_items import with_few_items
from pdray.protocol.weight_layout import Index, Shape, Window

_FLOAT_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_PIECE_BYTES = 8 << 20
_CLOCK_TICK = 0.01  # seconds; two writes within one tick can leave a file with the same times

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=32)]
    data_offsets: tuple[_Count, _Count]


@dataclass(frozen=True)
class StoredTensor:
    file: "SafetensorsFile"
    name: str
    type_name: str
    shape: Shape
    offset: int

    @property
    def dtype(self) -> torch.dtype:
        if self.type_name not in _FLOAT_TYPES:
            raise WeightUpdateError(f"tensor {self.name!r} is {quote(self.type_name)}, not a floating-point type")
        return _FLOAT_TYPES[self.type_name]

    @property
    def dtype_name(self) -> str:
        """Any type has one, as a tensor of no use here may be of any type."""
        return str(_FLOAT_TYPES.get(self.type_name, self.type_name)).removeprefix("torch.")

    def __getitem__(self, index: Index) -> "StoredTensor":
        """Takes one of the layout's indices, all of which pick adjacent values."""
        if not index:
            return self
        part = torch.empty(self.shape, device="meta")[index]
        offset = self.offset + int(part.storage_offset()) * self.dtype.itemsize
        return replace(self, shape=tuple(part.shape), offset=offset)

    def read(self, device: torch.device, window: Window) -> Tensor:
        self.read_into(values := torch.empty(*map(len, window), dtype=self.dtype, device=device), window)
        return values

    def read_into(self, target: Tensor, window: Window) -> None:
        """Fills a contiguous tensor of any type and device, a piece at a time."""
        width, (rows, columns) = math.prod(self.shape[1:]), window
        row_bytes = width * self.dtype.itemsize
        step = min(len(rows), max(1, _PIECE_BYTES // row_bytes))
        direct = target.is_cpu and target.dtype == self.dtype and len(columns) == width
        bounce = torch.empty(0 if direct else step, width, dtype=self.dtype)
        pieces = torch.split(target.view(len(rows), len(columns)), step)
        for first, piece in zip(rows[::step], pieces, strict=True):
            stored = piece if direct else bounce[: len(piece)]
            self.file.read_into(stored.view(-1).view(torch.uint8).numpy().data, self.offset + first * row_bytes)
            if not direct:
                piece.copy_(stored[:, columns.start : columns.stop])


class SafetensorsFile:
    """What is read from it may be torn, and can be trusted only once `open_safetensors` has ended without error."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self._descriptor = path, descriptor
        status = os.fstat(descriptor)
        self.stamp = _stamp(status)
        if 0 < (age := time.time() - status.st_ctime) < _CLOCK_TICK:
            time.sleep(_CLOCK_TICK - age)
        self.tensors = self._read_header(status.st_size)

    def read_into(self, target: memoryview, offset: int) -> None:
        while target:
            try:
                count = os.preadv(self._descriptor, [target], offset)
            except OSError as error:
                raise WeightUpdateError(f"cannot read {self.path}: {error}") from error
            if not count:
                raise WeightUpdateError(f"cannot read {self.path}: it ends too soon")
            target, offset = target[count:], offset + count

    def require_unchanged(self) -> None:
        if _stamp(self.path.stat()) != self.stamp:
            raise WeightUpdateError(
                f"{self.path} changed while it was being read; finish saving it first, in a folder of its own"
            )

    def _read(self, offset: int, count: int) -> bytearray:
        content = bytearray(count)
        self.read_into(memoryview(content), offset)
        return content

    def _read_header(self, file_bytes: int) -> dict[str, StoredTensor]:
        header_bytes = int.from_bytes(self._read(0, 8), "little")
        if header_bytes > min(_MAX_HEADER_BYTES, file_bytes):
            raise OSError("it has no safetensors header; it may be half written, or a Git LFS pointer")
        header = msgspec.json.decode(with_few_items(self._read(8, header_bytes), self.path), type=dict[str, Any])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _HeaderEntry])
        tensors, start, end = {}, 8 + header_bytes, 0
        for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
            first, last = entry.data_offsets
            dtype = _FLOAT_TYPES.get(entry.dtype)
            if first != end or last < first or (dtype and last - first != math.prod(entry.shape) * dtype.itemsize):
                raise OSError(f"its header misplaces tensor {quote(name)}")
            tensors[name], end = StoredTensor(self, name, entry.dtype, entry.shape, start + first), last
        if start + end != file_bytes:
            raise OSError(f"it has {file_bytes:,} bytes but its header gives {start + end:,}; it may be half written")
        return tensors


@contextmanager
def open_safetensors(path: Path) -> Iterator[SafetensorsFile]:
    try:
        with open(path, "rb", buffering=0) as opened:
            file = SafetensorsFile(path, opened.fileno())
            try:
                yield file
            finally:  # also after an error, which a change would explain
                file.require_unchanged()
    except (OSError, UnicodeDecodeError, RecursionError, msgspec.DecodeError) as error:
        raise WeightUpdateError(f"cannot read {path}: {error}") from error


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
