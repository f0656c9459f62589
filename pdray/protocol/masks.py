"""Sampling masks as they travel and are kept: as token ids, or as a bit for each token where that is smaller."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import numpy as np
from numpy.typing import NDArray

_HEADER = struct.Struct("<fi")  # the sampled token's logprob over the mask, and the mask's size
_ID = np.dtype("<i4")


def pack_masks(bits: NDArray[np.uint8], sizes: NDArray[np.int64], logprobs: Iterable[float]) -> list[bytes]:
    """`bits` has a row of whole 64-bit words for each mask, with the lowest token in the lowest bit."""
    is_sparse = sizes * _ID.itemsize <= bits.shape[1]
    words = (bits if is_sparse.all() else bits[is_sparse]).view(np.uint64).ravel()
    used = np.flatnonzero(words != 0)
    places = np.flatnonzero(np.unpackbits(words[used].view(np.uint8), bitorder="little").view(bool))
    ids = ((used[places >> 6] * 64 + (places & 63)) % (bits.shape[1] * 8)).astype(_ID)
    ends = np.cumsum(sizes * is_sparse).tolist()
    return [
        _HEADER.pack(logprob, size) + (ids[end - size : end] if sparse else row).tobytes()
        for row, size, end, sparse, logprob in zip(bits, sizes.tolist(), ends, is_sparse, logprobs, strict=True)
    ]


def mask_size(packed: bytes) -> int:
    return int(_HEADER.unpack_from(packed)[1])


def _token_ids(packed: bytes) -> NDArray[np.int32]:
    if len(packed) - _HEADER.size == mask_size(packed) * _ID.itemsize:
        return np.frombuffer(packed, _ID, offset=_HEADER.size)
    bits = np.unpackbits(np.frombuffer(packed, np.uint8, offset=_HEADER.size), bitorder="little")
    return np.flatnonzero(bits.view(bool)).astype(_ID)


class SamplingMask(Sequence[list[int]]):
    """Reads like a list that holds, for each output token, the ascending ids of those that it was drawn from."""

    def __init__(self, packed: Iterable[bytes] = ()) -> None:
        self._packed = list(packed)

    def __len__(self) -> int:
        return len(self._packed)

    @overload
    def __getitem__(self, index: int) -> list[int]: ...

    @overload
    def __getitem__(self, index: slice) -> list[list[int]]: ...

    def __getitem__(self, index: int | slice) -> list[int] | list[list[int]]:
        if isinstance(index, slice):
            return [_token_ids(packed).tolist() for packed in self._packed[index]]
        ids: list[int] = _token_ids(self._packed[index]).tolist()
        return ids

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | SamplingMask):
            return NotImplemented
        return len(self) == len(other) and all(ours == theirs for ours, theirs in zip(self, other, strict=True))

    def __repr__(self) -> str:
        return f"<SamplingMask of {len(self)} positions and {self.offsets()[-1]} token ids>"

    def arrays(self) -> Iterator[NDArray[np.int32]]:
        """Each position's ids, which as a list would take ten times the memory."""
        return map(_token_ids, self._packed)

    def offsets(self) -> NDArray[np.int64]:
        """Where each position's ids would begin if they were joined, and where the last would end."""
        return np.cumsum([0, *map(mask_size, self._packed)])

    def logprobs(self) -> list[float]:
        """Of each sampled token, over its mask."""
        return [_HEADER.unpack_from(packed)[0] for packed in self._packed]

    def absorb(self, later: "SamplingMask") -> None:
        self._packed += later._packed
