"""Runs samples on behalf of one HTTP request, in either dialect."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from pdray.client.sample import Sample
from pdray.protocol.budget import HTTP_BUDGET
from pdray.protocol.errors import PdrayError
from pdray.protocol.options import Options
from pdray.protocol.results import Result, has_news
from pdray.server.episode_call import episode_of
from pdray.server.event_writer import EventWriter
from pdray.server.http import engine_of, error_body
from pdray.server.json_body import turn_of
from pdray.server.rests import Rests

T = TypeVar("T")
LastEvents = Callable[[], Iterable[object]]
Render = Callable[[int, Result], object]
"""Turns a piece of the sample with this index into an event."""


def note_arrival(request: Request) -> None:
    """From here on aborts reach the request, while its body is read, waits its turn or is rendered."""
    engine = request.app.state.engine
    request.state.began_at = engine.last_abort if engine else None


async def read_samples(
    request: Request, prompts: object, params: object, options: Options, stream: bool
) -> list[Sample]:
    began_at, request.state.began_at = request.state.began_at, None  # it keeps every later abort in memory
    async with turn_of(request):
        preparing = engine_of(request).prepare(
            prompts, params, options, stream=stream, budget=HTTP_BUDGET, began_at=began_at
        )
        return await _unless_disconnected(request, preparing)


async def whole_results(request: Request, samples: list[Sample]) -> list[Result]:
    results = await _unless_disconnected(request, engine_of(request).results(samples))
    if episode := episode_of(request):
        await episode.add(results)
    return results


class EventStream(Response):
    """Runs its samples for as long as it is being sent, so that a disconnect aborts at once."""

    def __init__(self, request: Request, samples: list[Sample], render: Render, last_events: LastEvents = tuple):
        super().__init__()
        self._request, self._samples, self._render, self._last_events = request, samples, render, last_events
        self._episode = episode_of(request)
        self._index_of = {(each.prompt_index, each.request.sample_index): index for index, each in enumerate(samples)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = EventWriter(send)
        keep_alive = asyncio.create_task(writer.keep_alive())
        try:
            await _unless_disconnected(self._request, self._write_pieces(writer))
        except ClientDisconnect:
            if not writer.has_begun:
                raise
            if self._episode:
                await self._episode.on_disconnect()
            return
        except PdrayError as error:
            if not writer.has_begun:
                raise
            await writer.write([error_body(str(error), 503)])
        finally:
            keep_alive.cancel()
        await writer.end()

    async def _write_pieces(self, writer: EventWriter) -> None:
        rests: Rests = self._request.app.state.rests
        with engine_of(self._request).running(self._samples) as call:
            # The status line waits for the queue's answer, so that a refusal is a 503 for a stream too.
            unheard = {key for key, index in self._index_of.items() if not self._samples[index].request.wait_for_room}
            first: list[Result] = []
            while unheard and not writer.has_begun:
                first += (arrived := await call.read_async())
                unheard -= {(piece.prompt_index, piece.sample_index) for piece in arrived}
            await self._write(writer, first)
            rested = None
            while call.unfinished:
                await self._write(writer, await call.read_async(after=rested))
                rested = rests.after_write()
        await writer.write(self._last_events())

    async def _write(self, writer: EventWriter, pieces: list[Result]) -> None:
        if self._episode:
            await self._episode.add(pieces)
        await writer.write(self._events(pieces))

    def _events(self, pieces: list[Result]) -> Iterator[object]:
        for piece in filter(has_news, pieces):
            yield self._render(self._index_of[piece.prompt_index, piece.sample_index], piece)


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
