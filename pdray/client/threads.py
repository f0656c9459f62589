"""Lets one coroutine serve both a caller that awaits it and one that blocks on it."""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_Jobs = queue.SimpleQueue[Callable[[], None] | None]
_blocked_caller: contextvars.ContextVar[_Jobs | None] = contextvars.ContextVar("blocked_caller", default=None)


def block_on(work: Coroutine[Any, Any, R], start: Callable[[Coroutine[Any, Any, R]], Future[R]]) -> R:
    """`start` runs it on another thread's event loop. This thread meanwhile does what it passes to `in_thread`."""
    jobs = _Jobs()

    async def lending_this_thread() -> R:
        _blocked_caller.set(jobs)
        return await work

    try:
        outcome = start(lending_this_thread())
    except BaseException:
        work.close()
        raise
    outcome.add_done_callback(lambda _: jobs.put(None))
    try:
        while job := jobs.get():
            job()
        return outcome.result()
    finally:
        outcome.cancel()


async def in_thread(function: Callable[P, R], /, *arguments: P.args, **keywords: P.kwargs) -> R:
    """Runs blocking code off the event loop, and never behind other work in a pool.

    A caller that blocks runs it on its own thread, where its generators find their CUDA stream and Ctrl-C arrives.
    """
    outcome: Future[R] = Future()

    def job() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function(*arguments, **keywords))
            except Exception as error:
                outcome.set_exception(error)

    if jobs := _blocked_caller.get():
        jobs.put(job)
    else:
        threading.Thread(target=job, name="pdray-call", daemon=True).start()
    return await asyncio.wrap_future(outcome)
