"""Cuts a trainer's tensors into the patches that a writer sends."""

from collections.abc import Container, Iterable, Iterator

import torch
from torch import Tensor

from pdray.client.local_shards import Box, boxes_of
from pdray.client.weight_source import why_misshapen
from pdray.model.checksum import row_checksums, window_sums
from pdray.model.quantizing import quantized_patches
from pdray.protocol.adapter import AdapterShare, BaseSums
from pdray.protocol.arrival import place_arrival
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.quantization import FP8_BLOCK
from pdray.protocol.updates import Part, Written
from pdray.protocol.weight_layout import LM_HEAD, WeightLayout, Window
from pdray.transfer.tensor_writer import Patch

_ROWS_AT_ONCE = 4096


class Patcher:
    """Serves one write."""

    def __init__(self, layout: WeightLayout, dtype: torch.dtype) -> None:
        self.parts: list[Part] = []
        self.num_cut = 0  # patches, whether they were sent or only summed
        self._tied_head: bytes | None = None
        self._partners: dict[str, str] = {}
        self._matrices_quantized: list[str] = []
        self._layout, self._dtype = layout, dtype

    def patches(
        self, named_tensors: Iterable[tuple[str, Tensor]], only: Container[str] | None = None
    ) -> Iterator[Patch]:
        for part, window, values in self._cut_all(named_tensors):
            if only is None or part in only:
                self.parts.append(Part(part, None if window == self._layout.whole(part) else window))
                yield part, window, values

    def sums(self, named_tensors: Iterable[tuple[str, Tensor]]) -> BaseSums:
        """Of the values as the engine would hold them."""

        def cast() -> Iterator[Patch]:
            for part, (rows, columns), values in self._cut_all(named_tensors):
                dtype = getattr(torch, self._layout.dtypes[part]) if part in self._layout.dtypes else self._dtype
                for run in (slice(first, first + _ROWS_AT_ONCE) for first in range(0, len(rows), _ROWS_AT_ONCE)):
                    yield part, Window(rows[run], columns), values[run].to(dtype)

        return window_sums(self._layout, cast())

    def written(self, unreached: list[str], adapter: AdapterShare | None = None) -> Written:
        return Written(self.parts, unreached, self._tied_head, self._partners, self._matrices_quantized, adapter)

    def _cut_all(self, named_tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Patch]:
        for name, tensor in named_tensors:
            for patch in self._cut(name, tensor):
                self.num_cut += 1
                yield patch

    def _cut(self, name: str, tensor: Tensor) -> Iterator[Patch]:
        try:
            arrival = place_arrival(self._layout, name, tensor.shape, str(tensor.dtype).removeprefix("torch."))
        except WeightUpdateError as error:
            raise WeightUpdateError(f"{error}{why_misshapen(tensor)}") from None
        self._partners |= arrival.partners
        self._matrices_quantized += arrival.quantized
        if arrival.copied or arrival.quantized:
            for box in boxes_of(name, tensor):
                for matrix, index in arrival.quantized.items():
                    if held := box.matrix_in(index):
                        yield from self._quantized(matrix, *held)
                for part, index in arrival.copied.items():
                    if held := box.matrix_in(index):
                        yield part, *held
        elif name == LM_HEAD:
            self._tied_head = b"".join(map(self._row_terms, boxes_of(name, tensor))) or None

    def _quantized(self, matrix: str, held: Window, values: Tensor) -> Iterator[Patch]:
        for span, size, axis in zip(held, self._layout.matrices[matrix].shape, ("rows", "columns"), strict=True):
            if span.start % FP8_BLOCK or (span.stop % FP8_BLOCK and span.stop < size):
                raise WeightUpdateError(
                    f"a shard of tensor {matrix!r} has {axis} {span.start} to {span.stop}, which cuts FP8's blocks of "
                    f"{FP8_BLOCK}; shard it in whole blocks, or send its full_tensor() in its place"
                )
        return quantized_patches(self._layout, matrix, lambda window: values[window.within(held)], held)

    def _row_terms(self, box: Box) -> bytes:
        rows, columns = box.spans
        sums = [row_checksums(each.to(self._dtype), columns.start) for each in torch.split(box.values, _ROWS_AT_ONCE)]
        return torch.stack([torch.arange(rows.start, rows.stop, device="cpu"), torch.cat(sums)], 1).numpy().tobytes()
