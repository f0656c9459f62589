"""Qwen3's real shapes with random bfloat16 weights, against the floor that this GPU sets."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

import pdray
from benchmarks.gpu_figures import Figure, Target, rated, timed, with_goal
from benchmarks.gpu_floor import copy_bytes_per_second, limits, matmul_flops_per_second
from benchmarks.gpu_models import LARGE, SMALL, checkpoint
from benchmarks.gpu_setup import DEVICE, main, scaled, without_shared_prefixes
from benchmarks.measuring import (
    handoff,
    median_after_warm_up,
    prompts,
    sampled,
    seconds,
    sleep_stages,
    staged_update_gap,
)

LAYOUTS = {"": 0, ", prefill and decode nodes": 1}  # nodes that share a GPU take turns on it, so they have no target


def launch(folder: str, prefill: int, **settings: Any) -> pdray.Engine:
    torch.cuda.empty_cache()
    return pdray.launch(folder, prefill=prefill, device=DEVICE, dtype="bfloat16", **settings)


def time_of(engine: pdray.Engine, count: int, length: int, new_tokens: int, n: int = 1) -> float:
    params = pdray.SamplingParams(max_new_tokens=new_tokens, ignore_eos=True, n=n)
    return median_after_warm_up(lambda: seconds(lambda: engine.generate(prompts(count, length), params)))


def large() -> Iterator[Figure]:
    """Qwen3-8B: time per token at 1 and 4 requests, a prefill of 8,192 tokens, and a handoff of 4,096."""
    yield from limits()
    length, steps, handed_off = scaled(8192), scaled(256, least=32), scaled(4096)
    token_floor = LARGE.bytes_per_step / copy_bytes_per_second()
    prefill_floor = LARGE.prefill_flops(length) / matmul_flops_per_second()
    with checkpoint(LARGE) as folder:
        for layout, prefill in LAYOUTS.items():
            with launch(folder, prefill) as engine:
                for count in 1, 4:
                    taken = (time_of(engine, count, 128, 1 + steps) - time_of(engine, count, 128, 1)) / steps
                    target = None if prefill else Target(0.75, least=0.55)
                    yield timed(f"Qwen3-8B, a token at batch {count}{layout}", taken, token_floor, target)
                taken, target = time_of(engine, 1, length, 1), None if prefill else Target(0.7, least=0.5)
                yield timed(f"Qwen3-8B, a prefill of {length:,} tokens{layout}", taken, prefill_floor, target)
                if prefill:
                    times = handoff(engine, handed_off)
                    floor = 2 * handed_off * LARGE.kv_bytes_per_token / copy_bytes_per_second()
                    figure = timed(f"Qwen3-8B, a handoff of {handed_off:,} tokens", times["handoff_ms"] / 1000, floor)
                    goal = f"under 5% of its prefill's {times['prefill_ms']:.0f} ms"
                    yield with_goal(figure, goal, times["share_of_prefill"] < 0.05)


def small() -> Iterator[Figure]:
    """Qwen3-0.6B: 256 requests with 100 to 1,024 tokens in and out, beside transformers' `generate_batch`."""
    rng, bounds = random.Random(0), (scaled(100), scaled(1024))
    lengths = [(rng.randint(*bounds), rng.randint(*bounds)) for _ in range(scaled(256))]
    num_tokens, what = sum(new for _, new in lengths), f"Qwen3-0.6B, {len(lengths)} requests"
    kv_tokens_read = sum(new * (2 * length + new) // 2 for length, new in lengths)
    bytes_read = max(new for _, new in lengths) * SMALL.bytes_per_step + kv_tokens_read * SMALL.kv_bytes_per_token
    flops = sum(SMALL.prefill_flops(length) for length, _ in lengths)
    floor = bytes_read / copy_bytes_per_second() + flops / matmul_flops_per_second()

    def batch() -> list[list[int]]:
        return [prompts(1, length)[0] for length, _ in lengths]

    with checkpoint(SMALL) as folder:
        params = [sampled(new) for _, new in lengths]
        for layout, prefill in LAYOUTS.items():
            with launch(folder, prefill) as engine:
                taken = median_after_warm_up(lambda: seconds(lambda: engine.generate(batch(), params)))
            yield rated(what + layout, num_tokens, taken, floor, None if prefill else Target(0.7, least=0.45))

        # It takes one length for the whole batch, so it gets the mean.
        peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE)
        mean = num_tokens // len(lengths)
        config = GenerationConfig(max_new_tokens=mean, do_sample=True, top_k=0, eos_token_id=-1)

        def generate() -> None:
            # It logs a failure and returns what it has, which would pass for speed.
            outputs = peer.generate_batch(batch(), config).values()
            assert sum(len(output.generated_tokens) for output in outputs) == len(lengths) * mean

        taken = median_after_warm_up(lambda: seconds(generate), repeats=1)
    yield rated(f"{what}, transformers' generate_batch", num_tokens, taken * num_tokens / (len(lengths) * mean), floor)


def groups() -> Iterator[Figure]:
    """Qwen3-8B: 16 groups of 16 samples on 4,096-token prompts, with shared-prefix attention and without."""
    count, length, new_tokens = scaled(16), scaled(4096), scaled(256)
    num_tokens, what = count * 16 * new_tokens, f"Qwen3-8B, {count} groups of 16 on {length:,} tokens"
    step_bytes = LARGE.bytes_per_step + (count * length + num_tokens / 2) * LARGE.kv_bytes_per_token
    floor = new_tokens * step_bytes / copy_bytes_per_second()
    floor += count * LARGE.prefill_flops(length) / matmul_flops_per_second()

    def time_taken(folder: str) -> float:
        with launch(folder, prefill=0) as engine:
            return time_of(engine, count, length, new_tokens, n=16)

    with checkpoint(LARGE) as folder:
        with without_shared_prefixes():
            unshared = time_taken(folder)
        yield rated(f"{what}, sharing off", num_tokens, unshared, floor)
        shared = time_taken(folder)
    yield with_goal(rated(what, num_tokens, shared, floor), "twice the speed with sharing off", unshared >= 2 * shared)


def deterministic() -> Iterator[Figure]:
    """Qwen3-8B: the time that `deterministic=True` adds to one request, to a batch and to groups."""
    workloads = {
        "1 request": (1, scaled(128), scaled(128), 1),
        "a batch of 64": (scaled(64), scaled(1024), scaled(128), 1),
        "8 groups of 16": (scaled(8), scaled(2048), scaled(128), 16),
    }

    def times(folder: str, **settings: bool) -> list[float]:
        with launch(folder, prefill=0, **settings) as engine:
            return [time_of(engine, *sizes) for sizes in workloads.values()]

    with checkpoint(LARGE) as folder:
        for name, off, on in zip(workloads, times(folder), times(folder, deterministic=True), strict=True):
            figure = Figure(f"Qwen3-8B, {name}: the time that determinism adds", 100 * (on / off - 1), "%")
            yield with_goal(figure, "at most 20%", on <= 1.2 * off)


def speculation() -> Iterator[Figure]:
    """Qwen3-8B: the gain of `speculation=True`. Random weights copy no prompt, so a bias makes one stream repeat."""
    repeating = pdray.SamplingParams(max_new_tokens=scaled(512, least=64), temperature=0, logit_bias={7: 100})
    goals = {"a stream that repeats": 1.5, "a batch of 64": 0.9, "2 groups of 8": 0.9}

    def times(folder: str, **settings: bool) -> list[float]:
        with launch(folder, prefill=0, **settings) as engine:
            return [
                median_after_warm_up(lambda: seconds(lambda: engine.generate(prompts(1, scaled(128)), repeating))),
                time_of(engine, scaled(64), scaled(1024), scaled(128)),
                time_of(engine, 2, scaled(2048), scaled(256), n=8),
            ]

    with checkpoint(LARGE) as folder:
        for (name, goal), off, on in zip(goals.items(), times(folder), times(folder, speculation=True), strict=True):
            figure = Figure(f"Qwen3-8B, {name}: the speed with speculation", off / on, "times")
            yield with_goal(figure, f"at least {goal:g} times", off >= goal * on)


def update() -> Iterator[Figure]:
    """Qwen3-8B: token gaps during a staged `in_place` update from a trainer on the same GPU."""
    step_floor = LARGE.bytes_per_step / copy_bytes_per_second()
    with checkpoint(LARGE) as folder:
        weights = dict(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE).named_parameters())
        copy_floor = 2 * sum(tensor.nbytes for tensor in weights.values()) / copy_bytes_per_second()
        with launch(folder, prefill=0, kv_tokens=16_384) as engine:
            gaps = staged_update_gap(engine, weights)
            yield timed("Qwen3-8B, the usual token gap", gaps["usual_gap_ms"] / 1000, step_floor)
            for when, floor in ("while_staging", step_floor), ("at_commit", step_floor + copy_floor):
                gap = gaps[f"longest_gap_{when}_ms"] / 1000
                figure = timed(f"Qwen3-8B, the longest token gap {when.replace('_', ' ')}", gap, floor)
                yield with_goal(figure, "under 100 ms", gap < 0.1)
            taken = median_after_warm_up(lambda: seconds(lambda: engine.update_weights(weights)))
            # Into the writer's buffer, the node's staging, and its weights.
            yield timed("Qwen3-8B, a whole update of an idle engine", taken, 3 * copy_floor)


def sleep() -> Iterator[Figure]:
    """Qwen3-8B: each stage of a colocated step, what a sleeping rank holds, and a handoff before and after."""

    def used_bytes() -> int:
        torch.cuda.empty_cache()
        used = [total - free for free, total in map(torch.cuda.mem_get_info, range(torch.cuda.device_count()))]
        return sum(used)

    with checkpoint(LARGE) as folder:
        weights = dict(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE).named_parameters())
        own_bytes = used_bytes()
        with launch(folder, prefill=1, memory_fraction=0.7) as engine:
            yield Figure("Qwen3-8B, a handoff before sleeping", handoff(engine, scaled(4096))["handoff_ms"], "ms")
            engine.sleep(2)
            held = (used_bytes() - own_bytes) / 2e9
            yield with_goal(Figure("Qwen3-8B, held by a sleeping rank", held, "GB"), "under 1 GB", held < 1)
            engine.wake_up()
            engine.update_weights(weights)
            for level in 2, 1:
                for stage, taken in sleep_stages(engine, weights, level, scaled(2048)).items():
                    figure = Figure(f"Qwen3-8B, level {level}, {stage[:-3].replace('_', ' ')}", taken, "ms")
                    yield with_goal(figure, "under 1 s", taken < 1000) if stage == "sleep_and_wake_ms" else figure
            yield Figure("Qwen3-8B, a handoff after waking", handoff(engine, scaled(4096))["handoff_ms"], "ms")


if __name__ == "__main__":
    main(__doc__, large, small, groups, deterministic, speculation, update, sleep)
