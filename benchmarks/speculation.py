"""What `speculation=True` gains or costs on this machine's cores, with SmolLM2-135M."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

import pdray
from benchmarks.measuring import SMOL, Figures, at_least, main, run_workload, seconds

NO_SLOWER = 0.9
QUESTIONS = [
    "A shop sells pens at 3 dollars each and books at 7 dollars each. What do 4 pens and 2 books cost? Explain.",
    "Write a Python function that checks whether a number is prime.",
    "A train goes 60 miles in 1.5 hours. How far does it go in 4 hours? Think step by step.",
    "Why is the sky blue?",
]

Workload = Callable[[pdray.Engine, int], float]
"""Takes the round's number, and returns output tokens a second."""


def repeating() -> Figures:
    """One greedy stream of 200 tokens that copies its prompt, which is a passage of this project's licence."""
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()

    def run(engine: pdray.Engine, number: int) -> float:
        passage = words[200 * number :][:190]
        prompt = f"{' '.join(passage)}\n\nThe same again:\n\n{' '.join(passage[:12])}"
        params = pdray.SamplingParams(max_new_tokens=200, temperature=0, ignore_eos=True)
        return 200 / seconds(lambda: list(engine.stream(prompt, params)))

    return _compare({"one stream": run}, 1.5)


def sampled() -> Figures:
    """Answers of up to 192 tokens at temperature 1: four groups of 8 at once, and one group of 4."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)

    def run(count: int, n: int, engine: pdray.Engine, number: int) -> float:
        params, results = pdray.SamplingParams(max_new_tokens=192, n=n, sampling_seed=number), []
        taken = seconds(lambda: results.extend(engine.generate((2 * prompts)[number % 4 :][:count], params)))
        return sum(len(result.token_ids) for result in results) / taken

    return _compare({"4 groups of 8": partial(run, 4, 8), "1 group of 4": partial(run, 1, 4)}, NO_SLOWER)


def single() -> Figures:
    """`pdray bench`'s workload of one request. It is over in seconds, so it takes more rounds to see through noise."""
    return _compare({"single": partial(_bench, "single")}, NO_SLOWER, rounds=15)


def standard() -> Figures:
    """`pdray bench`'s `batch` and `groups`, whose prompts are random tokens too."""
    return _compare({name: partial(_bench, name) for name in ("batch", "groups")}, NO_SLOWER)


def _bench(name: str, engine: pdray.Engine, number: int) -> float:
    return run_workload(engine, name, warm_ups=0, repeats=1).tokens_per_second


def _compare(workloads: dict[str, Workload], target: float, rounds: int = 3) -> Figures:
    """An engine with the setting and one without take turns."""
    figures = {}
    with _engine(speculation=False) as plain, _engine(speculation=True) as drafting:
        for name, run in workloads.items():
            before = _drafts(drafting)
            rates = [(run(plain, number), run(drafting, number)) for number in range(rounds)]
            accepted, rejected = (now - then for now, then in zip(_drafts(drafting), before, strict=True))
            figures[name] = {
                "off": statistics.median(off for off, _ in rates),
                "on": statistics.median(on for _, on in rates),
                "speed_up": at_least(target, statistics.median(on / off for off, on in rates)),
                "drafts_accepted": accepted,
                "drafts_rejected": rejected,
            }
    return figures


@contextlib.contextmanager
def _engine(speculation: bool) -> Iterator[pdray.Engine]:
    with pdray.launch(SMOL, prefill=0, device="cpu", kv_tokens=16_384, speculation=speculation) as engine:
        run_workload(engine, "batch", warm_ups=0, repeats=1, prompt_tokens=16, new_tokens=2)
        yield engine


def _drafts(engine: pdray.Engine) -> tuple[int, int]:
    (node,) = engine.nodes()
    return node["drafts_accepted"], node["drafts_rejected"]


if __name__ == "__main__":
    main(__doc__, {run.__name__: run for run in (repeating, sampled, single, standard)})
