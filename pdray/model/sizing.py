"""Divides a node's share of memory, to find how large its KV pool can be."""

import functools
import math

import torch
from msgspec.structs import replace

from pdray.model.config import RunnerConfig
from pdray.model.graphs import forward_sizes
from pdray.model.kernels.interface import INVARIANT_SPLITS
from pdray.model.kv_cache import page_shape
from pdray.model.linear import can_pack
from pdray.protocol.errors import LaunchError
from pdray.protocol.geometry import DTYPE_BYTES, PAGE_TOKENS, PoolGeometry, pages_for
from pdray.protocol.layers import DeltaNet
from pdray.protocol.sleep import Tags
from pdray.protocol.weight_layout import WeightLayout

MIB, GIB = 1 << 20, 1 << 30

_SCRATCH_BYTES = {"cpu": MIB, "cuda": 32 * MIB}
_RUNTIME_BYTES = {"cpu": 256 * MIB, "cuda": 1536 * MIB}  # libraries' workspaces; the CUDA context and graphs
_SAMPLER_BYTES_PER_LOGIT = {"cpu": 40, "cuda": 48}  # with every table in use, and every row truncated
_GRAPH_BYTES_PER_LOGIT = 16
_MAX_CPU_POOL_BYTES = 4 * GIB
_MAX_CPU_STATE_BYTES = 2 * GIB
_MIN_POOL_TOKENS = 1024
_MIN_STATES = 2  # a sequence's own, and the snapshot that it begins at
_AMPLE_STATES = 64

_layout = functools.lru_cache(maxsize=1)(WeightLayout)  # that of a model with many experts is slow to build


def size_pool(config: RunnerConfig) -> PoolGeometry:
    page_bytes = math.prod(page_shape(config)) * DTYPE_BYTES[config.dtype]
    scratch_pages = max(1, _SCRATCH_BYTES[config.device] // page_bytes)
    host_pages = pages_for(config.host_cache_tokens)
    state_bytes = math.prod(config.spec.state_shape(config.shard)) * DTYPE_BYTES["float32"]
    states = host_states = 0
    if state_bytes:
        states = config.recurrent_states or _MIN_STATES
        host_states = config.host_cache_states or -(-host_pages * page_bytes // (2 * state_bytes))
    tier_bytes = host_pages * page_bytes + host_states * state_bytes
    tier_advice = "lower host_cache_tokens" + (" or host_cache_states" if config.host_cache_states else "")
    host_bytes = tier_bytes if config.device == "cpu" else 0
    host_room = config.host_memory_bytes - tier_bytes
    if config.device == "cuda" and host_room < 0:
        raise LaunchError(
            f"a host cache takes {tier_bytes / GIB:.2f} GiB but its host has "
            f"{config.host_memory_bytes / GIB:.2f} free for each rank on it; {tier_advice}"
        )
    weight_bytes = _weight_bytes(config)
    base_bytes = weight_bytes if config.keeps_base else 0
    if config.device == "cuda" and base_bytes > host_room:
        raise LaunchError(
            f"enable_lora needs {base_bytes / GIB:.2f} GiB for an adapter's base, but its host has "
            f"{host_room / GIB:.2f} free for each rank on it; put fewer ranks on the host, or raise tp"
        )
    host_room, base_bytes = host_room - base_bytes, base_bytes if config.device == "cpu" else 0
    working_bytes = _working_bytes(config) + (1 + scratch_pages) * page_bytes + state_bytes
    room = config.memory_bytes - weight_bytes - working_bytes - host_bytes - base_bytes - states * state_bytes

    needed = pages_for(config.kv_tokens or min(config.context_length, _MIN_POOL_TOKENS))
    if needed * page_bytes > room:
        advice = "lower kv_tokens" if config.kv_tokens and room > 0 else "use a smaller model"
        if needed * page_bytes <= room + host_bytes:
            advice = tier_advice
        elif needed * page_bytes <= room + (states - _MIN_STATES) * state_bytes:
            advice = "lower recurrent_states"
        owner = "each rank of a node" if config.shard.num_ranks > 1 else "a node"
        host_cache = f"{host_bytes / GIB:.2f} for its host cache, " if host_bytes else ""
        host_cache += f"{base_bytes / GIB:.2f} for an adapter's base (enable_lora), " if base_bytes else ""
        recurrent = f"{states * state_bytes / GIB:.2f} for {states:,} recurrent states, " if states else ""
        raise LaunchError(
            f"{owner} has {config.memory_bytes / GIB:.2f} GiB of {config.device} memory but needs "
            f"{weight_bytes / GIB:.2f} for weights, {host_cache}{recurrent}{working_bytes / GIB:.2f} to work in and "
            f"{needed * page_bytes / GIB:.2f} for {needed * PAGE_TOKENS:,} tokens of KV cache; "
            f"{advice}, or put fewer nodes on the device"
        )
    # An update waits in a second copy of the weights: on the GPU if there is room, and else pinned on the host.
    needs_room_to_stage = config.device == "cuda" and weight_bytes > host_room
    if needs_room_to_stage and needed * page_bytes > room - weight_bytes:
        raise LaunchError(
            f"an update needs {weight_bytes / GIB:.2f} GiB for a second copy of the weights, but beside "
            f"{needed * PAGE_TOKENS:,} tokens of KV cache the GPU has {(room - needed * page_bytes) / GIB:.2f} left, "
            f"and its host has {host_room / GIB:.2f} free for each rank on it; put fewer ranks on the host, "
            "split the model further with tp, or lower kv_tokens or host_cache_tokens"
        )

    context_pages = pages_for(config.context_length)
    most = config.max_sequences * context_pages
    if config.device == "cpu":
        most = min(most, _MAX_CPU_POOL_BYTES // page_bytes)
    more_states = 2 * config.max_sequences - states if states and not config.recurrent_states else 0
    # The room for that copy is given up only if keeping it would shorten the context, or leave few states.
    ample_pages = needed if config.kv_tokens else min(context_pages, most)
    ample_bytes = ample_pages * page_bytes + min(more_states, _AMPLE_STATES) * state_bytes
    if needs_room_to_stage or (room - weight_bytes >= ample_bytes and not config.shares_device):
        room -= weight_bytes
    if more_states:
        more_states = min(more_states, _share_of_states(config, room - needed * page_bytes) // state_bytes)
    pages = needed if config.kv_tokens else min((room - more_states * state_bytes) // page_bytes, most)
    return PoolGeometry(pages, page_bytes, scratch_pages, host_pages, states + more_states, state_bytes, host_states)


def _share_of_states(config: RunnerConfig, spare_bytes: int) -> int:
    share = max(0, spare_bytes) // (1 if config.kv_tokens else 2)
    return min(share, _MAX_CPU_STATE_BYTES) if config.device == "cpu" else share


def has_room_to_stage(config: RunnerConfig, geometry: PoolGeometry) -> bool:
    """Whether a GPU's share holds a second copy of the weights beside that pool."""
    return 2 * _weight_bytes(config) + _working_bytes(config) + geometry.total_bytes <= config.memory_bytes


def bytes_to_wake(config: RunnerConfig, geometry: PoolGeometry, tags: Tags, *, is_last: bool) -> dict[str, int]:
    """By purpose. Steps allocate as they go, so the wake after which they run must find room for that too."""
    wanted = {"weights": _weight_bytes(config)} if "weights" in tags else {}
    if "kv_cache" in tags:
        wanted["KV cache"] = geometry.total_bytes
    if is_last:
        wanted["steps"] = eager_bytes(config) + graph_bytes(config)
    return wanted


def _weight_bytes(config: RunnerConfig) -> int:
    return _largest_layout(config).num_bytes(config.dtype)


def _largest_layout(config: RunnerConfig) -> WeightLayout:
    """That of the rank with the most, so that all of a node's ranks arrive at one number of pages."""
    return _layout(config.spec, replace(config.shard, rank=config.shard.num_ranks - 1))


def _working_bytes(config: RunnerConfig) -> int:
    """An upper estimate of all that a runner holds besides weights and KV."""
    spec, shard, itemsize = config.spec, config.shard, DTYPE_BYTES[config.dtype]
    total = _RUNTIME_BYTES[config.device] + eager_bytes(config) + graph_bytes(config)
    packs = can_pack(getattr(torch, config.dtype), torch.device(config.device)) and not config.deterministic
    if spec.tied_embeddings and packs and not config.has_float32_head:
        total += spec.vocab_size * spec.hidden_size * itemsize // shard.tensor_ranks  # the head is a packed copy
    return total


def eager_bytes(config: RunnerConfig) -> int:
    logits = config.max_sampled_rows * config.spec.vocab_size if config.decodes else 0
    tokens = max(config.max_step_tokens, config.max_sampled_rows)
    step_bytes = tokens * _token_bytes(config) + _expanded_bytes(config) + _rewind_bytes(config)
    return step_bytes + logits * _SAMPLER_BYTES_PER_LOGIT[config.device]


def graph_bytes(config: RunnerConfig) -> int:
    """Graphs keep their working memory, so eager steps cannot borrow it."""
    if config.device == "cpu" or not config.decodes:
        return 0
    logits = config.max_sampled_rows * config.spec.vocab_size
    return forward_sizes(config)[-1] * _token_bytes(config) + logits * _GRAPH_BYTES_PER_LOGIT


def _rewind_bytes(config: RunnerConfig) -> int:
    """What a recurrent model keeps in order to take rejected drafts back."""
    limits, ranks = config.draft_limits, config.shard.tensor_ranks
    inputs = sum(sum(layer.input_sizes) // ranks for layer in config.spec.layers(DeltaNet))
    state = math.prod(config.spec.state_shape(config.shard))
    return limits.rows * inputs * DTYPE_BYTES[config.dtype] + limits.samples * state * DTYPE_BYTES["float32"]


def _expanded_bytes(config: RunnerConfig) -> int:
    """A long step on a GPU expands one matrix in FP8 at a time, but never an expert's."""
    if config.device == "cpu" or not config.spec.quantization:
        return 0
    layout = _largest_layout(config)
    parameters = (layout.parameters[name] for name in layout.blocks)
    return max((each.numel for each in parameters if len(each.shape) == 2), default=0) * DTYPE_BYTES[config.dtype]


def _token_bytes(config: RunnerConfig) -> int:
    spec, shard, itemsize = config.spec, config.shard, DTYPE_BYTES[config.dtype]
    widest = max(
        block.mixer.activations(spec.hidden_size, shard) + block.mlp.activations(spec.hidden_size, shard)
        for block in spec.blocks
    )
    splits = INVARIANT_SPLITS if config.deterministic and config.device == "cuda" else 0
    partials = splits * spec.num_heads // shard.tensor_ranks * (spec.head_dim + 1)  # of attention, in float32
    return (6 * spec.hidden_size + widest) * itemsize + 4 * partials
