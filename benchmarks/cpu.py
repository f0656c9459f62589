"""SmolLM2-135M on this machine's cores, through the Python client, beside transformers."""

import asyncio
import statistics
import subprocess
import sys
import time
from itertools import pairwise

import numpy as np
import psutil
import torch
from transformers import AutoModelForCausalLM

import pdray
from benchmarks.measuring import (
    SMOL,
    Figures,
    handoff,
    main,
    median_after_warm_up,
    median_ms,
    prompts,
    record_steps,
    sampled,
    seconds,
    staged_update_gap,
)
from pdray.model.hardware import has_native_bfloat16

DTYPE = torch.bfloat16 if has_native_bfloat16() else torch.float32
NEW_TOKENS = 64
WORKLOADS = {"single": (1, 128, 1), "batch": (32, 256, 1), "groups": (4, 512, 8)}  # prompts, length, copies


def throughput() -> Figures:
    """Output tokens a second. The two take turns, so that a noisy neighbour slows both."""
    peer, figures = AutoModelForCausalLM.from_pretrained(SMOL, dtype=DTYPE), {"dtype": str(DTYPE)}
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    with pdray.launch(SMOL, prefill=0, device="cpu") as engine:
        for name, (count, length, copies) in WORKLOADS.items():
            ours, theirs = [], []
            for _ in range(4):
                batch = [list(prompt) for prompt in prompts(count, length) for _ in range(copies)]
                ours.append(seconds(lambda: engine.generate(batch, sampled(NEW_TOKENS))))  # noqa: B023
                if copies == 1:
                    ids = torch.tensor(batch)
                    theirs.append(seconds(lambda: peer.generate(ids, attention_mask=ids > 0, **options)))  # noqa: B023
            row = figures[name] = {"pdray": len(batch) * NEW_TOKENS / statistics.median(ours[1:])}
            if theirs:
                row["transformers"] = len(batch) * NEW_TOKENS / statistics.median(theirs[1:])
                row["ratio"] = row["pdray"] / row["transformers"]
    return figures


def disaggregation() -> Figures:
    """Token gaps of 8 streams while 2,000-token prompts keep arriving, a core to each of two nodes."""

    async def gaps_of(engine: pdray.Engine) -> list[float]:
        arrivals: dict[int, list[float]] = {}

        async def interfere() -> None:
            while True:
                await engine.generate_async(prompts(1, 2000), sampled(1))

        async with asyncio.TaskGroup() as tasks:
            async for piece in engine.stream_async(prompts(8, 32), sampled(100)):
                if not arrivals:
                    interference = tasks.create_task(interfere())
                arrivals.setdefault(piece.prompt_index, []).append(time.perf_counter())
            interference.cancel()
        return [later - earlier for times in arrivals.values() for earlier, later in pairwise(times)]

    figures = {}
    for name, (prefill, decode) in {"prefill_and_decode": (1, 1), "two_undivided": (0, 2)}.items():
        with pdray.launch(SMOL, prefill=prefill, decode=decode, device="cpu") as engine:
            engine.generate(prompts(2, 600), sampled(4))
            median, worst = np.percentile(asyncio.run(gaps_of(engine)), [50, 99])
            figures[name] = {"median_gap_ms": 1000 * median, "p99_gap_ms": 1000 * worst}
    return figures


def handoff_time() -> Figures:
    with pdray.launch(SMOL, device="cpu") as engine:
        return handoff(engine, 2000)


def pause() -> Figures:
    """With 64 requests decoding. What counts is the time beyond the step that was running."""
    with pdray.launch(SMOL, device="cpu") as engine:
        steps, runs = record_steps(engine, "decode-0"), []
        for _ in range(6):
            stream = engine.stream(prompts(64, 16), sampled(1000))
            for _ in range(64 * 8):
                next(stream)
            called = time.monotonic()
            engine.pause_generation("retract")
            returned, (*_, (start, end)) = time.monotonic(), steps()
            runs.append((returned - called, end - start, returned - max(called, end)))
            stream.close()
            engine.continue_generation()
    return median_ms(runs, "pause_ms", "step_ms", "after_the_step_ms")


def update() -> Figures:
    """From a trainer's tensors, in the serving type, to both nodes committed."""
    weights = dict(AutoModelForCausalLM.from_pretrained(SMOL, dtype=DTYPE).named_parameters())
    source = torch.cat([tensor.detach().flatten() for tensor in weights.values()])
    target = source.clone()
    with pdray.launch(SMOL, device="cpu") as engine:
        copy = median_after_warm_up(lambda: seconds(lambda: target.copy_(source)))
        whole = median_after_warm_up(lambda: seconds(lambda: engine.update_weights(weights)))
        figures = {"update_ms": 1000 * whole, "one_copy_ms": 1000 * copy, "copies_per_node": whole / copy / 2}
        return figures | staged_update_gap(engine, weights)


def memory() -> Figures:
    """A node's resident memory after the batch workload, beyond its libraries, its weights and its KV pool."""
    bare = "import psutil, pdray.actors.node_actor; print(psutil.Process().memory_info().rss)"
    libraries = int(subprocess.check_output([sys.executable, "-c", bare]))
    peer = AutoModelForCausalLM.from_pretrained(SMOL, dtype=DTYPE)
    weights = sum(tensor.nbytes for tensor in peer.parameters())
    config, kv_tokens = peer.config, 8192
    pool = kv_tokens * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * DTYPE.itemsize
    with pdray.launch(SMOL, prefill=0, device="cpu", kv_tokens=kv_tokens) as engine:
        engine.generate(prompts(32, 256), sampled(NEW_TOKENS))  # enough to touch every page
        resident = psutil.Process(engine.nodes()[0]["pid"]).memory_info().rss
    return {"resident_mb": resident / 1e6, "beyond_mb": (resident - libraries - weights - pool) / 1e6}


def idle() -> Figures:
    """Every process of an engine with one node of each role and a gateway: Ray's and this one included."""
    with pdray.launch(SMOL, device="cpu", port=0) as engine:
        engine.generate(prompts(1, 128), sampled(4))
        time.sleep(2)
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        before = sum(sum(process.cpu_times()[:2]) for process in family)
        time.sleep(20)
        used = sum(sum(process.cpu_times()[:2]) for process in family) - before
    return {"processes": len(family), "percent_of_one_core": 100 * used / 20}


if __name__ == "__main__":
    main(
        __doc__, {run.__name__: run for run in (throughput, disaggregation, handoff_time, pause, update, memory, idle)}
    )
