"""How the engine behaves when it is given too much: prefill cadence, a small pool, and overload."""

import asyncio
import json
import statistics
import time
import urllib.request
from collections import Counter
from itertools import pairwise

import numpy as np
import psutil

import pdray
from benchmarks.measuring import SMOL, Figures, at_least, main, prompts, run_workload, sampled

OVERLOAD_SECONDS = 300


def cadence() -> Figures:
    """Four streams run while prompts arrive every 2 s: most have a cached prefix, and each eighth is long and new."""

    async def run(engine: pdray.Engine) -> Figures:
        (prefix,), arrivals = prompts(1, 512), dict[int, list[float]]()
        await engine.aio.generate(prefix, sampled(1))

        async def stream() -> None:
            async for piece in engine.aio.stream(prompts(4, 16), sampled(8000)):
                arrivals.setdefault(piece.prompt_index, []).append(time.perf_counter())

        async def first_token(index: int) -> float | None:
            await asyncio.sleep(1 + 2 * index)
            is_long = index % 8 == 7
            (result,) = await engine.aio.generate(
                prompts(1, 600) if is_long else prefix + prompts(1, 24)[0], sampled(1)
            )
            return None if is_long else result.e2e_latency

        streams = asyncio.create_task(stream())
        waits = [wait for wait in await asyncio.gather(*map(first_token, range(24))) if wait]
        streams.cancel()
        gaps = [later - earlier for times in arrivals.values() for earlier, later in pairwise(times)]
        return {
            "cached_first_token_ms": dict(zip(("median", "p90"), 1000 * np.percentile(waits, [50, 90]), strict=True)),
            "token_gap_ms": dict(zip(("median", "p99"), 1000 * np.percentile(gaps, [50, 99]), strict=True)),
        }

    figures = {}
    for name, (interval, chunked) in {"no_hold": (0, False), "fixed": (64, False), "chunked_only": (64, True)}.items():
        policy = {"prefill_decode_interval": interval, "interval_chunked_only": chunked}
        with pdray.launch(SMOL, prefill=0, chunk_tokens=512, **policy) as engine:
            figures[name] = asyncio.run(run(engine))
    return figures


def host_tier() -> Figures:
    """Four conversations grow to 736 tokens each in a pool of 1,024. One run, as the share is a count."""
    figures = {}
    for name, (prefill, host_tokens) in {"off": (0, 0), "on": (0, 8192), "on_with_prefill_node": (1, 8192)}.items():
        with pdray.launch(SMOL, prefill=prefill, kv_tokens=1024, host_cache_tokens=host_tokens) as engine:
            engine.generate(prompts(2, 256), sampled(4))
            summary = run_workload(engine, "multi-turn", warm_ups=0, repeats=1, prompts=4)
        share = at_least(0.8, summary.cached_share) if host_tokens else summary.cached_share
        figures[name] = {"tokens_per_second": summary.tokens_per_second, "cached_share": share}
    return figures


def overload() -> Figures:
    """Requests arrive at ten times the rate that the engine can serve, and do not wait for room."""
    settings = {"max_running_requests": 16, "max_queued_requests": 64, "kv_tokens": 8192, "port": 0}
    with pdray.launch(SMOL, device="cpu", **settings) as engine:
        return asyncio.run(_overload(engine))


async def _overload(engine: pdray.Engine) -> Figures:
    outcomes: Counter[str] = Counter()
    finished_at: list[float] = []

    async def request() -> None:
        outcomes["sent"] += 1
        try:
            (result,) = await engine.aio.generate(prompts(1, 80), sampled(32))
            outcomes[result.finish_reason.type] += 1
            finished_at.append(time.monotonic())
        except pdray.QueueFullError:
            outcomes["refused"] += 1

    def rate_between(start: float, end: float) -> float:
        return sum(start <= moment < end for moment in finished_at) / (end - start)

    async def closed_loop(until: float) -> None:
        while time.monotonic() < until:
            await request()

    def health_seconds() -> float:
        began = time.perf_counter()
        with urllib.request.urlopen(f"{engine.url}/health") as reply:
            assert json.load(reply)["healthy"]
        return time.perf_counter() - began

    began = time.monotonic()
    await asyncio.gather(*(closed_loop(began + 70) for _ in range(48)))
    peak = rate_between(began + 10, began + 70)

    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    resident: list[float] = []
    probes: list[float] = []

    async def watch() -> None:
        for second in range(OVERLOAD_SECONDS):
            await asyncio.sleep(1)
            probes.append(await asyncio.to_thread(health_seconds))
            if second % 60 == 59:
                resident.append(sum(process.memory_info().rss for process in family) / 1e6)

    outcomes.clear()
    began = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(watch())
        for index in range(int(10 * peak * OVERLOAD_SECONDS)):
            await asyncio.sleep(began + index / (10 * peak) - time.monotonic())
            tasks.create_task(request())
    served = rate_between(began + 10, began + OVERLOAD_SECONDS)
    return {
        "peak_requests_per_second": peak,
        "share_of_peak": served / peak,
        "outcomes": outcomes,
        "resident_mb_by_minute": resident,
        "health_ms": {"median": 1000 * statistics.median(probes), "max": 1000 * max(probes)},
    }


if __name__ == "__main__":
    main(__doc__, {run.__name__: run for run in (cadence, host_tier, overload)})
