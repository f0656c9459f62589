"""What the benchmarks share."""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import ray

import pdray
from pdray.bench.summary import Summary, summarise
from pdray.bench.timings import TimedReply
from pdray.bench.workloads import WORKLOADS, fresh_prompt
from pdray.runtime.directory import find_actor

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Figures = dict[str, Any]


def prompts(count: int, length: int) -> list[list[int]]:
    return [fresh_prompt(length) for _ in range(count)]


def sampled(max_new_tokens: int) -> pdray.SamplingParams:
    return pdray.SamplingParams(max_new_tokens=max_new_tokens, ignore_eos=True)


def at_most(target: float, figure: float) -> Figures:
    return {"figure": figure, "at_most": target, "met": figure <= target}


def at_least(target: float, figure: float) -> Figures:
    return {"figure": figure, "at_least": target, "met": figure >= target}


class _PythonClient:
    """Lets `pdray bench`'s workloads run without a gateway, which would take its share of the cores."""

    def __init__(self, engine: pdray.Engine) -> None:
        self._engine = engine

    async def complete(self, prompt: list[int], new_tokens: int, begun: asyncio.Event | None = None) -> TimedReply:
        sent, arrivals, token_ids = time.perf_counter(), [], []
        async for piece in self._engine.aio.stream(prompt, sampled(new_tokens)):
            arrivals += [time.perf_counter()] * len(piece.token_ids)
            token_ids += piece.token_ids
            if begun:
                begun.set()
        assert len(token_ids) == new_tokens, piece.finish_reason
        counts = {"prompt_tokens": len(prompt), "output_tokens": new_tokens, "cached_tokens": piece.cached_tokens}
        return TimedReply(sent=sent, arrivals=arrivals, ended=arrivals[-1], token_ids=token_ids, **counts)


def run_workload(engine: pdray.Engine, name: str, *, warm_ups: int = 1, repeats: int = 3, **sizes: int) -> Summary:
    workload = WORKLOADS[name].resized(**sizes)
    runs = asyncio.run(workload.repeat(_PythonClient(engine), warm_ups=warm_ups, repeats=repeats))
    return summarise(runs, workload.sizes)


def seconds(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def median_after_warm_up(measure: Callable[[], float], repeats: int = 3) -> float:
    return statistics.median([measure() for _ in range(repeats + 1)][1:])


def median_ms(runs: list[tuple[float, ...]], *names: str) -> Figures:
    """Each column's median. The first run is the warm-up."""
    columns = zip(*runs[1:], strict=True)
    return {name: 1000 * statistics.median(column) for name, column in zip(names, columns, strict=True)}


def record_steps(engine: pdray.Engine, node: str) -> Callable[[], list[tuple[float, float]]]:
    """Times a node's steps from inside it. The result takes the start and end of each since it was last called."""

    def plant(actor: Any) -> None:
        runner, starts = actor._driver.ranks.leader.runner, []
        launch, collect, actor.step_times = type(runner).launch, type(runner).collect, []

        def timed_launch(plan: Any) -> None:
            starts.append(time.monotonic())
            launch(runner, plan)

        def timed_collect() -> Any:
            result = collect(runner)
            actor.step_times.append((starts.pop(0), time.monotonic()))
            return result

        runner.launch, runner.collect = timed_launch, timed_collect

    def take(actor: Any) -> list[tuple[float, float]]:
        times, actor.step_times = actor.step_times, []
        return times

    call = find_actor(engine.name, node).__ray_call__
    ray.get(call.remote(plant))
    return lambda: ray.get(call.remote(take))


def handoff(engine: pdray.Engine, length: int) -> Figures:
    """From the end of the last chunk to the start of the first decode step. Both nodes share one clock."""
    prefill_steps, decode_steps = record_steps(engine, "prefill-0"), record_steps(engine, "decode-0")
    runs = []
    for _ in range(4):
        engine.generate(prompts(1, length), sampled(1))
        chunks, (first, *_) = prefill_steps(), decode_steps()
        runs.append((first[0] - chunks[-1][1], chunks[-1][1] - chunks[0][0]))
    figures = median_ms(runs, "handoff_ms", "prefill_ms")
    return figures | {"share_of_prefill": figures["handoff_ms"] / figures["prefill_ms"]}


def staged_update_gap(engine: pdray.Engine, weights: Any) -> Figures:
    """The longest gap between the steps that make one stream's tokens, while weights are staged and committed."""
    steps = record_steps(engine, "decode-0")

    def gaps(action: Callable[[], object]) -> list[float]:
        steps()
        time.sleep(0.3)
        action()
        time.sleep(0.3)
        ends = [end for _, end in steps()]
        return [later - earlier for earlier, later in pairwise(ends)]

    runs = []
    for _ in range(4):
        stream = engine.stream(prompts(1, 32), sampled(8000))
        next(stream)
        usual = statistics.median(gaps(lambda: None))
        staging = max(gaps(lambda: engine.stage_weights(weights)))
        runs.append((usual, staging, max(gaps(lambda: engine.commit_weights("in_place")))))
        stream.close()
    return median_ms(runs, "usual_gap_ms", "longest_gap_while_staging_ms", "longest_gap_at_commit_ms")


def sleep_stages(engine: pdray.Engine, weights: Any, level: int, prompt_tokens: int) -> Figures:
    """A colocated trainer's step, by stage. The same rollout follows twice, so the first shows what a wake costs it."""

    def rollout() -> None:
        engine.generate(prompts(4, prompt_tokens), sampled(8))

    stages = {
        "sleep_ms": lambda: engine.sleep(level),
        "wake_weights_ms": lambda: engine.wake_up(["weights"]),
        "update_ms": lambda: engine.update_weights(weights),
        "wake_kv_cache_ms": lambda: engine.wake_up(["kv_cache"]),
        "first_rollout_ms": rollout,
        "second_rollout_ms": rollout,
    }
    rollout()
    figures = median_ms([tuple(map(seconds, stages.values())) for _ in range(4)], *stages)
    return figures | {"sleep_and_wake_ms": sum(figures[name] for name in stages if name.startswith(("sleep", "wake")))}


def main(description: str, benchmarks: Mapping[str, Callable[[], Figures]]) -> None:
    """Runs the benchmarks that the command line names, or all, and prints a line of JSON for each."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(benchmarks)}")
    names = parser.parse_args().names or list(benchmarks)
    if unknown := set(names) - set(benchmarks):
        parser.error(f"there is no benchmark named {unknown.pop()!r}")
    for name in names:
        show(name, benchmarks[name]())


def show(name: str, figures: Figures) -> None:
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
    print(json.dumps({name: rounded}), flush=True)
