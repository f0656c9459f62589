"""How soon a batch of groups ends: the busiest node's steps, over the fewest that any schedule could take."""

import sys
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import pdray
from benchmarks.measuring import SMOL, Figures, at_most, main, prompts, run_workload, sampled
from pdray.bench.workloads import heavy_tailed_lengths
from pdray.core.node import queue_order
from pdray.policies.balancing import MovePolicy
from pdray.protocol.plan import Sampling
from pdray.protocol.requests import Request
from pdray.sim.cluster import Cluster
from pdray.sim.model import VOCABULARY
from pdray.sim.setup import Setup
from tests.models import save_random_model

TARGET = 1.15
PROMPT_TOKENS = 32

Lengths = list[list[int]]


class Outcome(NamedTuple):
    steps_over_bound: float
    time_over_bound: float  # in mean steps, so idle nodes and messages count too


def two_kinds(seed: int) -> Lengths:
    """One prompt in five is hard, and its samples run about eight times as long."""
    uniform = Random(seed).uniform
    typical = [uniform(60, 140) if uniform(0, 1) < 0.2 else uniform(5, 20) for _ in range(32)]
    return [[round(length * uniform(0.6, 1.4)) for _ in range(8)] for length in typical]


SHAPES: dict[str, Callable[[int], Lengths]] = {"lognormal": heavy_tailed_lengths, "two_kinds": two_kinds}


def bound(lengths: Lengths, num_slots: int) -> float:
    return max(*map(max, lengths), sum(map(sum, lengths)) / num_slots)


def simulate(shape: Callable[[int], Lengths], seed: int, num_clients: int = 0) -> Outcome:
    """With `num_clients`, each sample is a request of its own, sent through any of that many."""
    setup = Setup(prefill=0, decode=4, max_sequences=8, num_pages=512, chunk_tokens=512)
    cluster, random, lengths = Cluster(setup, seed), Random(seed), shape(seed)
    clients = [cluster.connect() for _ in range(num_clients)]
    cluster.run_for(1)  # for them to hear of the nodes
    began, requests = cluster.now, []
    for group in lengths:
        prompt = random.choices(range(VOCABULARY), k=PROMPT_TOKENS)
        requests += [Request(prompt, Sampling(), length, index) for index, length in enumerate(group)]
    for batch in [[request] for request in requests] if clients else [requests]:
        random.choice(clients or [cluster.client]).submit(batch)
        cluster.run_for(0.0003)
    cluster.finish(*cluster.streams)
    assert all(stream.succeeded for stream in cluster.streams)
    fewest, steps = bound(lengths, 32), max(len(node.steps) for node in cluster.nodes.values())
    return Outcome(steps / fewest, (cluster.now - began) / setup.step_seconds / fewest)


def simulated() -> Figures:
    """Four nodes of 8 slots, over 20 seeds."""
    figures = {}
    for name, shape in SHAPES.items():
        for way, num_clients in {"one_call": 0, "separate_requests": 1, "two_clients": 2}.items():
            steps, times = zip(*(simulate(shape, seed, num_clients) for seed in range(20)), strict=True)
            ratio = at_most(TARGET, median(steps)) if name == "lognormal" else median(steps)
            figures[f"{name}_{way}"] = {"median": ratio, "worst": max(steps), "median_time": median(times)}
    return figures


def unscheduled() -> Figures:
    """The same in one call, if samples start in order and never move."""
    figures = {}
    with (
        mock.patch.object(queue_order, "standing", lambda **_: (0,)),
        mock.patch.multiple(
            MovePolicy, count_waiting=lambda *_: 0, count_running=lambda *_: 0, longer_than=lambda *_: None
        ),
    ):
        for name, shape in SHAPES.items():
            steps = [simulate(shape, seed).steps_over_bound for seed in range(20)]
            figures[name] = {"median": median(steps), "worst": max(steps)}
    return figures


def real(model: str = SMOL) -> Figures:
    """Two nodes of 16 slots, over 5 seeds. Each sample is a request of its own.

    The seeds ask for 34,000 tokens in all, which takes SmolLM2 some minutes on a CPU.
    """
    ratios = []
    with pdray.launch(model, prefill=0, decode=2, max_running_requests=16, kv_tokens=8192) as engine:
        run_workload(engine, "groups", warm_ups=0, repeats=1, prompt_tokens=PROMPT_TOKENS, new_tokens=2)
        for seed, lengths in enumerate(map(heavy_tailed_lengths, range(5))):
            print(f"Seed {seed}, {sum(map(sum, lengths)):,} tokens: ", end="", file=sys.stderr, flush=True)
            before = {node["name"]: node["steps"] for node in engine.nodes()}
            groups = zip(prompts(len(lengths), PROMPT_TOKENS), lengths, strict=True)
            batch = [(list(prompt), sampled(length)) for prompt, group in groups for length in group]
            engine.generate([prompt for prompt, _ in batch], [params for _, params in batch])
            ratios.append(max(node["steps"] - before[node["name"]] for node in engine.nodes()) / bound(lengths, 32))
            print(f"{ratios[-1]:.2f}", file=sys.stderr)
    return {"median": at_most(TARGET, median(ratios)), "by_seed": ratios}


def tiny() -> Figures:
    """The same with a tiny random model, whose short steps leave a move less time."""
    with TemporaryDirectory() as folder:
        return real(str(save_random_model(Path(folder))))


if __name__ == "__main__":
    main(__doc__, {"simulated": simulated, "unscheduled": unscheduled, "real": real, "tiny": tiny})
