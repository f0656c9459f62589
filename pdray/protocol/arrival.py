"""Decides what becomes of a tensor that a checkpoint or a trainer brings."""

from collections.abc import Sequence
from typing import NamedTuple

from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.quantization import FP8_TYPE, SCALES_SUFFIX
from pdray.protocol.weight_layout import LM_HEAD, Index, WeightLayout


class Arrival(NamedTuple):
    """Each name has its index in the tensor."""

    copied: dict[str, Index]  # the layout's tensors
    quantized: dict[str, Index]  # its matrices, whose values and scales are yet to be worked out
    partners: dict[str, str]  # a matrix that comes in FP8 needs its scales, and scales need their matrix


def place_arrival(layout: WeightLayout, name: str, shape: Sequence[int], dtype: str) -> Arrival:
    """Values in FP8 mean nothing without their scales, so they are never cast."""
    parts, is_8_bit = layout.locate(name, shape), dtype.startswith("float8")
    if layout.dtypes.get(next(iter(parts), name)) == FP8_TYPE:
        matrices = layout.matrices_in(name)
        if not is_8_bit:
            return Arrival({}, matrices, {})
        if dtype != FP8_TYPE:
            raise WeightUpdateError(f"tensor {name!r} is {dtype}; the only 8-bit type that pdray takes is {FP8_TYPE}")
        return Arrival(parts, {}, {matrix: matrix + SCALES_SUFFIX for matrix in matrices})
    if name.endswith(SCALES_SUFFIX):
        return Arrival(parts, {}, {scales: scales.removesuffix(SCALES_SUFFIX) for scales in parts})
    if is_8_bit and (parts or name == LM_HEAD):
        raise WeightUpdateError(f"tensor {name!r} is {dtype}, but {layout.why_unquantized}")
    return Arrival(parts, {}, {})
