"""Qwen3-8B's decode attention alone, against the copy bandwidth."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from benchmarks.gpu_figures import Figure, Target, timed
from benchmarks.gpu_floor import copy_bytes_per_second, median_seconds
from benchmarks.gpu_models import HEAD_DIM, LARGE, runner_config
from benchmarks.gpu_setup import DEVICE, main, scaled, without_shared_prefixes
from pdray.model.backend import backend_for
from pdray.model.batch import Batch, token_table
from pdray.model.kv_cache import KVCache
from pdray.model.sizing import size_pool
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.plan import PageGrant, StepPlan


def step_seconds(num_groups: int, samples: int, common: int, own: int) -> float:
    """Attention in all layers, with the search for groups, on scattered pages.

    Each request has `common` tokens with the other samples of its group, and then its `own`.
    """
    requests = num_groups * samples
    kv_tokens = num_groups * common + requests * own
    config = replace(runner_config(LARGE.config(), requests, common + own), kv_tokens=kv_tokens)
    cache = KVCache(config, size_pool(config))
    cache.pool.normal_()
    pages = np.random.default_rng(0).permutation(kv_tokens // PAGE_TOKENS)
    prefixes, tails = np.split(pages, [num_groups * common // PAGE_TOKENS])
    tables = np.hstack([prefixes.reshape(num_groups, -1).repeat(samples, 0), tails.reshape(requests, -1)])
    cache.grant([PageGrant(slot, 0, table) for slot, table in enumerate(tables.tolist())])

    counts = [1] * requests
    plan = StepPlan(slots=list(range(requests)), starts=[common + own - 1] * requests, counts=counts, token_ids=counts)
    batch = Batch.of_decodes(torch.from_numpy(token_table(plan)).to(DEVICE))
    queries = cache.pool.new_empty(requests, LARGE.heads, HEAD_DIM).normal_()
    backend = backend_for(DEVICE)

    def step() -> None:
        attention = backend.kernels.plan_attention(batch, cache)
        for layer in range(LARGE.layers):
            attention(queries, layer)

    return median_seconds(backend.capture(step) if backend.capture else step)


def against_floor(what: str, sizes: tuple[int, int, int, int], target: Target | None = None) -> Iterator[Figure]:
    num_groups, samples, common, own = sizes
    floor = num_groups * (common + samples * own) * LARGE.kv_bytes_per_token / copy_bytes_per_second()
    yield timed(f"Decode attention, {what}", step_seconds(*sizes), floor, target)
    with without_shared_prefixes():
        yield timed(f"Decode attention, {what}, sharing off", step_seconds(*sizes), floor)


def unrelated() -> Iterator[Figure]:
    """256 requests of 1,024 tokens. Turning sharing off shows what it costs when there is nothing to share."""
    count, length = scaled(256), scaled(1024)
    return against_floor(f"{count} requests of {length:,} tokens", (count, 1, 0, length), Target(0.85, least=0.6))


def groups() -> Iterator[Figure]:
    """16 groups of 16 on 4,096-token prompts, 128 tokens into their answers."""
    count, length = scaled(16), scaled(4096)
    return against_floor(f"{count} groups of 16 on {length:,} tokens", (count, 16, length, 128))


if __name__ == "__main__":
    main(__doc__, unrelated, groups)
