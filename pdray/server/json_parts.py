"""Encodes JSON in parts, so that a huge reply neither sits in memory nor holds up the event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Generic, TypeVar

import msgspec
from fastapi import Response
from fastapi.responses import StreamingResponse

PART_BYTES = 1 << 17

_VALUES_AT_ONCE = 4096
_SLICES_PER_PART = 32  # an item may read a thousand values to write one, so bytes alone do not measure the work
_GAP = b"\0"  # JSON never holds this unescaped

T = TypeVar("T")


class _EndOfPart(bytes):
    """Empty. It follows a part's worth of work."""


class Lazy:
    """A JSON value that is encoded as it is written."""

    def parts(self) -> Iterator[bytes]:
        raise NotImplementedError


class LazyArray(Lazy, Generic[T]):
    """A JSON array whose items are rendered a slice at a time, in order, as it is written."""

    def __init__(self, items: Sequence[T], render: Callable[[T], object], values_per_item: int = _VALUES_AT_ONCE):
        self._items, self._render = items, render
        self._step = max(1, _VALUES_AT_ONCE // values_per_item)

    def parts(self) -> Iterator[bytes]:
        yield b"["
        for count, start in enumerate(range(0, len(self._items), self._step), start=1):
            encoded, lazy = _encode_around_gaps(
                [self._render(item) for item in self._items[start : start + self._step]]
            )
            yield from _fill_gaps((b"," if start else b"") + encoded[1:-1], lazy)
            if count % _SLICES_PER_PART == 0:
                yield _EndOfPart()
        yield b"]"


def json_parts(value: object) -> Iterator[bytes]:
    encoded, lazy = _encode_around_gaps(value)
    return _fill_gaps(encoded, lazy) if lazy else iter((encoded,))


def is_time_to_give_way(gathered: bytearray, newest: bytes) -> bool:
    return len(gathered) >= PART_BYTES or isinstance(newest, _EndOfPart)


def reply_in_parts(content: object) -> Response:
    """A reply that fits in one part has a Content-Length, and any other is chunked."""
    parts = _gathered(json_parts(content))
    first = list(islice(parts, 2))
    if len(first) == 1:
        return Response(first[0], media_type="application/json")

    async def giving_way() -> AsyncIterator[bytes]:
        for part in chain(first, parts):
            yield part
            await asyncio.sleep(0)

    return StreamingResponse(giving_way(), media_type="application/json")


def _gathered(parts: Iterator[bytes]) -> Iterator[bytes]:
    gathered = bytearray()
    for part in parts:
        gathered += part
        if is_time_to_give_way(gathered, part):
            yield bytes(gathered)
            gathered.clear()
    yield bytes(gathered)


def _encode_around_gaps(value: object) -> tuple[bytes, list[Lazy]]:
    lazy: list[Lazy] = []

    def leave_gap(array: Lazy) -> msgspec.Raw:
        lazy.append(array)
        return msgspec.Raw(_GAP)

    return msgspec.json.encode(value, enc_hook=leave_gap), lazy


def _fill_gaps(encoded: bytes, lazy: list[Lazy]) -> Iterator[bytes]:
    first, *rest = encoded.split(_GAP)
    yield first
    for array, after in zip(lazy, rest, strict=True):
        yield from array.parts()
        yield after
