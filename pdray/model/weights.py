"""The weights that a runner serves, in storage that moves only in a sleep."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from pdray.model.checkpoint import Checkpoint, open_checkpoint
from pdray.model.checksum import checksum, row_checksums
from pdray.model.fp8 import Fp8Matrix
from pdray.model.linear import can_pack, pack
from pdray.model.pinned import copy_pinned, pinned_in_pieces
from pdray.model.staging import Staging
from pdray.model.weight_buffer import WeightTensors, copy_on_host, view_of
from pdray.protocol.digest import RankDigest
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.geometry import DType
from pdray.protocol.quantization import FP8_BLOCK
from pdray.protocol.weight_layout import EMBEDDING, LM_HEAD, Blocks, Entry, Extent, Parameter, WeightLayout

_HOST = torch.device("cpu")


class Weights:
    """`tensors` holds the layout's parameters by name, and a head even if that is tied. All start at 0.

    They lie in `buffer` as they do in a staging buffer, except for those that are packed for a CPU. Weights that are
    parked lie in host memory, where they can be read and updated as ever, without touching a GPU.
    """

    def __init__(
        self,
        layout: WeightLayout,
        dtype: torch.dtype,
        device: torch.device,
        room_to_stage: bool,
        *,
        asleep: bool = False,
        plain_head: bool = False,
        all_plain: bool = False,
    ) -> None:
        self.layout = layout
        self.room_to_stage = room_to_stage  # the device's memory was divided to leave room for a second copy
        self._dtype = cast(DType, str(dtype).removeprefix("torch."))
        self._home, self._packs = device, can_pack(dtype, device) and not all_plain
        self._never_packed = {EMBEDDING, LM_HEAD} if plain_head else {EMBEDDING}
        self._device = _HOST if asleep else device
        self._pinned: Tensor | None = None  # kept for the next sleep, as pinning takes far longer than copying
        self.starts_at_zero = True  # for the warm-up. After that, a full update comes before any use of new memory
        self.free()
        if not asleep:
            self.allocate()

    @property
    def is_allocated(self) -> bool:
        return bool(self.tensors)

    @property
    def device(self) -> torch.device:
        return self._device

    def allocate(self) -> Tensor:
        """Gives them memory where they now belong, unless they have it, and returns that."""
        if not self.is_allocated:
            self._bind(self._new_buffer(self._device), zeroed=self.starts_at_zero)
            self._synchronize()  # an update may be written into it from outside this stream
        return self.buffer

    def free(self, *, may_reuse: bool = True) -> None:
        self.buffer, self.tensors = torch.empty(0, dtype=torch.uint8), WeightTensors()
        self._pinned = self._pinned if may_reuse else None

    def park(self) -> None:
        self._move(_HOST)

    def unpark(self) -> None:
        """If it fails, they stay parked."""
        self._move(self._home)
        try:
            self.allocate()
        except RuntimeError:
            self._device = _HOST
            raise

    def load(self, folder: Path, on_progress: Callable[[float], None]) -> RankDigest:
        """Reads a whole checkpoint straight into place. A failure leaves weights that must not be served."""
        self.allocate()
        with open_checkpoint(folder, self.layout) as checkpoint:
            checkpoint.require_complete()
            digest = checkpoint.digest(checksum(self.layout, self._load(checkpoint, on_progress), self._device))
        self._synchronize()
        return digest

    def require_tied(self, staging: Staging, base: Tensor | None = None) -> None:
        """Refuses a staged head that differs from the embedding, or from its `base` if an adapter has changed it."""
        if staging.tied_head is None:
            return
        entry = self.layout.entries[EMBEDDING]
        served = self.tensors[EMBEDDING] if base is None else base
        embedding = staging.view(entry) if EMBEDDING in staging.names else served
        if not torch.equal(row_checksums(embedding), staging.tied_head):
            raise WeightUpdateError(
                f"{LM_HEAD!r} differs from {EMBEDDING!r}, but this engine's model ties them (tie_word_embeddings); "
                "tie them in the trainer too, or launch from a checkpoint in which they are untied"
            )

    def commit(self, staging: Staging) -> None:
        """Copies in whatever has been staged, and leaves the other tensors as they are."""
        if self._home == _HOST and not self._packs and staging.names >= self.layout.entries.keys():
            copy_on_host(self.buffer, staging.buffer)
            return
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

    def _move(self, device: torch.device) -> None:
        if self.is_allocated and device != self._device:
            buffer = copy_pinned(self._new_buffer(device), self.buffer)
            torch.cuda.current_stream().synchronize()
            self._bind(buffer, zeroed=False)
        self._device = device

    def _new_buffer(self, device: torch.device) -> Tensor:
        num_bytes = self.layout.num_bytes(self._dtype)
        if device == self._home:
            # The room of a packed matrix is never touched, and so takes no memory.
            return torch.empty(num_bytes, dtype=torch.uint8, device=device)
        if self._pinned is None:
            self._pinned = pinned_in_pieces(num_bytes, torch.uint8)
        return self._pinned

    def _bind(self, buffer: Tensor, *, zeroed: bool) -> None:
        """Only weights on a CPU are packed, and those never move."""
        tensors = WeightTensors()
        for name, parameter in self.layout.parameters.items():
            values = view_of(buffer, self.layout, self._dtype, parameter)
            if self._packs and parameter.dtype is None and values.ndim == 2 and name not in self._never_packed:
                tensors[name] = pack(torch.zeros_like(values))
            else:
                tensors[name] = values.zero_() if zeroed else values
        tensors.in_fp8 = {name: self._in_fp8(buffer, tensors[name], each) for name, each in self.layout.blocks.items()}
        # Rows cannot be looked up in a packed matrix, so a tied head that is packed has to be a copy.
        self._head_is_copy = self._packs and LM_HEAD not in tensors and LM_HEAD not in self._never_packed
        tensors.setdefault(LM_HEAD, pack(tensors[EMBEDDING]) if self._head_is_copy else tensors[EMBEDDING])
        self.buffer, self.tensors = buffer, tensors

    def _view(self, extent: Extent) -> Tensor:
        return view_of(self.buffer, self.layout, self._dtype, extent)

    def _in_fp8(self, buffer: Tensor, values: Tensor, blocks: Blocks) -> Fp8Matrix:
        rows = torch.cat([torch.arange(run.start, run.stop, dtype=torch.int32) for run in blocks.rows])
        block_rows = (rows // FP8_BLOCK).to(buffer.device)
        scales = view_of(buffer, self.layout, self._dtype, blocks.scales)
        return Fp8Matrix(values, scales, block_rows, blocks.first_column)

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
