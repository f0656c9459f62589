"""Runs samples on behalf of one HTTP request, in either dialect."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import TypeVar

import msgspec
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from pdray.client.sample import Sample
from pdray.protocol.budget import HTTP_BUDGET
from pdray.protocol.errors import PdrayError
from pdray.protocol.options import Options
from pdray.protocol.results import Result, has_news
from pdray.server.http import engine_of, error_body
from pdray.server.json_body import turn_of

T = TypeVar("T")
Render = Callable[[int, Result], Iterable[object]]
"""Turns a piece of the sample with this index into events."""


async def read_samples(
    request: Request, prompts: object, params: object, options: Options, stream: bool
) -> list[Sample]:
    async with turn_of(request):
        preparing = engine_of(request).prepare(prompts, params, options, stream=stream, budget=HTTP_BUDGET)
        return await _unless_disconnected(request, preparing)


async def whole_results(request: Request, samples: list[Sample]) -> list[Result]:
    return await _unless_disconnected(request, engine_of(request).results(samples))


async def event_stream(
    request: Request, samples: list[Sample], render: Render, last_events: Callable[[], Iterable[object]] = tuple
) -> Response:
    pieces = engine_of(request).pieces(samples)
    index_of = {(sample.prompt_index, sample.request.sample_index): index for index, sample in enumerate(samples)}
    first: list[Result] = []

    async def until_admitted() -> None:
        unheard = {key for key, index in index_of.items() if not samples[index].request.wait_for_room}
        while unheard:
            first.append(piece := await anext(pieces))
            unheard.discard((piece.prompt_index, piece.sample_index))

    def encode(piece: Result) -> bytes:
        return _encode(render(index_of[piece.prompt_index, piece.sample_index], piece)) if has_news(piece) else b""

    async def events() -> AsyncGenerator[bytes, None]:
        try:
            async with contextlib.aclosing(pieces):
                yield b"".join(map(encode, first))
                async for piece in pieces:
                    yield encode(piece)
                    await asyncio.sleep(0)  # a stream with a backlog would never give way
            yield _encode(last_events())
        except PdrayError as error:
            yield _encode([error_body(str(error), 503)])
        yield b"data: [DONE]\n\n"

    # The status line waits for the queue's answer, so that a refusal is a 503 for a stream too.
    await _unless_disconnected(request, until_admitted())
    return _EventStream(events())


class _EventStream(StreamingResponse):
    """Closes its events however the reply ends, so that a disconnect aborts at once."""

    def __init__(self, events: AsyncGenerator[bytes, None]) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._events):
            with contextlib.suppress(ClientDisconnect):
                await _unless_disconnected(Request(scope, receive), self.stream_response(send))


def _encode(events: Iterable[object]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(event) for event in events)


async def _unless_disconnected(request: Request, work: Awaitable[T]) -> T:
    task = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(request.receive())  # the body has been read, so nothing else can come
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect.cancel()
        task.cancel()
        await asyncio.wait([task])
    if task.cancelled():
        raise ClientDisconnect
    return task.result()
