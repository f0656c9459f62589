"""Finds where the values that this process holds of a tensor lie in the whole."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import torch
from torch import Tensor

from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.weight_layout import Index, Window

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Box(NamedTuple):
    """Values that are adjacent in the whole tensor."""

    spans: tuple[range, ...]  # by axis
    values: Tensor

    def matrix_in(self, index: Index) -> tuple[Window, Tensor] | None:
        """What it has of `whole[index]`, with its place there."""
        spans, picks = list[range](), list[int | slice]()
        for span, pick in itertools.zip_longest(self.spans, index):
            if isinstance(pick, int):
                if pick not in span:
                    return None
                picks.append(pick - span.start)
                continue
            first, end = (pick.start, pick.stop) if pick else (0, span.stop)
            if not (shared := range(max(first, span.start), min(end, span.stop))):
                return None
            picks.append(slice(shared.start - span.start, shared.stop - span.start))
            spans.append(range(shared.start - first, shared.stop - first))
        rows, *others = spans
        assert all(span == range(1) for span in others[:-1]), "only a convolution has a third axis, and one channel"
        return Window(rows, others[-1] if others else range(1)), self.values[tuple(picks)].reshape(len(rows), -1)


class _Split(NamedTuple):
    """What one dimension of a mesh does to an axis."""

    ways: int
    place: int
    groups: int  # the axis is cut into these first, and a rank has its part of each


def is_sharded(tensor: object) -> "TypeGuard[DTensor]":
    return isinstance(tensor, Tensor) and hasattr(tensor, "placements")  # importing DTensor takes about a second


def boxes_of(name: str, tensor: Tensor) -> list[Box]:
    """Of the ranks in a mesh that hold the same values, only the first has any."""
    if not is_sharded(tensor):
        return [Box(tuple(map(range, tensor.shape)), _readable(name, tensor))]
    if (splits := _splits(name, tensor)) is None:
        return []
    runs = [_runs(size, own) for size, own in zip(tensor.shape, splits, strict=True)]
    with torch.no_grad():
        local = tensor.to_local()
    shape = tuple(sum(len(span) for span, _ in own) for own in runs)
    if not (math.prod(shape) or local.numel()):
        return []
    if local.shape != shape:
        raise WeightUpdateError(
            f"tensor {name!r} has a shard of shape {tuple(local.shape)} here, but {tensor.placements} gives {shape}"
        )
    local = _readable(name, local)
    return [
        Box(tuple(span for span, _ in corner), local[tuple(pick for _, pick in corner)])
        for corner in itertools.product(*runs)
    ]


def _splits(name: str, tensor: "DTensor") -> list[tuple[_Split, ...]] | None:
    """By axis, or None if this rank has nothing to send."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    mesh, splits = tensor.device_mesh, [tuple[_Split, ...]()] * tensor.ndim
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    for placement, ways, place in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if isinstance(placement, Shard | _StridedShard):
            splits[placement.dim] += (_Split(ways, place, getattr(placement, "split_factor", 1)),) * (ways > 1)
        elif not placement.is_replicate():
            raise WeightUpdateError(
                f"tensor {name!r} is placed as {placement!r}; redistribute it to Shard or Replicate"
            )
        elif place:
            return None
    if any(own[at].groups > 1 and not _cuts_last(own[at:]) for own in splits for at in range(1, len(own))):
        raise WeightUpdateError(
            f"tensor {name!r} is placed as {tensor.placements}, which FSDP2 and DTensor lay out differently; "
            "have fully_shard cut another axis, with shard_placement_fn"
        )
    return splits


@functools.lru_cache(256)
def _runs(size: int, splits: tuple[_Split, ...]) -> list[tuple[range, slice]]:
    """Each run of an axis that a rank holds, with its place in the shard."""
    runs = []
    for shift, pairs in itertools.groupby(enumerate(_held(range(size), splits)), lambda pair: pair[1] - pair[0]):
        own = [place for place, _ in pairs]
        runs.append((range(own[0] + shift, own[-1] + 1 + shift), slice(own[0], own[-1] + 1)))
    return runs


def _held(indices: Sequence[int], splits: tuple[_Split, ...]) -> Sequence[int]:
    if not splits:
        return indices
    ways, place, groups = splits[0]
    if _cuts_last(splits):  # torch's own offsets take these in the mesh's order, which is wrong for some uneven sizes
        return _chunk(_held(indices, splits[1:]), ways, place)
    own = [index for group in range(groups) for index in _chunk(_chunk(indices, groups, group), ways, place)]
    return _held(own, splits[1:])


def _cuts_last(splits: tuple[_Split, ...]) -> bool:
    """Whether the first cuts what the others leave, as FSDP2 does to a tensor-parallel shard."""
    return splits[0].groups == math.prod(split.ways for split in splits[1:])


def _chunk(indices: Sequence[int], ways: int, place: int) -> Sequence[int]:
    size = -(-len(indices) // ways)
    return indices[place * size : (place + 1) * size]


def _readable(name: str, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        raise WeightUpdateError(f"tensor {name!r} is {tensor.dtype}, not a floating-point type")
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided:
        raise WeightUpdateError(f"tensor {name!r} must be dense, and in host or GPU memory")
    if type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.untyped_storage().nbytes():
        raise WeightUpdateError(f"tensor {name!r} has had its memory freed, as FSDP does to one that it had gathered")
    return tensor.detach()
