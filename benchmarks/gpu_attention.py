"""Times decode attention alone against the copy bandwidth: `python -m benchmarks.gpu_attention`."""

import argparse
import json
from itertools import cycle

import numpy as np
import torch

from benchmarks.gpu_floor import copy_bytes_per_second, median_seconds
from pdray.model.backend import triton_kernels
from pdray.model.batch import Batch
from pdray.model.config import RunnerConfig
from pdray.model.kv_cache import KVCache
from pdray.model.sizing import size_pool
from pdray.protocol.geometry import PAGE_TOKENS, pages_for
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.plan import PageGrant

QWEN3_8B = ModelSpec(
    architecture="Qwen3ForCausalLM",
    vocab_size=151936,
    context_length=40960,
    eos_token_ids=(151645,),
    checkpoint_dtype="bfloat16",
    num_layers=36,
    hidden_size=4096,
    intermediate_size=12288,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    rms_norm_eps=1e-6,
    qkv_bias=False,
    output_bias=False,
    mlp_bias=False,
    qk_norm=True,
    tied_embeddings=False,
    rope_frequencies=tuple(1e6 ** (-pair / 64) for pair in range(64)),
    rope_amplitude=1.0,
)


def scattered_cache(requests: int, context: int) -> KVCache:
    """A pool of full size, since the distance between one layer's pages is part of what is measured."""
    config = RunnerConfig(
        spec=QWEN3_8B,
        device="cuda",
        dtype="bfloat16",
        max_sequences=requests,
        max_step_tokens=requests,
        context_length=context,
        memory_bytes=torch.cuda.get_device_properties(0).total_memory,
        kv_tokens=requests * pages_for(context) * PAGE_TOKENS,
        threads=1,
        decodes=True,
    )
    geometry = size_pool(config)
    cache = KVCache(config, geometry)
    cache.pool.normal_()
    pages = np.random.default_rng(0).permutation(geometry.num_pages).reshape(requests, -1)
    cache.grant([PageGrant(slot, 0, own) for slot, own in enumerate(pages.tolist())])
    return cache


def measure(requests: int, context: int) -> dict[str, object]:
    spec, bandwidth = QWEN3_8B, copy_bytes_per_second()
    cache = scattered_cache(requests, context)
    slots = torch.arange(requests, device="cuda")
    batch = Batch(torch.zeros_like(slots), torch.full_like(slots, context - 1), slots, np.ones(requests, np.int64))
    attention = triton_kernels().plan_attention(batch, cache)
    queries = cache.pool.new_empty(requests, spec.num_heads, spec.head_dim).normal_()
    layers = cycle(range(spec.num_layers))  # so that no call finds its keys in the L2 cache
    seconds = median_seconds(lambda: attention(queries, next(layers)))
    bytes_read = requests * context * spec.num_kv_heads * 2 * spec.head_dim * cache.pool.itemsize
    return {
        "gpu": torch.cuda.get_device_name(),
        "requests": requests,
        "context": context,
        "seconds_per_layer": seconds,
        "bytes_per_second": bytes_read / seconds,
        "copy_bytes_per_second": bandwidth,
        "fraction_of_floor": bytes_read / seconds / bandwidth,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--context", type=int, default=1024)
    print(json.dumps(measure(**vars(parser.parse_args())), indent=2))
