"""Quantises a matrix as it arrives, a few blocks at a time, so that it needs no second copy."""

from collections.abc import Callable, Iterator

from torch import Tensor

from pdray.model.fp8 import quantize
from pdray.protocol.quantization import FP8_BLOCK, SCALES_SUFFIX, blocks_in
from pdray.protocol.weight_layout import WeightLayout, Window

_VALUES_AT_ONCE = 1 << 21


def quantized_patches(
    layout: WeightLayout, matrix: str, read: Callable[[Window], Tensor], held: Window | None = None
) -> Iterator[tuple[str, Window, Tensor]]:
    """Fills the windows of all of the layout's entries for this matrix and its scales. `read` gives whole blocks.

    With `held`, which must cut no block, it fills only that part of the matrix.
    """
    (height, width), parts = layout.matrices[matrix]
    if (scales_entry := layout.entries.get(matrix + SCALES_SUFFIX)) is None:
        return
    block_rows, block_columns = scales_entry.window
    if held:
        held_blocks = Window(*(range(span.start // FP8_BLOCK, blocks_in(span.stop)) for span in held))
        block_rows, block_columns = scales_entry.window.overlap(held_blocks)
    columns, step = _cells(block_columns, width), max(1, _VALUES_AT_ONCE // (len(block_columns) * FP8_BLOCK**2))
    for blocks in (block_rows[first : first + step] for first in range(0, len(block_rows), step)):
        rows = _cells(blocks, height)
        values, scales = quantize(read(Window(rows, columns)))
        yield scales_entry.name, Window(blocks, block_columns), scales
        for part, first_row in parts.items():
            strip = Window(range(rows.start - first_row, rows.stop - first_row), columns)
            if (entry := layout.entries.get(part)) and all(shared := strip.overlap(entry.window)):
                yield part, shared, values[shared.within(strip)]


def _cells(blocks: range, size: int) -> range:
    return range(blocks.start * FP8_BLOCK, min(blocks.stop * FP8_BLOCK, size))
