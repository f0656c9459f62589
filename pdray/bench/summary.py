"""Reduces a workload's runs to its figures."""

import statistics
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct

from pdray.bench.timings import Run


class Percentiles(Struct, frozen=True):
    p50: float
    p90: float
    p99: float
    count: int


class Summary(Struct, frozen=True, kw_only=True):
    sizes: dict[str, int]
    tokens_per_second: float  # of output; the median of the repeats
    tokens_per_second_by_repeat: list[float]
    requests_per_second: float
    cached_share: float | None  # of prompt tokens, if the server says
    latency_ms: dict[str, Percentiles]  # over the requests of all repeats


def summarise(runs: Sequence[Run], sizes: dict[str, int]) -> Summary:
    replies = [reply for run in runs for reply in run.replies]
    waits = {
        "first_token": [reply.arrivals[0] - reply.sent for reply in replies],
        "token_gap": [later - earlier for reply in replies for earlier, later in pairwise(reply.arrivals)],
        "request": [reply.ended - reply.sent for reply in replies],
    } | {name: [wait for run in runs for wait in run.waits[name]] for name in runs[0].waits}
    rates = [sum(reply.output_tokens for reply in run.replies) / _seconds(run) for run in runs]
    # Some servers report only the counts that are above zero.
    cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    return Summary(
        sizes=sizes,
        tokens_per_second=statistics.median(rates),
        tokens_per_second_by_repeat=rates,
        requests_per_second=statistics.median(len(run.replies) / _seconds(run) for run in runs),
        cached_share=sum(cached) / sum(reply.prompt_tokens for reply in replies) if cached else None,
        latency_ms={name: _percentiles(seconds) for name, seconds in waits.items() if seconds},
    )


def _seconds(run: Run) -> float:
    return max(reply.ended for reply in run.replies) - run.began


def _percentiles(seconds: list[float]) -> Percentiles:
    p50, p90, p99 = (1000 * np.percentile(seconds, [50, 90, 99])).tolist()
    return Percentiles(p50, p90, p99, len(seconds))
