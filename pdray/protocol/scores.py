"""Scores as they travel and are kept: packed rows, since a tuple for each entry takes fifteen times the memory."""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from pdray.protocol.plan import LogprobSpec

ENTRY = np.dtype([("logprob", "<f4"), ("token_id", "<i4")])
"""A position's row has one for its own token, then for the likeliest tokens, then for the chosen ones.

If its own token's rank is wanted, a last entry holds that in place of a token id.
"""

_ROWS_AT_ONCE = 64


class TokenScore(NamedTuple):
    """One position's token and logprob, with the likeliest and the chosen tokens as (logprob, token id)."""

    token_id: int
    logprob: float | None
    top: list[tuple[float, int]]
    chosen: list[tuple[float, int]]


def _row_width(spec: LogprobSpec) -> int:
    return 1 + spec.top + len(spec.token_ids) + spec.with_rank


def row_bytes(spec: LogprobSpec) -> int:
    return _row_width(spec) * ENTRY.itemsize


def unscored_row(token_id: int, spec: LogprobSpec) -> bytes:
    """For a prompt's first token, which nothing predicts."""
    return np.array([(math.nan, token_id)] * _row_width(spec), ENTRY).tobytes()


def own_logprob(row: bytes) -> float:
    return float(struct.unpack_from("<f", row)[0])


class TokenScores(Sequence[TokenScore]):
    """Reads like a list of `TokenScore`, each of which is made when it is asked for."""

    def __init__(self, rows: list[bytes], spec: LogprobSpec) -> None:
        self._packed, self._spec, self.width = bytearray().join(rows), spec, _row_width(spec)

    def __len__(self) -> int:
        return len(self._packed) // (self.width * ENTRY.itemsize)

    @overload
    def __getitem__(self, index: int) -> TokenScore: ...

    @overload
    def __getitem__(self, index: slice) -> list[TokenScore]: ...

    def __getitem__(self, index: int | slice) -> TokenScore | list[TokenScore]:
        rows = self._rows()[index].tolist()
        return [self._score(row) for row in rows] if isinstance(index, slice) else self._score(rows)

    def __iter__(self) -> Iterator[TokenScore]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield from self[start : start + _ROWS_AT_ONCE]

    def __add__(self, other: Sequence[TokenScore]) -> list[TokenScore]:
        return [*self, *other]

    def __radd__(self, other: Sequence[TokenScore]) -> list[TokenScore]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | TokenScores):
            return NotImplemented
        return len(self) == len(other) and all(ours == theirs for ours, theirs in zip(self, other, strict=True))

    def __repr__(self) -> str:
        return repr(self[:])

    def logprobs(self) -> list[float | None]:
        """Of each position's own token."""
        return [None if math.isnan(logprob) else logprob for logprob in self._rows()["logprob"][:, 0].tolist()]

    def ranks(self) -> list[int | None]:
        """How many tokens are at least as likely as each position's own; None where that was not worked out."""
        if not self._spec.with_rank:
            return [None] * len(self)
        return [None if math.isnan(filler) else rank for filler, rank in self._rows()[:, -1].tolist()]

    def absorb(self, later: "TokenScores") -> None:
        self._packed += later._packed

    def _rows(self) -> NDArray[Any]:
        return np.frombuffer(self._packed, ENTRY).reshape(-1, self.width)

    def _score(self, row: list[tuple[float, int]]) -> TokenScore:
        (logprob, token_id), split = row[0], 1 + self._spec.top
        if math.isnan(logprob):
            return TokenScore(token_id, None, [], [])
        return TokenScore(token_id, logprob, row[1:split], row[split : self.width - self._spec.with_rank])


NO_SCORES = TokenScores([], LogprobSpec())
