"""Which part of each Hugging Face tensor a rank holds, and where that lies in one flat buffer."""

import difflib
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from pdray.protocol.errors import WeightUpdateError, quote
from pdray.protocol.model_spec import EMBEDDING, LM_HEAD, ModelSpec
from pdray.protocol.parameters import Index, ParameterSpec, Shape
from pdray.protocol.shard import WHOLE, Shard

__all__ = ["EMBEDDING", "LM_HEAD", "Entry", "Extent", "Index", "Parameter", "Shape", "WeightLayout", "Window"]

ALIGNMENT = 128  # elements
# Tables that older versions of transformers saved, and the value head that PPO trainers put beside the policy.
_UNUSED = re.compile(r"(.+\.)?rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)|v_head\..+")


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
    """A tensor in the flat buffer. `offset` and `numel` count elements."""

    name: str
    shape: Shape
    offset: int
    numel: int

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.numel)


class Entry(Extent, frozen=True):
    """What this rank holds of one Hugging Face tensor."""

    window: Window
    copies: int  # this many neighbouring ranks hold the same window


class Parameter(Extent, frozen=True):
    """One tensor that the decoder computes with, made of adjacent entries."""

    parts: tuple[Entry, ...]


class WeightLayout:
    """The same for every process that has the same spec and shard, whatever the dtype or device.

    Each expert has a name, as does each slice that shards by itself. The name of their source stands for them all.
    """

    def __init__(self, spec: ModelSpec, shard: Shard = WHOLE) -> None:
        self.spec, self.shard = spec, shard
        self.shapes: dict[str, Shape] = {}  # of the whole model, whereas entries are only those that are held
        self.entries: dict[str, Entry] = {}
        self.parameters: dict[str, Parameter] = {}
        self.numel = 0
        self._sources: dict[str, tuple[Shape, dict[str, Index]]] = {}

        for parameter in spec.parameters(shard):
            self._add(parameter)

    def expand(self, name: str) -> dict[str, Index]:
        """The tensors that a name stands for, each with its index: none if checkpoints hold it for no use here."""
        if (own := self._own_name(name)) in self.shapes:
            return {own: ()}
        if own in self._sources:
            return self._sources[own][1]
        if name == LM_HEAD or _UNUSED.fullmatch(name) or name.startswith(self.spec.skipped_prefixes):
            return {}
        (nearest,) = difflib.get_close_matches(own[:200], [*self.shapes, *self._sources], n=1, cutoff=0)
        raise WeightUpdateError(f"the model has no tensor {quote(name)}; the nearest name is {nearest!r}")

    def locate(self, name: str, shape: Sequence[int]) -> dict[str, Index]:
        """Like `expand`, for a tensor whose shape must match too."""
        parts, own = self.expand(name), self._own_name(name)
        expected = self.shapes.get(EMBEDDING if own == LM_HEAD else own)
        if own in self._sources:
            expected = self._sources[own][0]
        if expected is not None and tuple(shape) != expected:
            raise WeightUpdateError(f"tensor {name!r} has shape {quote(tuple(shape))} but the model's is {expected}")
        return parts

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

    def _add(self, parameter: ParameterSpec) -> None:
        start = end = -(-self.numel // ALIGNMENT) * ALIGNMENT
        entries = []
        for tensor in parameter.tensors:
            name, cuts = tensor.name, tensor.cuts
            self.shapes[name], shape = tuple(cut.total for cut in cuts), tuple(len(cut.held) for cut in cuts)
            if source := tensor.source:
                self._sources.setdefault(source.name, (source.shape, {}))[1][name] = source.place
            if shape[0]:
                window = Window(cuts[0].held, cuts[1].held if len(cuts) == 2 else range(math.prod(shape[1:])))
                copies = self.shard.num_ranks // math.prod(cut.ways for cut in cuts)
                entries.append(entry := Entry(name, shape, end, math.prod(shape), window, copies))
                self.entries[name], end = entry, end + entry.numel
        rows = sum(entry.shape[0] for entry in entries)
        joined = (*((parameter.stack, rows // parameter.stack) if parameter.stack else (rows,)), *shape[1:])
        self.parameters[parameter.name] = Parameter(parameter.name, joined, start, end - start, tuple(entries))
        self.numel = end
