"""What metrics cost on the batch workload, with one node of each role scraped as `deploy/prometheus` does."""

import contextlib
import math
import os
import statistics
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import psutil
import ray

import pdray
from benchmarks.measuring import SMOL, Figures, at_most, main, run_workload, seconds
from pdray.client.directory import find_actor

MINUTES = 60  # two runs in a row can differ by 10%, and the target is 2%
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
        while not stop.wait(-time.monotonic() % SCRAPE_SECONDS):  # by the clock, so a run gets its share of scrapes
            with urllib.request.urlopen(f"{engine.url}/metrics") as reply:
                reply.read()

    with ThreadPoolExecutor(1) as thread:
        scraping = thread.submit(scrape)
        try:
            yield
        finally:
            stop.set()
    scraping.result()


def _overhead_clock(engine: pdray.Engine) -> Callable[[], float]:
    """Reads the processor time of every process, Ray's and this one included, less that of the model's steps."""

    def plant(actor: Any) -> None:
        runner, actor.in_steps = actor._driver.ranks.leader.runner, 0.0

        def timed_launch(plan: Any) -> None:
            began = time.thread_time()
            type(runner).launch(runner, plan)
            actor.in_steps += time.thread_time() - began

        runner.launch = timed_launch

    nodes = [find_actor(engine.name, node["name"]).__ray_call__ for node in engine.nodes()]
    ray.get([node.remote(plant) for node in nodes])
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]

    def read() -> float:
        in_steps = sum(ray.get([node.remote(lambda actor: actor.in_steps) for node in nodes]))
        return float(sum(sum(process.cpu_times()[:2]) for process in family) - in_steps)

    return read


def _interval(values: list[float]) -> list[float]:
    """A 95% confidence interval for the median, from ranks alone: a shared machine's noise has long tails."""
    ordered, count = sorted(values), len(values)
    outside = 0
    while sum(math.comb(count, below) for below in range(outside + 2)) <= 0.025 * 2**count:
        outside += 1
    return [ordered[outside], ordered[-1 - outside]]


def cost() -> Figures:
    """The two take turns on one engine, and take turns at going first, so that drift falls on both."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # so that a node's steps run on one thread
    runs: dict[Any, list[tuple[float, float]]] = {_scraped: [], _without_metrics: []}
    with pdray.launch(SMOL, device="cpu", port=0) as engine:
        run_workload(engine, "batch", warm_ups=0, repeats=1)
        overhead = _overhead_clock(engine)
        rounds, end = 0, time.monotonic() + 60 * MINUTES
        while rounds % 2 or time.monotonic() < end:
            for condition in reversed(runs) if rounds % 2 else runs:
                with condition(engine):
                    before = overhead()
                    taken = seconds(lambda: run_workload(engine, "batch", warm_ups=0, repeats=1))
                    runs[condition].append((taken, (overhead() - before) / taken))
            rounds += 1
            (on, _), (off, _) = (run[-1] for run in runs.values())
            print(f"round {rounds}: {on:.3f} s with metrics, {off:.3f} s without", file=sys.stderr)
    pairs = list(zip(*runs.values(), strict=True))
    lost = [1 - off / on for (on, _), (off, _) in pairs]
    added = [on - off for (_, on), (_, off) in pairs]
    return {
        "rounds": rounds,
        "throughput": {"share_lost": at_most(0.02, statistics.median(lost)), "interval": _interval(lost)},
        "processor_time": {"share_of_one_core": statistics.median(added), "interval": _interval(added)},
    }


if __name__ == "__main__":
    main(__doc__, {"cost": cost})
