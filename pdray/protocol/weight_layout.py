"""Which part of each Hugging Face tensor a rank holds, and where that lies in one flat buffer."""

import difflib
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from pdray.protocol.errors import WeightUpdateError, quote
from pdray.protocol.geometry import DTYPE_BYTES, DType
from pdray.protocol.model_spec import EMBEDDING, LM_HEAD, ModelSpec
from pdray.protocol.parameters import FixedType, Index, ParameterSpec, Shape
from pdray.protocol.quantization import FP8_BLOCK, FP8_TYPE, SCALES_SUFFIX, matrix_of, scales_for
from pdray.protocol.shard import WHOLE, Shard

__all__ = ["EMBEDDING", "LM_HEAD", "Entry", "Extent", "Index", "Parameter", "Shape", "WeightLayout", "Window"]

ALIGNMENT = 128  # elements
# Tables that older versions of transformers saved, and the value head that PPO trainers put beside the policy.
_UNUSED = re.compile(r"(.+\.)?rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)|v_head\..+")
_EXPERT = re.compile(r"\.experts\.(\d+)\.")


class Window(NamedTuple):
    """A rectangle of a tensor. A vector counts as one column."""

    rows: range
    columns: range

    def overlap(self, other: "Window") -> "Window":
        return Window(*(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(self, other, strict=True)))

    def within(self, outer: "Window") -> tuple[slice, slice]:
        """Picks this window's values out of those of one that contains it."""
        rows, columns = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(self, outer, strict=True))
        return rows, columns


class Extent(Struct, frozen=True):
    """A tensor in the flat buffer, which has a region for each type. `offset` and `numel` count elements there."""

    name: str
    shape: Shape
    offset: int
    numel: int
    dtype: FixedType | None  # None is the engine's


class Entry(Extent, frozen=True):
    """What this rank holds of one Hugging Face tensor."""

    window: Window
    copies: int  # this many neighbouring ranks hold the same window


class Parameter(Extent, frozen=True):
    """One tensor that the decoder computes with, made of adjacent entries."""

    parts: tuple[Entry, ...]


class Blocks(NamedTuple):
    """Where a parameter in FP8 finds its scales."""

    scales: Extent
    rows: list[range]  # its rows, or one expert's, counted so that each 128 have one row of `scales`
    first_column: int  # counted likewise


class QuantizedMatrix(NamedTuple):
    """One that is divided into blocks as a whole."""

    shape: Shape
    parts: dict[str, int]  # the tensors that it consists of, each with its first row


class WeightLayout:
    """The same for every process that has the same spec and shard, whatever the dtype or device.

    Each expert has a name, as does each slice that shards by itself. The name of their source stands for them all.
    The scales of a matrix in FP8 are a tensor like any other.
    """

    def __init__(self, spec: ModelSpec, shard: Shard = WHOLE) -> None:
        self.spec, self.shard = spec, shard
        self.shapes: dict[str, Shape] = {}  # of the whole model, whereas entries are only those that are held
        self.entries: dict[str, Entry] = {}
        self.parameters: dict[str, Parameter] = {}
        self.dtypes: dict[str, FixedType] = {}  # of the whole model's tensors that do not have the engine's type
        self.matrices: dict[str, QuantizedMatrix] = {}  # likewise of the whole model
        self.blocks: dict[str, Blocks] = {}  # by parameter
        self._ends: dict[FixedType | None, int] = {None: 0, "float32": 0, FP8_TYPE: 0}  # of the regions
        self._sources: dict[str, tuple[Shape, dict[str, Index]]] = {}

        in_fp8 = set(spec.fp8_parameters)
        for parameter in spec.parameters(shard):
            (self._add_in_fp8 if parameter.name in in_fp8 else self._add)(parameter)

    @property
    def numel(self) -> int:
        return sum(self._ends.values())

    @property
    def regions(self) -> list[Extent]:
        """All that is held in each type, with the gaps that align its parameters."""
        return [Extent(str(dtype), (end,), 0, end, dtype) for dtype, end in self._ends.items() if end]

    @property
    def why_unquantized(self) -> str:
        if self.spec.quantization:
            return "this engine does not keep that module in FP8 (see modules_to_not_convert); give it 16 or 32 bits"
        return "this engine is not quantised; launch it with quantization='fp8', or give it 16- or 32-bit weights"

    def num_bytes(self, dtype: DType) -> int:
        """Those of the flat buffer, in an engine of that type."""
        return self.region_starts(dtype)[FP8_TYPE] + self._ends[FP8_TYPE]

    def region_starts(self, dtype: DType) -> dict[FixedType | None, int]:
        """In bytes."""
        floats = _aligned(self._ends[None]) * DTYPE_BYTES[dtype]
        return {None: 0, "float32": floats, FP8_TYPE: floats + _aligned(self._ends["float32"]) * DTYPE_BYTES["float32"]}

    def expand(self, name: str) -> dict[str, Index]:
        """The tensors that a name stands for, each with its index: none if checkpoints hold it for no use here."""
        if (own := self._own_name(name)) in self.shapes:
            return {own: ()}
        if own in self._sources:
            return self._sources[own][1]
        if name == LM_HEAD or _UNUSED.fullmatch(name) or name.startswith(self.spec.skipped_prefixes):
            return {}
        if (matrix := own.removesuffix(SCALES_SUFFIX)) in self.shapes or matrix in self._sources:
            is_in_fp8 = self.dtypes.get(next(iter(self.expand(matrix)))) == FP8_TYPE
            cut = f"the experts' size is no multiple of {FP8_BLOCK}, so each must come by itself, with its own"
            raise WeightUpdateError(f"tensor {name!r} holds scales, but {cut if is_in_fp8 else self.why_unquantized}")
        raise WeightUpdateError(f"the model has no tensor {quote(name)}; the nearest name is {self._nearest(own)!r}")

    def locate(self, name: str, shape: Sequence[int]) -> dict[str, Index]:
        """Like `expand`, for a tensor whose shape must match too."""
        parts, expected = self.expand(name), self.shape_of(name)
        if expected is not None and tuple(shape) != expected:
            raise WeightUpdateError(f"tensor {name!r} has shape {quote(tuple(shape))} but the model's is {expected}")
        return parts

    def shape_of(self, name: str) -> Shape | None:
        """Of a whole tensor, under any name that a trainer may give it."""
        if (own := self._own_name(name)) in self._sources:
            return self._sources[own][0]
        return self.shapes.get(EMBEDDING if own == LM_HEAD else own)

    def matrices_in(self, name: str) -> dict[str, Index]:
        """Like `expand`, for a name that stands for matrices in FP8."""
        if (own := self._own_name(name)) in self.matrices:
            return {own: ()}
        matrices = self.expand(name)
        if not matrices.keys() <= self.matrices.keys():
            raise WeightUpdateError(f"tensor {name!r} is a slice of a matrix in FP8, which must come whole")
        return matrices

    def tensors_of(self, matrix: str) -> list[str]:
        """The parts of a matrix in FP8, and its scales."""
        return [*self.matrices[matrix].parts, matrix + SCALES_SUFFIX]

    def missing(self, names: Iterable[str]) -> list[str]:
        present = {part for name in names for part in self.expand(name)}
        return [name for name in self.shapes if name not in present]

    def whole(self, name: str) -> Window:
        shape = self.shapes[name]
        return Window(range(shape[0]), range(math.prod(shape[1:])))

    def _own_name(self, name: str) -> str:
        for prefix in self.spec.other_prefixes:
            if name.startswith(prefix):
                return f"model.{name.removeprefix(prefix)}"
        return name

    def _nearest(self, name: str) -> str:
        """Of those that a trainer would send. Comparing every expert's would take seconds."""
        experts = {"0", *_EXPERT.findall(name)[:1]}
        whole = (each for each in (*self.shapes, *self._sources) if not each.endswith("]"))
        names = [each for each in whole if experts.issuperset(_EXPERT.findall(each))]
        return difflib.get_close_matches(name[:200], names, n=1, cutoff=0)[0]

    def _add_in_fp8(self, parameter: ParameterSpec) -> None:
        self._add(replace(parameter, dtype=FP8_TYPE))
        scales = scales_for(parameter)
        # Two parameters may have slices of one matrix, whose scales then lie with the first.
        if unplaced := tuple(tensor for tensor in scales.tensors if tensor.name not in self.shapes):
            self._add(replace(scales, tensors=unplaced))
        held = []
        for tensor in parameter.tensors:
            matrix, first_row = matrix_of(tensor)
            shape = tensor.source.shape if tensor.source and matrix != tensor.name else self.shapes[matrix]
            self.matrices.setdefault(matrix, QuantizedMatrix(shape, {})).parts[tensor.name] = first_row
            if entry := self.entries.get(tensor.name):
                held.append((entry, first_row, self.entries[matrix + SCALES_SUFFIX]))
        self.blocks[parameter.name] = _find_blocks(held, parameter.stack)

    def _add(self, parameter: ParameterSpec) -> None:
        dtype = parameter.dtype
        start = end = _aligned(self._ends[dtype])
        entries = []
        for tensor in parameter.tensors:
            name, cuts = tensor.name, tensor.cuts
            self.shapes[name], shape = tuple(cut.total for cut in cuts), tuple(len(cut.held) for cut in cuts)
            if dtype:
                self.dtypes[name] = dtype
            if source := tensor.source:
                self._sources.setdefault(source.name, (source.shape, {}))[1][name] = source.place
            if shape[0]:
                window = Window(cuts[0].held, cuts[1].held if len(cuts) == 2 else range(math.prod(shape[1:])))
                copies = self.shard.num_ranks // math.prod(cut.ways for cut in cuts)
                entries.append(entry := Entry(name, shape, end, math.prod(shape), dtype, window, copies))
                self.entries[name], end = entry, end + entry.numel
        rows = sum(entry.shape[0] for entry in entries)
        joined = (*((parameter.stack, rows // parameter.stack) if parameter.stack else (rows,)), *shape[1:])
        self.parameters[parameter.name] = Parameter(parameter.name, joined, start, end - start, dtype, tuple(entries))
        self._ends[dtype] = end


def _find_blocks(held: list[tuple[Entry, int, Entry]], stack: int) -> Blocks:
    """From each of a parameter's parts, its first row in its matrix, and that matrix's scales."""
    start, end = min(own.offset for *_, own in held), max(own.offset + own.numel for *_, own in held)
    first, _, first_scales = held[0]
    width, rows = first_scales.shape[1], []
    for entry, first_row, own in held[: len(held) // (stack or 1)]:
        shift = first_row + ((own.offset - start) // width - own.window.rows.start) * FP8_BLOCK
        rows.append(range(entry.window.rows.start + shift, entry.window.rows.stop + shift))
    shape = (stack, (end - start) // width // stack, width) if stack else ((end - start) // width, width)
    first_column = first.window.columns.start - first_scales.window.columns.start * FP8_BLOCK
    return Blocks(Extent(first_scales.name, shape, start, end - start, "float32"), rows, first_column)


def _aligned(numel: int) -> int:
    return -(-numel // ALIGNMENT) * ALIGNMENT
