"""The weights that a runner serves, in storage that never moves."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from pdray.model.checkpoint import Checkpoint, open_checkpoint
from pdray.model.checksum import checksum, row_checksums
from pdray.model.fp8 import Fp8Matrix
from pdray.model.linear import can_pack, pack
from pdray.model.pinned import copy_pinned
from pdray.model.staging import Staging
from pdray.model.weight_buffer import WeightTensors, view_of
from pdray.protocol.digest import RankDigest
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.geometry import DType
from pdray.protocol.quantization import FP8_BLOCK
from pdray.protocol.weight_layout import EMBEDDING, LM_HEAD, Blocks, Entry, Extent, Parameter, WeightLayout


class Weights:
    """`tensors` holds the layout's parameters by name, and a head even if that is tied. All start at 0.

    They lie in `buffer` as they do in a staging buffer, except for those that are packed for a CPU.
    """

    def __init__(self, layout: WeightLayout, dtype: torch.dtype, device: torch.device, room_to_stage: bool) -> None:
        self.layout = layout
        self.room_to_stage = room_to_stage  # the device's memory was divided to leave room for a second copy
        self._dtype = cast(DType, str(dtype).removeprefix("torch."))
        self._device = device
        packs = can_pack(dtype, device)
        # The room of a packed matrix is never touched, and so takes no memory.
        self.buffer = torch.empty(layout.num_bytes(self._dtype), dtype=torch.uint8, device=device)
        self.tensors = WeightTensors()
        for name, parameter in layout.parameters.items():
            values = self._view(parameter)
            is_packed = packs and parameter.dtype is None and values.ndim == 2 and name != EMBEDDING
            self.tensors[name] = pack(torch.zeros_like(values)) if is_packed else values.zero_()
        self.tensors.in_fp8 = {name: self._in_fp8(name, blocks) for name, blocks in layout.blocks.items()}
        # Rows cannot be looked up in a packed matrix, so a tied head that is packed has to be a copy.
        self._head_is_copy = packs and LM_HEAD not in self.tensors
        embedding = self.tensors[EMBEDDING]
        self.tensors.setdefault(LM_HEAD, pack(embedding) if self._head_is_copy else embedding)

    def load(self, folder: Path, on_progress: Callable[[float], None]) -> RankDigest:
        """Reads a whole checkpoint straight into place. A failure leaves weights that must not be served."""
        with open_checkpoint(folder, self.layout) as checkpoint:
            checkpoint.require_complete()
            digest = checkpoint.digest(checksum(self.layout, self._load(checkpoint, on_progress), self._device))
        self._synchronize()
        return digest

    def require_tied(self, staging: Staging) -> None:
        """Refuses a staged head that differs from the embedding that would serve in its place."""
        if staging.tied_head is None:
            return
        entry = self.layout.entries[EMBEDDING]
        embedding = staging.view(entry) if EMBEDDING in staging.names else self.tensors[EMBEDDING]
        if not torch.equal(row_checksums(embedding), staging.tied_head):
            raise WeightUpdateError(
                f"{LM_HEAD!r} differs from {EMBEDDING!r}, but this engine's model ties them (tie_word_embeddings); "
                "tie them in the trainer too, or launch from a checkpoint in which they are untied"
            )

    def commit(self, staging: Staging) -> None:
        """Copies in whatever has been staged, and leaves the other tensors as they are."""
        for parameter in self.layout.parameters.values():
            staged = [part for part in parameter.parts if part.name in staging.names]
            for piece in [parameter] if len(staged) == len(parameter.parts) else staged:
                self._write(parameter, piece, staging.view(piece))
        self._synchronize()

    def export(self) -> Iterator[tuple[Entry, Tensor]]:
        """Each entry with its values, as a matrix. They may be the live storage: only read."""
        for name, parameter in self.layout.parameters.items():
            runs = torch.split(self.tensors[name].to_dense().view(-1), [part.numel for part in parameter.parts])
            for part, values in zip(parameter.parts, runs, strict=True):
                yield part, values.view(part.shape[0], -1)

    def checksum(self) -> str:
        return checksum(self.layout, self.export(), self._device)

    def _load(self, checkpoint: Checkpoint, on_progress: Callable[[float], None]) -> Iterator[tuple[Entry, Tensor]]:
        owners = {part.name: owner for owner in self.layout.parameters.values() for part in owner.parts}
        done, total = 0, sum(entry.numel for entry in self.layout.entries.values())
        for entry, values in checkpoint.read(lambda entry: torch.empty_like(self._view(entry)), self._device):
            self._write(owners[entry.name], entry, values)
            yield entry, values
            done += entry.numel
            on_progress(done / total)

    def _view(self, extent: Extent) -> Tensor:
        return view_of(self.buffer, self.layout, self._dtype, extent)

    def _in_fp8(self, name: str, blocks: Blocks) -> Fp8Matrix:
        rows = torch.cat([torch.arange(run.start, run.stop, dtype=torch.int32) for run in blocks.rows])
        block_rows = (rows // FP8_BLOCK).to(self._device)
        return Fp8Matrix(self.tensors[name], self._view(blocks.scales), block_rows, blocks.first_column)

    def _write(self, parameter: Parameter, piece: Extent, values: Tensor) -> None:
        target = self.tensors[parameter.name]
        if target.is_mkldnn and piece.numel == parameter.numel:
            target.copy_(pack(values))
            return
        dense = target.to_dense()  # the target itself, unless that is packed
        start = piece.offset - parameter.offset
        copy_pinned(dense.view(-1)[start : start + piece.numel], values)
        if target.is_mkldnn:
            target.copy_(pack(dense))
        elif parameter.name == EMBEDDING and self._head_is_copy:
            self.tensors[LM_HEAD].copy_(pack(dense))

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
