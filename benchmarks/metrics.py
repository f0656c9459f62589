"""What metrics cost on the batch workload, with one node of each role scraped as `deploy/prometheus` does."""

import contextlib
import math
import statistics
import sys
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import ray
from prometheus_client.parser import text_string_to_metric_families

import pdray
from benchmarks.measuring import SMOL, Figures, at_most, main, run_workload
from benchmarks.turns import Contender, race
from pdray.client.directory import find_actor

MINUTES = 60
MIN_ROUNDS = 7  # from here on, two standard errors above the mean is at least a 95% upper bound
SCRAPE_SECONDS = 5
TARGET = 0.02
_SETTLE_SECONDS = 3  # until a run's last counts are stored
_WITNESSES = ("pdray_generated_tokens_total", "pdray_step_seconds_count")  # the client counts one, and nodes the other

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
        pipe.send(engine.url)
        for condition in iter(pipe.recv, None):
            with condition(engine):
                began = time.monotonic()
                run_workload(engine, "batch", warm_ups=0, repeats=1)
                ended = time.monotonic()
            pipe.send((began, ended))


def _count(url: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        for family in text_string_to_metric_families(reply.read().decode()):
            for sample in family.samples:
                counts[sample.name] += int(sample.value)
    return counts


def _race(urls: dict[Contender, str], *, counting: Contender) -> tuple[float, float]:
    """The seconds with metrics and without, once the counters show that only one engine had them."""
    (silent,) = urls.keys() - {counting}
    before = {contender: _count(url) for contender, url in urls.items()}
    taken = race({contender: _scraped if contender is counting else _without_metrics for contender in urls})
    time.sleep(_SETTLE_SECONDS)
    risen = {contender: _count(url) - before[contender] for contender, url in urls.items()}
    for name in _WITNESSES:
        if risen[counting][name] <= 2 * risen[silent][name]:
            raise RuntimeError(f"{name} rose by {risen[counting][name]} with metrics and {risen[silent][name]} without")
    return taken[counting], taken[silent]


def cost() -> Figures:
    """Two engines race, one with metrics and one without. They swap within a round, as one may be the faster."""
    lost: list[float] = []
    with contextlib.closing(Contender(_serve)) as one, contextlib.closing(Contender(_serve)) as other:
        urls = {contender: contender.pipe.recv() for contender in (one, other)}
        race(dict.fromkeys(urls, _scraped))  # a warm-up
        end = time.monotonic() + 60 * MINUTES
        while len(lost) < MIN_ROUNDS or time.monotonic() < end:
            on, off = map(sum, zip(_race(urls, counting=one), _race(urls, counting=other), strict=True))
            lost.append(1 - off / on)
            print(f"round {len(lost)}: {on:.2f} s with metrics, {off:.2f} s without", file=sys.stderr)
    mean, error = statistics.mean(lost), statistics.stdev(lost) / math.sqrt(len(lost))
    return {"rounds": len(lost), "share_lost": mean, "error": error, "bound": at_most(TARGET, mean + 2 * error)}


if __name__ == "__main__":
    main(__doc__, {"cost": cost})
