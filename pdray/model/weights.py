"""The weights that a runner serves, in storage that never moves."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from pdray.model.checkpoint import read_tensors, require_finite
from pdray.model.checksum import checksum
from pdray.model.linear import can_pack, pack
from pdray.model.staging import Staging
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.weight_layout import EMBEDDING, LM_HEAD, Entry, Extent, Parameter, WeightLayout


class Weights:
    """`tensors` holds the layout's parameters by name, and a head even if that is tied. All start at 0."""

    def __init__(self, layout: WeightLayout, dtype: torch.dtype, device: torch.device, room_to_stage: bool) -> None:
        self.layout = layout
        self.room_to_stage = room_to_stage  # the device's memory was divided to leave room for a second copy
        self._dtype = dtype
        self._device = device
        packs = can_pack(dtype, device)
        self.tensors: dict[str, Tensor] = {}
        for name, parameter in layout.parameters.items():
            zeros = torch.zeros(parameter.shape, dtype=dtype, device=device)
            self.tensors[name] = pack(zeros) if packs and zeros.ndim == 2 and name != EMBEDDING else zeros
        # Rows cannot be looked up in a packed matrix, so a tied head that is packed has to be a copy.
        self._head_is_copy = packs and LM_HEAD not in self.tensors
        embedding = self.tensors[EMBEDDING]
        self.tensors.setdefault(LM_HEAD, pack(embedding) if self._head_is_copy else embedding)

    def load(self, folder: Path, on_progress: Callable[[float], None]) -> None:
        """Reads a whole checkpoint straight into place. A failure leaves weights that must not be served."""
        owners = {part.name: owner for owner in self.layout.parameters.values() for part in owner.parts}
        total = sum(entry.numel for entry in self.layout.entries.values())
        names, done = [], 0
        for name, stored in read_tensors(folder, self.layout):
            names.append(name)
            if stored is None:
                continue
            entry, values = self.layout.entries[name], stored.to(self._device, self._dtype).contiguous()
            require_finite(name, values)
            self._write(owners[name], entry, values)
            done += entry.numel
            on_progress(min(1, done / total))
        if missing := self.layout.missing(names):
            raise WeightUpdateError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]!r}")
        self._synchronize()

    def commit(self, staging: Staging) -> None:
        """Copies in whatever has been staged, and leaves the other tensors as they are."""
        for parameter in self.layout.parameters.values():
            staged = [part for part in parameter.parts if part.name in staging.names]
            for piece in [parameter] if len(staged) == len(parameter.parts) else staged:
                self._write(parameter, piece, staging.buffer[piece.span].view(piece.shape))
        self._synchronize()

    def export(self) -> Iterator[tuple[Entry, Tensor]]:
        """Each entry with its values, as a matrix. They may be the live storage: only read."""
        for name, parameter in self.layout.parameters.items():
            runs = torch.split(self.tensors[name].to_dense().view(-1), [part.numel for part in parameter.parts])
            for part, values in zip(parameter.parts, runs, strict=True):
                yield part, values.view(part.shape[0], -1)

    def checksum(self) -> str:
        return checksum(self.layout, self.export(), self._device)

    def _write(self, parameter: Parameter, piece: Extent, values: Tensor) -> None:
        target = self.tensors[parameter.name]
        if target.is_mkldnn and piece.numel == parameter.numel:
            target.copy_(pack(values))
            return
        dense = target.to_dense()  # the target itself, unless that is packed
        start = piece.offset - parameter.offset
        dense.view(-1)[start : start + piece.numel].copy_(values.view(-1), non_blocking=True)
        if target.is_mkldnn:
            target.copy_(pack(dense))
        elif parameter.name == EMBEDDING and self._head_is_copy:
            self.tensors[LM_HEAD].copy_(pack(dense))

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
