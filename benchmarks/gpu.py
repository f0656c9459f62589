"""Qwen3's real shapes with random bfloat16 weights, against the floor that this GPU sets."""

import contextlib
import random
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, Qwen3Config

import pdray
from benchmarks.gpu_floor import copy_bytes_per_second, matmul_flops_per_second
from benchmarks.measuring import (
    Figures,
    handoff,
    main,
    median_after_warm_up,
    prompts,
    sampled,
    seconds,
    staged_update_gap,
)

LAYOUTS = {"undivided": 0, "prefill_and_decode": 1}


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    mlp: int
    heads: int
    tied: bool
    vocabulary: int = 151_936

    @property
    def layer_weights(self) -> int:
        return self.layers * self.hidden * (128 * (2 * self.heads + 2 * 8) + 3 * self.mlp)

    @property
    def bytes_per_step(self) -> int:
        return 2 * (self.layer_weights + self.vocabulary * self.hidden)

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.layers * 2 * 8 * 128

    def prefill_flops(self, length: int) -> int:
        return 2 * self.layer_weights * length + 2 * self.layers * self.heads * 128 * length**2


SMALL, LARGE = Shape(28, 1024, 3072, 16, tied=True), Shape(36, 4096, 12288, 32, tied=False)


@contextlib.contextmanager
def checkpoint(shape: Shape) -> Iterator[str]:
    config = Qwen3Config(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.mlp,
        num_attention_heads=shape.heads,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied,
        max_position_embeddings=16_384,
    )
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        with torch.device("cuda"):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        yield folder


def launch(folder: str, prefill: int, **settings: Any) -> pdray.Engine:
    torch.cuda.empty_cache()
    return pdray.launch(folder, prefill=prefill, device="cuda", dtype="bfloat16", **settings)


def time_of(engine: pdray.Engine, count: int, length: int, new_tokens: int, n: int = 1) -> float:
    params = pdray.SamplingParams(max_new_tokens=new_tokens, ignore_eos=True, n=n)
    return median_after_warm_up(lambda: seconds(lambda: engine.generate(prompts(count, length), params)))


def large() -> Figures:
    """Qwen3-8B: time per token at 1 and 4 requests, a prefill of 8,192 tokens, and a handoff of 4,096."""
    token_floor = LARGE.bytes_per_step / copy_bytes_per_second()
    prefill_floor = LARGE.prefill_flops(8192) / matmul_flops_per_second()
    figures: Figures = {"token_floor_ms": 1000 * token_floor, "prefill_floor_ms": 1000 * prefill_floor}
    with checkpoint(LARGE) as folder:
        for layout, prefill in LAYOUTS.items():
            with launch(folder, prefill) as engine:
                row = figures[layout] = {"prefill_share_of_floor": prefill_floor / time_of(engine, 1, 8192, 1)}
                for count in 1, 4:
                    per_token = (time_of(engine, count, 128, 257) - time_of(engine, count, 128, 1)) / 256
                    row[f"{count}_requests"] = {"token_ms": 1000 * per_token, "share_of_floor": token_floor / per_token}
                if prefill:
                    row |= handoff(engine, 4096)
    return figures


def small() -> Figures:
    """Qwen3-0.6B: 256 requests with 100 to 1,024 tokens in and out, beside transformers' `generate_batch`."""
    rng = random.Random(0)
    lengths = [(rng.randint(100, 1024), rng.randint(100, 1024)) for _ in range(256)]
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
            figures[layout] = {"tokens_per_second": num_tokens / taken, "share_of_floor": floor / taken}

        # It takes one length for the whole batch, so it gets the mean.
        peer, mean = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda(), num_tokens // 256
        config = GenerationConfig(max_new_tokens=mean, do_sample=True, top_k=0, eos_token_id=-1)
        taken = median_after_warm_up(lambda: seconds(lambda: peer.generate_batch(batch(), config)), repeats=1)
    return figures | {"transformers_tokens_per_second": 256 * mean / taken}


def groups() -> Figures:
    """Qwen3-8B: 16 groups of 16 samples on 4,096-token prompts."""
    with checkpoint(LARGE) as folder, launch(folder, prefill=0) as engine:
        return {"tokens_per_second": 16 * 16 * 256 / time_of(engine, 16, 4096, 256, n=16)}


def update() -> Figures:
    """Qwen3-8B: token gaps during a staged `in_place` update from a trainer on the same GPU."""
    with checkpoint(LARGE) as folder:
        trainer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
        with launch(folder, prefill=0, kv_tokens=16_384) as engine:
            return staged_update_gap(engine, dict(trainer.named_parameters()))


if __name__ == "__main__":
    main(__doc__, {run.__name__: run for run in (large, small, groups, update)})
