"""What grammars and sampling masks cost the samples that run beside them."""

import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import psutil
from huggingface_hub import hf_hub_download

import pdray
from benchmarks.measuring import SMOL, Figures, at_most, main, prompts, sampled
from pdray.client.grammars.checker import GrammarChecker
from pdray.client.text.vocabulary import Vocabulary
from pdray.model.sampling.matcher import Matcher, compile_grammar, grammar_tokenizer
from pdray.protocol.grammar import Grammar
from pdray.protocol.plan import Sampling
from pdray.protocol.validation import Limits

ROWS, NEW_TOKENS, ROUNDS = 8, 24, 7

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
        wall, processor = (sorted(each[name][at] / each[first][at] for each in rounds[1:]) for at in (0, 1))
        figures[name] = {
            "latency_ratio": at_most(1.05, statistics.median(wall)) | {"range": (wall[0], wall[-1])},
            "node_processor_ratio": {"figure": statistics.median(processor), "range": (processor[0], processor[-1])},
        }
    return figures


def beside(overlap: bool = False) -> Figures:
    """Eight free samples share their steps with eight more, which are free too, or keep to a schema."""
    free, constrained = sampled(NEW_TOKENS), pdray.SamplingParams(max_new_tokens=NEW_TOKENS, json_schema=_ENDLESS)
    with pdray.launch(SMOL, prefill=0, kv_tokens=4096, overlap=overlap) as engine:
        kinds = {
            "free": lambda: engine.generate(prompts(2 * ROWS, 2), free),
            "constrained": lambda: engine.generate(prompts(2 * ROWS, 2), [free] * ROWS + [constrained] * ROWS),
        }
        return _alternating(engine, kinds)


def beside_with_overlap() -> Figures:
    return beside(overlap=True)


def masks() -> Figures:
    """Eight samples with `top_p=0.95`, with and without their sampling masks."""
    params = pdray.SamplingParams(max_new_tokens=NEW_TOKENS, ignore_eos=True, top_p=0.95)
    with pdray.launch(SMOL, prefill=0, kv_tokens=4096) as engine:
        kinds = {
            "plain": lambda: engine.generate(prompts(ROWS, 2), params),
            "with_masks": lambda: engine.generate(prompts(ROWS, 2), params, return_sampling_mask=True),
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


def host_time() -> Figures:
    """What a GPU node's step would wait for: 256 masks over SmolLM3's vocabulary. It needs only that tokenizer."""
    rows, steps, vocab_size, eos = 256, 64, 128_256, 128_012
    tokenizer_json = Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "tokenizer.json")).read_text()
    began = time.process_time()
    tokenizer = grammar_tokenizer(tokenizer_json, vocab_size, [eos])
    figures: Figures = {"tokenizer_seconds": time.process_time() - began}
    checker = GrammarChecker(Vocabulary(tokenizer_json), Limits(vocab_size, 4096, 4096, (eos,)))
    grammar = Grammar("json_schema", checker.judge(Grammar("json_schema", json.dumps(_ENDLESS))).lark)
    start, sampling = (
        compile_grammar(tokenizer, grammar.text),
        Sampling(stop_token_ids=frozenset([eos]), grammar=grammar),
    )
    matchers = [Matcher(start, sampling, [eos]) for _ in range(rows)]
    record = {"name": "Augusta Ada King, Countess of Lovelace", "age": 36, "role": "admin"}
    costs = []
    for token in tokenizer.tokenize_str(json.dumps([record] * steps))[:steps]:
        began = time.thread_time()
        for matcher in matchers:
            matcher.accept([token])
            matcher.allowed()
        costs.append(1e6 * (time.thread_time() - began) / rows)
    return figures | {
        "us_per_mask": {"mean": statistics.mean(costs), "median": statistics.median(costs), "max": max(costs)}
    }


if __name__ == "__main__":
    main(__doc__, {run.__name__: run for run in (beside, beside_with_overlap, compiling, masks, host_time)})
