"""What metrics cost on the batch workload, with one node of each role and a scrape every second."""

import contextlib
import statistics
import threading
import urllib.request
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray

import pdray
from benchmarks.measuring import SMOL, Figures, at_most, main, run_workload
from pdray.client.directory import find_actor

ROUNDS = 10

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
    "pdray.actors.cluster.Cluster._heartbeat": 1.0,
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
        while not stop.wait(1):
            with urllib.request.urlopen(f"{engine.url}/metrics") as reply:
                reply.read()

    scraper = threading.Thread(target=scrape)
    scraper.start()
    try:
        yield
    finally:
        stop.set()
        scraper.join()


def cost(model: str = SMOL, rounds: int = ROUNDS, **sizes: int) -> Figures:
    """The two take turns on one engine, and take turns at going first, so that drift falls on both."""
    rates: dict[Any, list[float]] = {_scraped: [], _without_metrics: []}
    with pdray.launch(model, port=0) as engine:
        run_workload(engine, "batch", warm_ups=0, repeats=1, **sizes)
        for number in range(rounds):
            for condition in reversed(rates) if number % 2 else rates:
                with condition(engine):
                    summary = run_workload(engine, "batch", warm_ups=0, repeats=1, **sizes)
                rates[condition].append(summary.tokens_per_second)
    losses = [1 - on / off for on, off in zip(*rates.values(), strict=True)]
    return {
        "with": statistics.median(rates[_scraped]),
        "without": statistics.median(rates[_without_metrics]),
        "share_lost": at_most(0.02, statistics.mean(losses)),
        "standard_error": statistics.stdev(losses) / rounds**0.5,
    }


if __name__ == "__main__":
    main(__doc__, {"cost": cost})
