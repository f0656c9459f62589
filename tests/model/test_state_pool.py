"""How many recurrent states a node has, and their copies."""

import pytest
import torch

from pdray.model.host_tier import HostTier
from pdray.model.kv_cache import KVCache
from pdray.model.sizing import GIB, MIB, has_room_to_stage, size_pool
from pdray.protocol.errors import LaunchError
from pdray.protocol.layers import Attention, Block, DeltaNet, Mlp
from pdray.protocol.parallelism import require_fit
from pdray.protocol.plan import StepPlan
from pdray.protocol.settings import make_settings
from pdray.protocol.shard import Shard
from tests.model.driver import DEVICES, model_spec, runner_config


def hybrid_spec(heads, size, repeats, **overrides):
    delta = DeltaNet(num_key_heads=heads, num_value_heads=2 * heads, key_dim=size, value_dim=size, conv_width=4)
    attention = Attention(num_heads=heads, num_kv_heads=2, head_dim=2 * size)
    blocks = (*[Block(delta, Mlp(size=64))] * 3, Block(attention, Mlp(size=64))) * repeats
    return model_spec(head_dim=2 * size, blocks=blocks, **overrides)


LARGE = hybrid_spec(16, 128, 10, hidden_size=2048, context_length=262_144)  # the caches of Qwen3.5-35B-A3B


def config(gib, **overrides):
    defaults = {"device": "cuda", "dtype": "bfloat16", "max_sequences": 256, "kv_tokens": None}
    return runner_config(LARGE, memory_bytes=int(gib * GIB), host_memory_bytes=64 * GIB, **defaults | overrides)


@pytest.mark.parametrize(
    ("gib", "overrides", "expected"),
    [
        pytest.param(72, {"max_sequences": 64}, 128, id="two for each sample"),
        pytest.param(72, {"recurrent_states": 900}, 900, id="as many as asked"),
        pytest.param(72, {"device": "cpu"}, 34, id="capped on a CPU"),
        pytest.param(72, {"max_sequences": 1}, 2, id="one to run and one to begin at"),
    ],
)
def test_number_of_states(gib, overrides, expected):
    assert size_pool(config(gib, **overrides)).num_states == expected


def test_states_and_pages_halve_a_share_that_is_too_small_for_both():
    geometry = size_pool(config(30))
    assert geometry.num_states * geometry.state_bytes == pytest.approx(geometry.state_offset, rel=0.02)
    assert has_room_to_stage(config(30), geometry)
    joiner = size_pool(config(30, kv_tokens=16 * geometry.num_pages))
    assert (joiner.num_pages, joiner.num_states) == (geometry.num_pages, geometry.num_states)


def test_ranks_divide_a_state():
    sizes = [size_pool(config(72, shard=shard)).state_bytes for shard in (Shard(), Shard(1, 4), Shard(1, 4, True))]
    assert sizes == [62.8125 * MIB, 62.8125 * MIB / 4, 62.8125 * MIB]


def test_host_tier_has_half_as_many_bytes_of_states_as_of_pages():
    geometry = size_pool(config(72, host_cache_tokens=1 << 20))
    assert geometry.num_host_states * geometry.state_bytes == pytest.approx(10 * GIB, rel=0.01)


def test_what_cannot_be_had_is_refused_by_name():
    with pytest.raises(LaunchError, match=r"122\.68 for 2,000 recurrent states.* lower recurrent_states"):
        size_pool(config(72, recurrent_states=2000))
    with pytest.raises(LaunchError, match=r"a host cache takes 122\.\d+ GiB.* or host_cache_states"):
        size_pool(config(72, host_cache_tokens=16, host_cache_states=2000))
    with pytest.raises(LaunchError, match="recurrent_states needs a model with recurrent layers"):
        require_fit(model_spec(), make_settings({"model": "m", "recurrent_states": 8}))
    with pytest.raises(ValueError, match="host_cache_states needs host_cache_tokens"):
        make_settings({"model": "m", "host_cache_states": 8})


@pytest.mark.parametrize("device", DEVICES)
def test_copies_change_only_their_destinations(device):
    sizes = {"host_cache_tokens": 16, "host_cache_states": 4, "host_memory_bytes": GIB}
    small = runner_config(hybrid_spec(2, 8, 1), device=device, **sizes)
    cache = KVCache(small, geometry := size_pool(small))
    pages, states, tier = cache.pool.normal_().clone(), cache.states.normal_().clone(), HostTier(cache, geometry)
    states[[0, 1, 9, 11, 12]] = states[[3, 4, 6, 10, 10]]
    cache.fork(StepPlan(state_forks=[(10, 11), (10, 12)]))
    for plan in StepPlan(state_saves=[(3, 0), (4, 1), (6, 3)]), StepPlan(state_loads=[(0, 0), (1, 1), (3, 9)]):
        tier.start(cache, plan)
        tier.finish()
    assert torch.equal(cache.states, states) and torch.equal(cache.pool, pages)
