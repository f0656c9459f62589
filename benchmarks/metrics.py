"""What metrics cost on the batch workload, with one node of each role scraped as `deploy/prometheus` does."""

import contextlib
import math
import statistics
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import ray

import pdray
from benchmarks.measuring import SMOL, Figures, at_most, main, run_workload
from benchmarks.turns import Contender, race
from pdray.client.directory import find_actor

MINUTES = 60
MIN_ROUNDS = 6  # the fewest whose ranks give a 95% interval
SCRAPE_SECONDS = 5

# The engine has no switch for its metrics, so each process has these replaced from outside.
_JOURNAL, _RECORDER = "pdray.core.journal.Journal", "pdray.metrics.node_recorder.NodeRecorder"
_IN_NODES = {
    **dict.fromkeys(f"{_JOURNAL}.{method}" for method in ("move", "admit", "sample")),
    **dict.fromkeys(f"{_RECORDER}.{method}" for method in ("on_effect", "on_event", "on_notes")),
    f"{_RECORDER}.read": {},
}
_IN_CONTROLLER = {
    "pdray.actors.bookkeeper.Bookkeeper.on_report": None,
    "pdray.actors.bookkeeper.Bookkeeper.on_advance": None,
}
_IN_CLIENT = dict.fromkeys(
    f"pdray.metrics.request_recorder.RequestRecorder.{method}" for method in ("on_move", "on_piece", "on_end")
)


def _silenced(returns: dict[str, Any]) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for method, value in returns.items():
        stack.enter_context(mock.patch(method, lambda *_, value=value, **__: value))
    return stack


@contextlib.contextmanager
def _without_metrics(engine: pdray.Engine) -> Iterator[None]:
    parts = {node["name"]: _IN_NODES for node in engine.nodes()} | {"controller": _IN_CONTROLLER}
    with _silenced(_IN_CLIENT), contextlib.ExitStack() as stack:
        for part, returns in parts.items():
            call = find_actor(engine.name, part).__ray_call__.remote
            ray.get(call(lambda actor, returns=returns: setattr(actor, "silence", _silenced(returns))))
            stack.callback(lambda call=call: ray.get(call(lambda actor: actor.silence.close())))
        yield


@contextlib.contextmanager
def _scraped(engine: pdray.Engine) -> Iterator[None]:
    stop = threading.Event()

    def scrape() -> None:
        period = 2 * SCRAPE_SECONDS  # an engine runs for half of the time
        while not stop.wait(-time.monotonic() % period):  # by the clock, so that a run gets its share of scrapes
            with urllib.request.urlopen(f"{engine.url}/metrics") as reply:
                reply.read()

    with ThreadPoolExecutor(1) as thread:
        scraping = thread.submit(scrape)
        try:
            yield
        finally:
            stop.set()
    scraping.result()


def _serve(pipe: Connection) -> None:
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # nodes cannot import `_silenced`
    with pdray.launch(SMOL, device="cpu", port=0, kv_tokens=32768) as engine:
        for condition in iter(pipe.recv, None):
            with condition(engine):
                began = time.monotonic()
                run_workload(engine, "batch", warm_ups=0, repeats=1)
                ended = time.monotonic()
            pipe.send((began, ended))


def _interval(values: list[float]) -> list[float]:
    """A 95% confidence interval for the median, from ranks alone: a shared machine's noise has long tails."""
    ordered, count = sorted(values), len(values)
    outside = 0
    while sum(math.comb(count, below) for below in range(outside + 2)) <= 0.025 * 2**count:
        outside += 1
    return [ordered[outside], ordered[-1 - outside]]


def cost() -> Figures:
    """Two engines race, one with metrics and one without. They swap within a round, as one may be the faster."""
    lost: list[float] = []
    with contextlib.closing(Contender(_serve)) as one, contextlib.closing(Contender(_serve)) as other:
        for contender in one, other:
            contender.pipe.send(_scraped)
            contender.seconds_taken()  # a warm-up
        end = time.monotonic() + 60 * MINUTES
        while len(lost) < MIN_ROUNDS or time.monotonic() < end:
            one_with, other_without = race({one: _scraped, other: _without_metrics})
            one_without, other_with = race({one: _without_metrics, other: _scraped})
            on, off = one_with + other_with, one_without + other_without
            lost.append(1 - off / on)
            print(f"round {len(lost)}: {on:.2f} s with metrics, {off:.2f} s without", file=sys.stderr)
    return {"rounds": len(lost), "share_lost": at_most(0.02, statistics.median(lost)), "interval": _interval(lost)}


if __name__ == "__main__":
    main(__doc__, {"cost": cost})
