"""Qwen3's real shapes with random bfloat16 weights, against the floor that this GPU sets."""

import random
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

import pdray
from benchmarks.gpu_floor import copy_bytes_per_second, matmul_flops_per_second
from benchmarks.gpu_models import LARGE, SMALL, checkpoint
from benchmarks.gpu_setup import DEVICE, main, scaled, without_shared_prefixes
from benchmarks.measuring import (
    Figures,
    at_least,
    at_most,
    handoff,
    median_after_warm_up,
    prompts,
    sampled,
    seconds,
    staged_update_gap,
)

LAYOUTS = {"undivided": 0, "prefill_and_decode": 1}


def launch(folder: str, prefill: int, **settings: Any) -> pdray.Engine:
    torch.cuda.empty_cache()
    return pdray.launch(folder, prefill=prefill, device=DEVICE, dtype="bfloat16", **settings)


def time_of(engine: pdray.Engine, count: int, length: int, new_tokens: int, n: int = 1) -> float:
    params = pdray.SamplingParams(max_new_tokens=new_tokens, ignore_eos=True, n=n)
    return median_after_warm_up(lambda: seconds(lambda: engine.generate(prompts(count, length), params)))


def share_of_floor(share: float, target: float, prefill: int) -> Figures:
    """Nodes that share one GPU take turns on it, so only an undivided node has a target."""
    return {"share_of_floor": share if prefill else at_least(target, share)}


def large() -> Figures:
    """Qwen3-8B: time per token at 1 and 4 requests, a prefill of 8,192 tokens, and a handoff of 4,096."""
    length, steps = scaled(8192), scaled(256)
    token_floor = LARGE.bytes_per_step / copy_bytes_per_second()
    prefill_floor = LARGE.prefill_flops(length) / matmul_flops_per_second()
    figures: Figures = {"token_floor_ms": 1000 * token_floor, "prefill_floor_ms": 1000 * prefill_floor}
    with checkpoint(LARGE) as folder:
        for layout, prefill in LAYOUTS.items():
            with launch(folder, prefill) as engine:
                taken = time_of(engine, 1, length, 1)
                row = {"prefill": {"ms": 1000 * taken} | share_of_floor(prefill_floor / taken, 0.7, prefill)}
                for count in 1, 4:
                    taken = (time_of(engine, count, 128, 1 + steps) - time_of(engine, count, 128, 1)) / steps
                    share = share_of_floor(token_floor / taken, 0.75, prefill)
                    row[f"{count}_requests"] = {"token_ms": 1000 * taken} | share
                if prefill:
                    times = handoff(engine, scaled(4096))
                    row["handoff"] = times | {"share_of_prefill": at_most(0.05, times["share_of_prefill"])}
            figures[layout] = row
    return figures


def small() -> Figures:
    """Qwen3-0.6B: 256 requests with 100 to 1,024 tokens in and out, beside transformers' `generate_batch`."""
    rng, limits = random.Random(0), (scaled(100), scaled(1024))
    lengths = [(rng.randint(*limits), rng.randint(*limits)) for _ in range(scaled(256))]
    num_tokens = sum(new for _, new in lengths)
    kv_tokens_read = sum(new * (2 * length + new) // 2 for length, new in lengths)
    bytes_read = max(new for _, new in lengths) * SMALL.bytes_per_step + kv_tokens_read * SMALL.kv_bytes_per_token
    flops = sum(SMALL.prefill_flops(length) for length, _ in lengths)
    floor = bytes_read / copy_bytes_per_second() + flops / matmul_flops_per_second()
    figures: Figures = {"floor_tokens_per_second": num_tokens / floor}

    def batch() -> list[list[int]]:
        return [prompts(1, length)[0] for length, _ in lengths]

    with checkpoint(SMALL) as folder:
        params = [sampled(new) for _, new in lengths]
        for layout, prefill in LAYOUTS.items():
            with launch(folder, prefill) as engine:
                taken = median_after_warm_up(lambda: seconds(lambda: engine.generate(batch(), params)))
            figures[layout] = {"tokens_per_second": num_tokens / taken} | share_of_floor(floor / taken, 0.7, prefill)

        # It takes one length for the whole batch, so it gets the mean.
        peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE)
        mean = num_tokens // len(lengths)
        config = GenerationConfig(max_new_tokens=mean, do_sample=True, top_k=0, eos_token_id=-1)

        def generate() -> None:
            # It logs a failure and returns what it has, which would pass for speed.
            outputs = peer.generate_batch(batch(), config).values()
            assert sum(len(output.generated_tokens) for output in outputs) == len(lengths) * mean

        taken = median_after_warm_up(lambda: seconds(generate), repeats=1)
    return figures | {"transformers_tokens_per_second": len(lengths) * mean / taken}


def groups() -> Figures:
    """Qwen3-8B: 16 groups of 16 samples on 4,096-token prompts, with shared-prefix attention and without."""
    count, new_tokens = scaled(16), scaled(256)

    def speed(folder: str) -> float:
        with launch(folder, prefill=0) as engine:
            return count * 16 * new_tokens / time_of(engine, count, scaled(4096), new_tokens, n=16)

    with checkpoint(LARGE) as folder:
        shared = speed(folder)
        with without_shared_prefixes():
            unshared = speed(folder)
    return {"tokens_per_second": shared, "with_sharing_off": unshared, "ratio": at_least(2, shared / unshared)}


def update() -> Figures:
    """Qwen3-8B: token gaps during a staged `in_place` update from a trainer on the same GPU."""
    with checkpoint(LARGE) as folder:
        trainer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE)
        with launch(folder, prefill=0, kv_tokens=16_384) as engine:
            gaps = staged_update_gap(engine, dict(trainer.named_parameters()))
    return gaps | {"longest_gap_ms": at_most(100, max(gaps.values()))}


if __name__ == "__main__":
    main(__doc__, large, small, groups, update)
