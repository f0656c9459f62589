"""Brings a call's pieces from the session's thread to its caller, who blocks or awaits."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Generator, Iterator

from pdray.client.batch_progress import batch_progress
from pdray.client.call import GenerateCall
from pdray.client.sample import Sample
from pdray.client.session import Session
from pdray.protocol.errors import EngineUnavailableError
from pdray.protocol.results import JoinedPieces, Result


def pieces(session: Session, samples: list[Sample]) -> Generator[list[Result], None, None]:
    """Yields all that have come since the last time."""
    with session.running(GenerateCall(samples)) as call:
        while call.unfinished:
            yield call.read()


async def pieces_async(session: Session, samples: list[Sample]) -> AsyncGenerator[list[Result], None]:
    with session.running(GenerateCall(samples)) as call:
        while call.unfinished:
            yield await call.read_async()


def collect(session: Session, samples: list[Sample]) -> list[Result]:
    joined = JoinedPieces()
    with _joining(len(samples), joined) as add, contextlib.closing(pieces(session, samples)) as stream:
        for arrived in stream:
            add(arrived)
    return joined.results()


async def collect_async(session: Session, samples: list[Sample]) -> list[Result]:
    joined = JoinedPieces()
    with _joining(len(samples), joined) as add:
        async with contextlib.aclosing(pieces_async(session, samples)) as stream:
            async for arrived in stream:
                add(arrived)
    return joined.results()


@contextlib.contextmanager
def _joining(count: int, joined: JoinedPieces) -> Iterator[Callable[[list[Result]], None]]:
    """Joins pieces, with a progress bar for a batch that takes a while on a terminal."""
    with batch_progress(count) as advance:

        def add(arrived: list[Result]) -> None:
            joined.add(arrived)
            advance(sum(piece.finish_reason is not None for piece in arrived))

        try:
            yield add
        except EngineUnavailableError as error:  # other calls may have been given the same one
            raise EngineUnavailableError(
                str(error), [each for each in joined.results() if each.finish_reason]
            ) from None
