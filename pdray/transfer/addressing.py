"""Where a write's bytes come from and go to."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdray.protocol.geometry import Device

if TYPE_CHECKING:
    from torch import Tensor

Blocks = NDArray[np.uint64]
"""One row for each copy: its offset in the source, its offset in the destination, and its length."""


class Memory(NamedTuple):
    address: int
    num_bytes: int
    device: Device
    device_index: int = 0


def memory_of(tensor: "Tensor") -> Memory:
    assert tensor.is_contiguous()
    return Memory(tensor.data_ptr(), tensor.nbytes, "cuda" if tensor.is_cuda else "cpu", tensor.device.index or 0)


def one_block(source_offset: int, destination_offset: int, num_bytes: int) -> Blocks:
    return np.array([[source_offset, destination_offset, num_bytes]], dtype=np.uint64)


def page_blocks(source: Sequence[int], destination: Sequence[int], page_bytes: int) -> Blocks:
    """Pages that are adjacent on both sides become one copy."""
    pairs = np.array([source, destination], dtype=np.int64).T
    starts = np.flatnonzero(np.r_[True, (np.diff(pairs, axis=0) != 1).any(axis=1)])
    lengths = np.diff(starts, append=len(pairs))
    return np.asarray(np.column_stack([pairs[starts], lengths]) * page_bytes, dtype=np.uint64)


def split_blocks(blocks: Blocks, num_bytes: int) -> tuple[Blocks, Blocks]:
    """The copies that move the first `num_bytes`, and those that move the rest."""
    ends = np.cumsum(blocks[:, 2])
    last = int(np.searchsorted(ends, num_bytes))
    if last == len(blocks):
        return blocks, blocks[:0]
    excess = int(ends[last]) - num_bytes
    head, rest = blocks[: last + 1].copy(), blocks[last:].copy()
    head[-1, 2] -= excess
    rest[0] = *(rest[0, :2] + head[-1, 2]), excess
    return head, rest if excess else rest[1:]
