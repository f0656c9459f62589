"""Reads a request's JSON at a bounded cost. Decoding holds the interpreter's lock, so no thread could hide it."""

import asyncio
import codecs
import contextlib
import json
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np
from fastapi import HTTPException, Request

from pdray.client.intake import Intake
from pdray.protocol.errors import InvalidRequestError

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 32
MAX_CONTAINERS = 1 << 18
MAX_STRINGS = 1 << 19
MAX_ITEMS = 1 << 23  # more token ids than fit in a body, if they average three digits
MAX_DIGITS = 512  # the time to read an integer grows with the square of its length

_SMALL_BYTES = 16 << 10
_LARGE_BYTES = 1 << 20  # a prompt of 128,000 token ids is less
_UPLOAD_SECONDS = 60.0
_BURST_SECONDS = 0.05

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_DIGITS_ALIKE = bytes.maketrans(b"123456789", b"000000000")

R = TypeVar("R")


class _Pacer:
    """Rests after each burst of work on the event loop. A lock would pass only one caller in each turn of the loop."""

    def __init__(self) -> None:
        self._worked = 0.0
        self._rested = asyncio.Event()
        self._rested.set()

    async def run(self, work: Callable[[], R]) -> R:
        while not self._rested.is_set():
            await self._rested.wait()
        began = time.thread_time()
        try:
            return work()
        finally:
            self._worked += time.thread_time() - began
            if self._worked > _BURST_SECONDS:
                self._rested.clear()
                asyncio.get_running_loop().call_later(self._worked, self._rested.set)
                self._worked = 0.0


class Turns:
    """Bounds the memory and the time that bodies take at once. None waits for a body of a larger class."""

    def __init__(self) -> None:
        self.medium_decoding = _Pacer()
        self.large_uploads = asyncio.Semaphore(4)
        self.large_decoding = asyncio.Lock()  # so that a decoded body has its next turn before another is decoded
        self.large_work = asyncio.Lock()
        self.text_work = Intake()  # not the engine's, for which an abort would wait


def turn_of(request: Request) -> contextlib.AbstractAsyncContextManager[None]:
    """To be held while a body is checked or tokenised, so that large ones do not pile up in decoded form."""
    turns: Turns = request.app.state.turns
    return turns.large_work if request.state.body_bytes > _LARGE_BYTES else contextlib.nullcontext()


async def work_on_text(request: Request, work: Callable[[], R], *inputs: object) -> R:
    """Runs a template or the tokenizer off the event loop. The `inputs` show how much work that is."""
    turns: Turns = request.app.state.turns
    async with turn_of(request):
        return await turns.text_work.run(work, *inputs)


async def read_json(request: Request) -> dict[str, Any]:
    body, census, chunks = bytearray(), _Census(), request.stream()

    async def receive(enough: float) -> None:
        while len(body) <= enough and (chunk := await anext(chunks, None)) is not None:
            _require("bytes", len(body) + len(chunk), MAX_BODY_BYTES)
            census.add(chunk)
            body.extend(chunk)
        request.state.body_bytes = len(body)

    _require("bytes", int(request.headers.get("content-length", 0)), MAX_BODY_BYTES)
    await receive(_LARGE_BYTES)
    if len(body) <= _SMALL_BYTES:
        return _decode(body)
    turns: Turns = request.app.state.turns
    if len(body) <= _LARGE_BYTES:
        return await turns.medium_decoding.run(lambda: _decode(body))
    async with turns.large_uploads:  # the rest of the others stays with their senders
        try:
            await asyncio.wait_for(receive(math.inf), _UPLOAD_SECONDS)
        except TimeoutError:
            raise HTTPException(408, f"a body of over 1 MiB must arrive within {_UPLOAD_SECONDS:g} s") from None
        async with turns.large_decoding, turns.large_work:
            return await _decode_and_rest(body)


async def _decode_and_rest(body: bytearray) -> dict[str, Any]:
    await asyncio.sleep(_BURST_SECONDS)  # freeing the body before has just stalled the loop too
    began = time.thread_time()
    try:
        return _decode(body)
    finally:
        body.clear()
        await asyncio.sleep(time.thread_time() - began)  # so that streams get as much time as decoding does


def _decode(body: bytearray) -> dict[str, Any]:
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    try:
        # msgspec is several times faster. json lets NaN through to the validator, which names its field.
        fields = json.loads(body.decode() or "{}") if len(body) <= _SMALL_BYTES else msgspec.json.decode(body)
    except (ValueError, msgspec.DecodeError) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return fields


class _Census:
    """Counts what a body would decode to while it arrives, and refuses it as soon as that passes a limit."""

    def __init__(self) -> None:
        self._quotes = self._containers = self._commas = self._depth = 0
        self._open_escape = self._last_digits = b""

    def add(self, chunk: bytes) -> None:
        text = (self._open_escape + chunk).replace(b"\\\\", b"")
        self._open_escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.replace(b'\\"', b"").split(b'"')
        outside_strings = b" ".join(parts[self._quotes % 2 :: 2])
        self._quotes += len(parts) - 1
        _require("strings", self._quotes // 2, MAX_STRINGS)

        steps = np.frombuffer(outside_strings.translate(_DEPTH_STEPS, _NOT_BRACKETS), np.int8)
        if self._depth + steps.cumsum().max(initial=0) > MAX_NESTING:
            raise InvalidRequestError(f"the body is nested more than {MAX_NESTING} deep")
        self._depth += int(steps.sum())
        self._containers += int(np.count_nonzero(steps > 0))
        _require("lists and objects", self._containers, MAX_CONTAINERS)
        self._commas += outside_strings.count(b",")
        _require("items", self._commas + 1, MAX_ITEMS)

        digits = self._last_digits + outside_strings.translate(_DIGITS_ALIKE)
        if b"0" * (MAX_DIGITS + 1) in digits:
            raise InvalidRequestError(f"the body has a number of over {MAX_DIGITS} digits")
        self._last_digits = digits[-MAX_DIGITS:]


def _require(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise HTTPException(413, f"the body has over {limit:,} {what}, which is the limit; send it in several calls")
