"""A checked copy of new weights that waits beside those being served."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import torch
from torch import Tensor

from pdray.model.checkpoint import is_finite, open_checkpoint, read_row_checksums, require_finite
from pdray.model.checksum import checksum
from pdray.model.pinned import copy_pinned, pinned_in_pieces
from pdray.model.weight_buffer import view_of
from pdray.protocol.digest import RankDigest
from pdray.protocol.geometry import Device, DType
from pdray.protocol.weight_layout import EMBEDDING, Entry, Extent, WeightLayout


class Staging:
    """One flat buffer in the layout's order. It may be built and filled on any one thread while steps run."""

    def __init__(
        self,
        layout: WeightLayout,
        dtype: DType,
        device: Device,
        room_on_device: bool = True,
        buffer: Tensor | None = None,
    ) -> None:
        self._layout, self._dtype = layout, dtype
        self.names: set[str] = set()  # with those of experts that other ranks hold
        self.tied_head: Tensor | None = None  # has no room here, so only the checksums of this rank's rows are kept
        if buffer is None and device == "cuda":
            buffer = _allocate_for_gpu(layout.num_bytes(dtype), room_on_device)
        self.relocate(torch.empty(layout.num_bytes(dtype), dtype=torch.uint8) if buffer is None else buffer, device)

    def relocate(self, buffer: Tensor, device: Device) -> None:
        """`buffer` holds what has been staged, and `device` is the one on which to check more."""
        self.buffer, self.device = buffer, torch.device(device)
        self.own_stream: AbstractContextManager[None] = nullcontext()
        if device == "cuda":
            self.own_stream = torch.cuda.stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]

    def view(self, extent: Extent) -> Tensor:
        return view_of(self.buffer, self._layout, self._dtype, extent)

    def export(self, names: Iterable[str]) -> Iterator[tuple[Entry, Tensor]]:
        """What is held of these tensors, each as a matrix, whether or not it has been checked."""
        may_be_pinned = self.device.type == "cuda" and self.buffer.is_cpu  # in pieces, which no upload may span
        for entry in filter(None, map(self._layout.entries.get, names)):
            values = self.view(entry).view(entry.shape[0], -1)
            yield entry, values.clone() if may_be_pinned else values

    def fill(self, entry: Entry, runs: Iterable[tuple[slice, Tensor]]) -> None:
        """Writes runs of an entry's rows, which are computed on this buffer's own stream."""
        target = self.view(entry).view(entry.shape[0], -1)
        with self.own_stream:
            for rows, values in runs:
                copy_pinned(target[rows], values.contiguous())
            if self.device.type == "cuda":
                torch.cuda.current_stream().synchronize()

    def clear(self) -> None:
        self.names.clear()
        self.tied_head = None

    def read_checkpoint(self, folder: str | Path) -> RankDigest:
        """If it fails, nothing that it may have written counts as staged."""
        with self.own_stream, open_checkpoint(Path(folder), self._layout) as checkpoint:
            self.names -= checkpoint.names
            digest = checkpoint.digest(checksum(self._layout, checkpoint.read(self.view, self.device), self.device))
            if checkpoint.tied_head:
                rows = self._layout.entries[EMBEDDING].window.rows
                self.tied_head = read_row_checksums(checkpoint.tied_head, rows, getattr(torch, self._dtype))
        self.names |= checkpoint.names
        return digest

    def accept(self, names: Iterable[str], tied_head: bytes | None = None) -> None:
        """Marks tensors that have been written into the buffer as staged, if all that is held of them is finite."""
        written = {part for name in names for part in self._layout.expand(name)}
        # These writes replaced whatever was staged under the same names before.
        self.names -= written
        with self.own_stream:
            self._require_finite(written)
        self.names |= written
        if tied_head is not None:
            rows = self._layout.entries[EMBEDDING].window.rows
            places, terms = torch.frombuffer(bytearray(tied_head), dtype=torch.int64).view(-1, 2).T
            sums = terms.new_zeros(self._layout.shapes[EMBEDDING][0]).index_add_(0, places, terms)
            self.tied_head = sums[rows.start : rows.stop]

    def _require_finite(self, names: set[str]) -> None:
        """In as few passes as it can. A long one that fails is divided, as it may only have met a gap's old bytes."""
        layout = self._layout
        if names >= layout.entries.keys() and all(is_finite(self.view(region)) for region in layout.regions):
            return
        for parameter in layout.parameters.values():
            parts = [part for part in parameter.parts if part.name in names]
            if len(parts) < len(parameter.parts) or not is_finite(self.view(parameter)):
                for part in parts:
                    require_finite(part.name, self.view(part))


def _allocate_for_gpu(num_bytes: int, room_on_device: bool) -> Tensor:
    if room_on_device:
        # That room may be in fragments, or still hold a buffer that a lost writer can reach.
        with suppress(torch.OutOfMemoryError):
            buffer = torch.empty(num_bytes, dtype=torch.uint8, device="cuda")
            # The block may come from a step that is still queued, and will be written from outside that stream.
            torch.cuda.current_stream().synchronize()
            return buffer
    return pinned_in_pieces(num_bytes, torch.uint8)
