"""A digest of weights that does not depend on the device, or on how they are divided among ranks."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from pdray.model.pinned import copy_pinned
from pdray.protocol.weight_layout import Entry, WeightLayout, Window

_CHUNK = 1 << 22  # elements
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by size


def checksum(layout: WeightLayout, held: Iterable[tuple[Entry, Tensor]], device: torch.device) -> str:
    """One rank's term, in hex, of a sum modulo 2**64. It detects accidents, not forgery.

    Each value's bits are multiplied by random numbers for its tensor, row and column. Wrapping integer arithmetic
    is exact in any order, and only sums leave the device.
    """
    sums = entry_sums(layout, held, device)
    factors = (int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()) | 1 for name in sums)
    return f"{sum(factor * term for factor, term in zip(factors, sums.values(), strict=True)) % 2**64:016x}"


def entry_sums(layout: WeightLayout, held: Iterable[tuple[Entry, Tensor]], device: torch.device) -> dict[str, int]:
    """One rank's term of each tensor's sum."""
    sums = window_sums(layout, ((entry.name, entry.window, values) for entry, values in held), device)
    copies = {name: layout.entries[name].copies for name in sums}
    # Equal copies add up to one, and yet a fault in any of them shows.
    return {name: term * (-1 if layout.shard.rank % copies[name] else copies[name]) for name, term in sums.items()}


def window_sums(
    layout: WeightLayout, patches: Iterable[tuple[str, Window, Tensor]], device: torch.device | None = None
) -> dict[str, int]:
    """By tensor. Those of its windows add up to its own. Without a `device`, each is summed where it lies."""
    longest = max(max(shape) for shape in layout.shapes.values())
    multipliers = functools.cache(lambda place: [_odd_numbers(seed, longest).to(place) for seed in (0, 1)])
    terms = defaultdict[torch.device, list[tuple[str, Tensor]]](list)
    for name, (rows, columns), values in patches:
        by_row, by_column = multipliers(device or values.device)
        row_sums = _row_sums(values, by_column[columns.start : columns.stop])
        terms[by_row.device].append((name, (row_sums * by_row[rows.start : rows.stop]).sum()))
    sums: dict[str, int] = {}
    for own in terms.values():  # together, as each read from a GPU waits for a step
        for (name, _), term in zip(own, torch.stack([term for _, term in own]).tolist(), strict=True):
            sums[name] = sums.get(name, 0) + term
    return sums


def row_checksums(matrix: Tensor, first_column: int = 0) -> Tensor:
    """One number for each row, on the host. Those of a row's parts add up to its own."""
    multipliers = _odd_numbers(1, first_column + matrix.shape[1])[first_column:]
    return _row_sums(matrix, multipliers.to(matrix.device)).cpu()


def _row_sums(values: Tensor, multipliers: Tensor) -> Tensor:
    bits = values.view(_INTEGERS[values.itemsize]).reshape(-1, len(multipliers))
    if multipliers.is_cpu:  # NumPy widens the values as it goes, which is several times quicker
        return torch.from_numpy(np.einsum("ij,j->i", bits.numpy(), multipliers.numpy()))
    chunks = torch.split(bits, max(1, _CHUNK // len(multipliers)))
    on_device = (copy_pinned(multipliers.new_empty(each.shape, dtype=each.dtype), each) for each in chunks)
    return torch.cat([(chunk * multipliers).sum(1) for chunk in (on_device if bits.is_cpu else chunks)])


def _odd_numbers(seed: int, count: int) -> Tensor:
    return torch.from_numpy(np.random.PCG64(seed).random_raw(count).view(np.int64) | 1)
