"""What ten times the work costs, on a model so small that the engine's own costs show."""

import contextlib
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pdray
from benchmarks.measuring import Figures, at_most, main, median_after_warm_up, prompts, sampled, seconds
from pdray.core.node.node import Node
from pdray.protocol.cluster import ClusterState, Endpoint, Member, NodeId
from pdray.protocol.events import Event, Step, StepEnded, WeightsInstalled
from pdray.protocol.geometry import pages_for
from pdray.protocol.plan import Sampling, StepPlan, StepResult
from pdray.protocol.requests import Request, RequestKey, Submit, Version
from pdray.sim.setup import Setup
from tests.models import save_random_model

NOISE = 1.1  # how far over the arithmetic a figure may be
LAYERS, HIDDEN, MLP, HEAD_SIZE = 2, 64, 160, 32  # two query heads share one KV head
KV_BYTES_PER_TOKEN = LAYERS * 2 * HEAD_SIZE * 4


@contextlib.contextmanager
def _engine(kv_tokens: int) -> Iterator[pdray.Engine]:
    """One node of each role."""
    shape = {"num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "intermediate_size": MLP}
    heads = {"num_attention_heads": HIDDEN // HEAD_SIZE, "num_key_value_heads": 1}
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(folder, max_position_embeddings=32768, **shape, **heads)
        with pdray.launch(folder, device="cpu", dtype="float32", kv_tokens=kv_tokens) as engine:
            yield engine


def _cost(engine: pdray.Engine, count: int, length: int) -> Figures:
    """The median time of a batch, and each node's peak resident memory over the repeats."""
    processes = {node["role"]: Path(f"/proc/{node['pid']}") for node in engine.nodes()}
    for process in processes.values():
        (process / "clear_refs").write_text("5")  # resets the peak
    batches = [prompts(count, length) for _ in range(3)]
    taken = statistics.median(seconds(lambda batch=batch: engine.generate(batch, sampled(16))) for batch in batches)
    peaks = {role: re.findall(r"VmHWM:\s*(\d+)", (path / "status").read_text())[0] for role, path in processes.items()}
    return {"seconds": taken, "peak_mb": {role: int(kib) * 1024 / 1e6 for role, kib in peaks.items()}}


def _compared(small: Figures, large: Figures, arithmetic_ratio: float, more_kv_mb: float) -> Figures:
    memory = {
        role: at_most(NOISE * (before + more_kv_mb), large["peak_mb"][role])
        for role, before in small["peak_mb"].items()
    }
    ratio = at_most(NOISE * arithmetic_ratio, large["seconds"] / small["seconds"])
    return {"small": small, "large": large | {"peak_mb": memory}, "time_ratio": ratio}


def requests() -> Figures:
    """256 and 2,560 requests of 80 tokens in one call. The warm-up fills the pool, so no more KV is needed."""
    with _engine(kv_tokens=32768) as engine:
        engine.generate(prompts(512, 80), sampled(16))
        return _compared(_cost(engine, 256, 80), _cost(engine, 2560, 80), 10, 0)


def context() -> Figures:
    """A prompt of 3,200 tokens and one of 32,000, each through a handoff."""

    def multiplications(length: int) -> int:
        weights = HIDDEN * (2 * HIDDEN + 2 * HEAD_SIZE + 3 * MLP)
        return LAYERS * (weights * length + HIDDEN * length**2)

    with _engine(kv_tokens=32768) as engine:
        engine.generate(prompts(1, 3200), sampled(16))
        small, large = _cost(engine, 1, 3200), _cost(engine, 1, 32000)
        moved = sum(node["kv_bytes_received"] for node in engine.nodes())
    assert moved >= 3 * 32000 * KV_BYTES_PER_TOKEN, "the prompts did not go through handoffs"
    more_kv_mb = (32000 - 3200) * KV_BYTES_PER_TOKEN / 1e6
    return _compared(small, large, multiplications(32000) / multiplications(3200), more_kv_mb)


def _turn_microseconds(length: int, num_waiting: int, num_running: int = 16, num_turns: int = 512) -> float:
    """The mean over many decode steps, so that work done once a page counts too. Every step returns at once."""
    name, endpoint = NodeId("decode-0", 1), Endpoint("agent", 0, b"", 0, "cpu", 0, 0, 0, "machine", False)
    new_tokens = 10 * num_turns
    num_pages = num_running * pages_for(length + new_tokens)
    setup = Setup(num_pages=num_pages, max_sequences=num_running, chunk_tokens=8192, max_queued_requests=num_waiting)
    node = Node(setup.node_config(name, "decode"), endpoint, now=0.0)
    events: list[Event] = [
        WeightsInstalled(Version()),
        ClusterState((1, 1), members=(Member(name, "decode", endpoint),)),
    ]
    for number, prompt in enumerate(prompts(num_running + num_waiting, length)):
        events.append(Submit(RequestKey("client", number), Request(prompt, Sampling(), new_tokens, stream=True)))

    def take_events() -> list[Event]:
        taken, events[:] = events[:], []
        return taken

    def step() -> StepPlan:
        (plan,) = [effect.plans[0] for effect in node.turn(take_events, 0.0) if isinstance(effect, Step)]
        events.append(StepEnded([StepResult([7] * len(plan.sampled_rows), [-1.0] * len(plan.sampled_rows))]))
        return plan

    def processor_seconds() -> float:
        began = time.process_time()
        for _ in range(num_turns):
            step()
        return (time.process_time() - began) / num_turns

    while step().counts != [1] * num_running:
        pass
    mean = median_after_warm_up(processor_seconds, repeats=5)
    assert node.counters().load == num_running + num_waiting, "some requests were refused or have ended"
    return 1e6 * mean


def turn() -> Figures:
    """The Python time of `Node.turn` with 16 requests decoding, against their context and the queue behind them."""
    cases = {
        "by_context": {length: _turn_microseconds(length, 16) for length in (3200, 32000)},
        "by_queue_depth": {depth: _turn_microseconds(128, depth) for depth in (400, 4000)},
    }
    return {
        name: {"microseconds": times, "ratio": at_most(NOISE, times[max(times)] / times[min(times)])}
        for name, times in cases.items()
    }


if __name__ == "__main__":
    main(__doc__, {run.__name__: run for run in (requests, context, turn)})
