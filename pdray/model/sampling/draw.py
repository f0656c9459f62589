"""Draws tokens with noise that depends only on a sequence's seed, sample index and position."""

import hashlib
import struct

import torch
import torch.nn.functional as F
from torch import Tensor

from pdray.model.arithmetic import Arithmetic

_BLOCK = 128

# SplitMix64's constants, as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - (1 << 64)
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)))


def noise_key(seed: int, sample_index: int) -> int:
    digest = hashlib.blake2b(struct.pack("<QQ", seed, sample_index), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def draw(weights: Tensor, keys: Tensor, positions: Tensor, arithmetic: Arithmetic) -> Tensor:
    """An index for each row, with probability in proportion to its weight.

    Gumbel-max picks a block by its mass, then a token in that block. This is exact, and needs far less noise
    than a value for each token. Unlike inverting the cumulative sum, it changes its pick only when two
    candidates nearly tie, so the rounding of a different batch seldom alters a seeded request.
    """
    rows, vocab_size = weights.shape
    if vocab_size % _BLOCK:
        weights = F.pad(weights, (0, -vocab_size % _BLOCK))
    blocks = weights.view(rows, -1, _BLOCK)
    noise = _exponential_noise(keys, positions, _BLOCK + blocks.shape[1])
    block = (arithmetic.sum(blocks, 2) / noise[:, _BLOCK:]).argmax(1)
    candidates = blocks.gather(1, block[:, None, None].expand(rows, 1, _BLOCK)).squeeze(1)
    # Dividing by exponential noise is adding Gumbel noise to the logarithm. A NaN counts as the greatest.
    return block * _BLOCK + (candidates / noise[:, :_BLOCK]).argmax(1)


def _exponential_noise(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    """Positive, finite values: stretch number `position` of the SplitMix64 stream that starts at the key."""
    counters = positions[:, None] * count + torch.arange(count, device=keys.device)
    bits = counters * _INCREMENT + keys[:, None]
    for shift, multiplier in _ROUNDS:
        bits = (bits ^ _shift_right(bits, shift)) * multiplier
    return -((_shift_right(bits, 12).double() + 0.5) * 2.0**-52).log()


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    return (bits >> shift) & ((1 << (64 - shift)) - 1)
