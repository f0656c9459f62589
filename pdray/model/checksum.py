"""A digest of weights that does not depend on the device, or on how they are divided among ranks."""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from pdray.protocol.weight_layout import Entry, WeightLayout

_CHUNK = 1 << 20  # elements


def checksum(layout: WeightLayout, held: Iterable[tuple[Entry, Tensor]], device: torch.device) -> str:
    """One rank's term, in hex, of a sum modulo 2**64. It detects accidents, not forgery.

    Each value's bits are multiplied by random numbers for its tensor, row and column. Wrapping integer arithmetic
    is exact in any order, and only sums leave the device.
    """
    longest = max(max(shape) for shape in layout.shapes.values())
    by_row, by_column = (_odd_numbers(seed, longest).to(device) for seed in (0, 1))
    factors, sums = [], []
    for entry, values in held:
        bits = values.view(torch.int32 if values.itemsize == 4 else torch.int16)
        rows, columns = entry.window
        multipliers = by_column[columns.start : columns.stop]
        row_sums = [(chunk * multipliers).sum(1) for chunk in torch.split(bits, max(1, _CHUNK // len(columns)))]
        sums.append((torch.cat(row_sums) * by_row[rows.start : rows.stop]).sum())
        # Equal copies add up to one, and yet a fault in any of them shows.
        times = -1 if layout.shard.rank % entry.copies else entry.copies
        factors.append(times * (int.from_bytes(hashlib.blake2b(entry.name.encode(), digest_size=8).digest()) | 1))
    total = sum(factor * each for factor, each in zip(factors, torch.stack(sums).tolist(), strict=True))
    return f"{total % 2**64:016x}"


def _odd_numbers(seed: int, count: int) -> Tensor:
    return torch.from_numpy(np.random.PCG64(seed).random_raw(count).view(np.int64) | 1)
