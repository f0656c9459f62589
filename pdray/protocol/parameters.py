"""The terms in which a layer declares its parameters."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from pdray.protocol.shard import Shard

Shape = tuple[int, ...]
Index = tuple[int | slice, ...]
FixedType = Literal["float32", "float8_e4m3fn"]


class Cut(NamedTuple):
    """A rank's part of an axis."""

    held: range
    total: int
    ways: int  # different parts among all ranks

    def times(self, size: int) -> "Cut":
        """From heads to their values."""
        return Cut(range(self.held.start * size, self.held.stop * size), self.total * size, self.ways)


def uncut(total: int) -> Cut:
    return Cut(range(total), total, 1)


def split(total: int, shard: Shard) -> Cut:
    return Cut(shard.tensor_part(total), total, shard.tensor_ranks)


def owned(total: int, is_held: bool, ways: int) -> Cut:
    """The rows of a tensor that a rank holds either whole or not at all."""
    return Cut(range(total if is_held else 0), total, ways)


class Source(NamedTuple):
    """A larger tensor that checkpoints and trainers hold, and the adjacent values in it that make a smaller one."""

    name: str
    shape: Shape
    place: Index


class TensorSpec(Struct, frozen=True):
    """A tensor of the whole model, of which a rank holds one rectangle. Only a matrix may be cut by column."""

    name: str
    cuts: tuple[Cut, ...]
    source: Source | None = None


class ParameterSpec(Struct, frozen=True):
    """What a layer computes with: a rank's parts of some tensors, joined along their first axis."""

    name: str
    tensors: tuple[TensorSpec, ...]
    stack: int = 0  # if not 0, the rows form this many matrices, one for each expert that is held
    quantizable: bool = False
    dtype: FixedType | None = None  # None is the engine's


def parameter(name: str, *cuts: Cut, dtype: FixedType | None = None) -> ParameterSpec:
    """One that checkpoints hold under the same name."""
    return ParameterSpec(name, (TensorSpec(name, cuts),), dtype=dtype)


def row_slices(name: str, rows: dict[str, Cut], *others: Cut) -> dict[str, TensorSpec]:
    """Divides a tensor into runs of rows, each of which shards by itself and is named `name[key]`."""
    shape = (sum(cut.total for cut in rows.values()), *(cut.total for cut in others))
    slices, start = {}, 0
    for key, cut in rows.items():
        source = Source(name, shape, (slice(start, start + cut.total),))
        slices[key] = TensorSpec(f"{name}[{key}]", (cut, *others), source)
        start += cut.total
    return slices


def projection(module: str, name: str, inputs: Cut, outputs: dict[str, Cut], bias: bool) -> Iterator[ParameterSpec]:
    """One product in place of those that `outputs` names."""
    weights = tuple(TensorSpec(f"{module}.{part}.weight", (cut, inputs)) for part, cut in outputs.items())
    yield ParameterSpec(f"{module}.{name}.weight", weights, quantizable=True)
    if bias:
        biases = tuple(TensorSpec(f"{module}.{part}.bias", (cut,)) for part, cut in outputs.items())
        yield ParameterSpec(f"{module}.{name}.bias", biases)
