"""Brings a call's pieces from the session's thread to its caller, who blocks or awaits."""

import asyncio
import contextlib
import queue
from collections.abc import AsyncGenerator, Callable, Generator, Iterator

from pdray.client.batch_progress import batch_progress
from pdray.client.call import Delivery, GenerateCall
from pdray.client.sample import Sample
from pdray.client.session import Session
from pdray.protocol.results import Result, join

_BACKLOG = 64


def pieces(session: Session, samples: list[Sample]) -> Generator[Result, None, None]:
    inbox: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
    with session.running(GenerateCall(samples, inbox.put)) as call:
        while call.unfinished:
            yield from call.read(inbox.get())


async def pieces_async(
    session: Session, samples: list[Sample], *, join_backlog: bool = False
) -> AsyncGenerator[Result, None]:
    """With `join_backlog`, a reader that falls behind gets fewer, larger pieces, and so catches up."""
    inbox: asyncio.Queue[Delivery] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def deliver(delivery: Delivery) -> None:
        with contextlib.suppress(RuntimeError):  # the caller's loop has closed
            loop.call_soon_threadsafe(inbox.put_nowait, delivery)

    with session.running(GenerateCall(samples, deliver)) as call:
        while call.unfinished:
            delivery = await inbox.get()
            if join_backlog and inbox.qsize() > _BACKLOG:
                delivery = _joined([delivery, *(inbox.get_nowait() for _ in range(inbox.qsize() - 1))])
            for piece in call.read(delivery):
                yield piece


def _joined(deliveries: list[Delivery]) -> list[Result]:
    """An error can only be a call's last delivery, which is never among these."""
    joined: dict[tuple[int, int], Result] = {}
    for delivery in deliveries:
        assert not isinstance(delivery, Exception)
        for piece in delivery:
            _add(joined, piece)
    return list(joined.values())


def _add(joined: dict[tuple[int, int], Result], piece: Result) -> None:
    key = piece.prompt_index, piece.sample_index
    joined[key] = join(joined.get(key), piece)


def collect(session: Session, samples: list[Sample]) -> list[Result]:
    results: list[Result] = []
    with _joining(len(samples), results) as add, contextlib.closing(pieces(session, samples)) as stream:
        for piece in stream:
            add(piece)
    return results


async def collect_async(session: Session, samples: list[Sample]) -> list[Result]:
    results: list[Result] = []
    with _joining(len(samples), results) as add:
        async with contextlib.aclosing(pieces_async(session, samples)) as stream:
            async for piece in stream:
                add(piece)
    return results


@contextlib.contextmanager
def _joining(count: int, results: list[Result]) -> Iterator[Callable[[Result], None]]:
    """Joins pieces into `results`, with a progress bar for a batch that takes a while on a terminal."""
    joined: dict[tuple[int, int], Result] = {}
    with batch_progress(count) as advance:

        def add(piece: Result) -> None:
            _add(joined, piece)
            advance(piece.finish_reason is not None)

        yield add
    results += [joined[key] for key in sorted(joined)]
