"""What grammars and sampling masks cost the samples that run beside them."""

import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import psutil

import pdray
from benchmarks.measuring import SMOL, Figures, at_most, main, prompts, sampled

ROWS, NEW_TOKENS, ROUNDS = 8, 48, 9

_RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "role": {"enum": ["admin", "guest"]}},
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}
_ENDLESS = {"type": "array", "items": _RECORD, "minItems": 100}  # so that every sample runs to its length


def _alternating(engine: pdray.Engine, kinds: dict[str, Callable[[], list[pdray.Result]]]) -> Figures:
    """Each kind's free samples, against the first kind's in the same round. Other load then weighs on all alike."""
    node = psutil.Process(engine.nodes()[0]["pid"])
    rounds = []
    for _ in range(1 + ROUNDS):
        costs = {}
        for name, run in kinds.items():
            before = sum(node.cpu_times()[:2])
            latency = max(result.e2e_latency for result in run()[:ROWS])
            costs[name] = latency, sum(node.cpu_times()[:2]) - before
        rounds.append(costs)
    first, *others = kinds
    figures: Figures = {
        f"{first}_ms_per_token": 1000 * statistics.median(each[first][0] for each in rounds) / NEW_TOKENS
    }
    for name in others:
        wall, processor = (statistics.median(each[name][at] / each[first][at] for each in rounds[1:]) for at in (0, 1))
        figures[name] = {"latency_ratio": at_most(1.05, wall), "node_processor_ratio": processor}
    return figures


def beside() -> Figures:
    """Eight free samples share their steps with eight more, which are free too, or keep to a schema."""
    figures = {}
    for overlap in False, True:
        with pdray.launch(SMOL, prefill=0, kv_tokens=4096, overlap=overlap) as engine:

            def run(others: pdray.SamplingParams, engine: pdray.Engine = engine) -> Callable[[], list[pdray.Result]]:
                params = [sampled(NEW_TOKENS)] * ROWS + [others] * ROWS
                return lambda: engine.generate(prompts(2 * ROWS, 8), params)

            constrained = pdray.SamplingParams(max_new_tokens=NEW_TOKENS, json_schema=_ENDLESS)
            kinds = {"free": run(sampled(NEW_TOKENS)), "constrained": run(constrained)}
            figures["overlap" if overlap else "no_overlap"] = _alternating(engine, kinds)
    return figures


def masks() -> Figures:
    """Eight samples with `top_p=0.95`, with and without their sampling masks."""
    params = pdray.SamplingParams(max_new_tokens=NEW_TOKENS, ignore_eos=True, top_p=0.95)
    with pdray.launch(SMOL, prefill=0, kv_tokens=4096) as engine:
        kinds = {
            "plain": lambda: engine.generate(prompts(ROWS, 8), params),
            "with_masks": lambda: engine.generate(prompts(ROWS, 8), params, return_sampling_mask=True),
        }
        return _alternating(engine, kinds)


def compiling() -> Figures:
    """A stream's longest gap between tokens, beside a free sample and beside one with a new, large schema."""
    numbers = count()

    def large_schema() -> str:
        number = next(numbers)
        properties = {f"p{index}": {"type": "string", "pattern": f"^{number}-{index}[a-z]+$"} for index in range(1000)}
        return json.dumps({"type": "object", "properties": properties})

    with pdray.launch(SMOL, prefill=0, kv_tokens=4096) as engine:

        def longest_gap(schema: str | None) -> tuple[float, float]:
            stream, gaps = engine.stream(prompts(1, 8), sampled(4000)), []
            next(stream)
            with ThreadPoolExecutor(1) as thread:
                began = last = time.perf_counter()
                other = thread.submit(engine.generate, prompts(1, 8), {"max_new_tokens": 1, "json_schema": schema})
                while not other.done():
                    next(stream)
                    gaps.append(time.perf_counter() - last)
                    last += gaps[-1]
                other.result()
            stream.close()
            return 1000 * max(gaps), 1000 * (last - began)

        rounds = [(*longest_gap(None), *longest_gap(large_schema())) for _ in range(6)][1:]
    names = "longest_gap_ms_beside_free", "free_sample_ms", "longest_gap_ms_beside_compiling", "constrained_sample_ms"
    return dict(zip(names, map(statistics.median, zip(*rounds, strict=True)), strict=True))


if __name__ == "__main__":
    main(__doc__, {run.__name__: run for run in (beside, compiling, masks)})
