"""How a node's memory is divided."""

import pytest

from pdray.model.sizing import GIB, MIB, has_room_to_stage, size_pool
from pdray.protocol.errors import LaunchError
from pdray.protocol.geometry import PAGE_TOKENS
from tests.model.driver import model_spec, runner_config

QWEN3_8B = model_spec(  # 15.26 GiB of weights, and 2.25 MiB a page
    vocab_size=151936,
    context_length=40960,
    num_layers=36,
    hidden_size=4096,
    intermediate_size=12288,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
)


def config(gib: float, **overrides):
    defaults = {
        "device": "cuda",
        "dtype": "bfloat16",
        "max_sequences": 256,
        "max_step_tokens": 8192,
        "kv_tokens": None,
        "host_memory_bytes": 64 * GIB,
    }
    return runner_config(QWEN3_8B, memory_bytes=int(gib * GIB), **(defaults | overrides))


def pool(gib: float, **overrides):
    return size_pool(config(gib, **overrides))


@pytest.mark.parametrize(
    ("share", "overrides", "expected"),
    [
        pytest.param(72, {}, 72 - 2 * 15.26 - 5.39, id="keeps room for staging"),
        pytest.param(72, {"shares_device": True}, 72 - 15.26 - 5.39, id="but not beside a trainer"),
        pytest.param(38, {}, 38 - 15.26 - 5.39, id="gives that up to hold a whole context"),
        pytest.param(22, {}, 22 - 15.26 - 5.39, id="holds less than a context"),
        pytest.param(72, {"decodes": False}, 72 - 2 * 15.26 - 2.94, id="prefill needs no sampler"),
        pytest.param(72, {"max_sequences": 2}, 11.25, id="no more than its sequences can fill"),
        pytest.param(500, {"device": "cpu"}, 4, id="capped on a CPU"),
    ],
)
def test_gibibytes_of_pool(share, overrides, expected):
    geometry = pool(share, **overrides)
    assert geometry.num_pages * geometry.page_bytes / GIB == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("asked", "given"), [(1, 16), (32, 32), (33, 48), (350_000, 350_000)])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_kv_tokens_is_only_rounded_up(device, asked, given):
    assert pool(72, device=device, kv_tokens=asked).num_pages * PAGE_TOKENS == given


def test_scratch_is_at_least_one_page():
    assert pool(72).num_scratch_pages == 32 * MIB // pool(72).page_bytes
    assert pool(72, device="cpu").num_scratch_pages == 1


@pytest.mark.parametrize(
    ("share", "kv_tokens", "message"),
    [
        (16, None, "has 16.00 GiB .* 15.26 for weights.* smaller model"),
        (20.73, None, "1,024 tokens"),
        (72, 400_000, "54.93 for 400,000 tokens.* lower kv_tokens"),
    ],
)
def test_pool_that_cannot_fit_is_refused_with_figures(share, kv_tokens, message):
    with pytest.raises(LaunchError, match=message):
        pool(share, kv_tokens=kv_tokens)


@pytest.mark.parametrize(("share", "on_device"), [(72, True), (38, False)])
def test_updates_are_staged_on_the_gpu_only_if_room_was_kept(share, on_device):
    assert has_room_to_stage(config(share), pool(share)) == on_device


def test_host_tier_comes_out_of_the_share_only_on_a_cpu():
    def lost_pages(device):
        with_tier = pool(22, device=device, host_cache_tokens=1590)
        assert with_tier.num_host_pages == 100
        return pool(22, device=device).num_pages - with_tier.num_pages

    assert (lost_pages("cpu"), lost_pages("cuda")) == (100, 0)
    with pytest.raises(LaunchError, match=r"54\.93 for its host cache.* lower host_cache_tokens"):
        pool(22, device="cpu", host_cache_tokens=400_000)
    with pytest.raises(LaunchError, match=r"takes 54\.93 GiB but its host has 32\.00 .* lower host_cache_tokens"):
        pool(22, device="cuda", host_cache_tokens=400_000, host_memory_bytes=32 << 30)


def test_staging_that_the_host_cannot_pin_stays_on_the_gpu_or_is_refused_with_figures():
    small_host = {"host_memory_bytes": 15 * GIB}
    assert has_room_to_stage(config(38), pool(38, **small_host))
    with pytest.raises(
        LaunchError, match=r"needs 15\.26 GiB for a second copy.* GPU has 1\.\d+ left.* host has 15\.00"
    ):
        pool(22, **small_host)
    with pytest.raises(LaunchError, match=r"host has 9\.07 free"):
        pool(22, host_cache_tokens=400_000)


def test_an_adapters_base_takes_the_host_room_that_an_update_would_have_been_staged_in():
    beside_a_trainer = {"shares_device": True, "host_memory_bytes": 20 * GIB}
    without, with_base = (pool(72, keeps_base=keeps, **beside_a_trainer) for keeps in (False, True))
    assert (without.total_bytes - with_base.total_bytes) / GIB == pytest.approx(15.26, abs=0.02)


@pytest.mark.parametrize(("share", "overrides"), [(72, {"host_memory_bytes": 15 * GIB}), (30, {"device": "cpu"})])
def test_a_launch_without_room_for_an_adapters_base_is_refused(share, overrides):
    assert pool(share, **overrides).num_pages
    with pytest.raises(LaunchError, match=r"15\.26 (GiB )?for an adapter's base"):
        pool(share, keeps_base=True, **overrides)
