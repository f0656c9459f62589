"""What is asked of nodes of several ranks, however they divide the model."""

import contextlib
import functools
import signal

import psutil
import pytest

from pdray.protocol.results import join
from tests.engines import (
    Checkpoint,
    assert_matches,
    assert_sound,
    fresh_prompt,
    launch,
    node_named,
    params,
    total,
)
from tests.faults import rank_pids, signal_last_rank_in, slow_steps, wait_for_successor
from tests.models import save_random_model

SETTINGS = {"chunk_tokens": 48, "kv_tokens": 640, "host_cache_tokens": 8192, "min_handoff_tokens": 24}


@contextlib.contextmanager
def launch_family(folder, family, **settings):
    """Yields an engine on the first of two checkpoints, with both."""
    checkpoints = [Checkpoint(save_random_model(folder / str(seed), family, seed)) for seed in range(2)]
    with launch(checkpoints[0], **SETTINGS | settings) as engine:
        yield engine, checkpoints


def faults(*in_ci):
    cases = [(name, moment) for name in ("SIGKILL", "SIGSTOP") for moment in ("launch", "commit")]
    marked = [pytest.param(*case, marks=() if case in in_ci else pytest.mark.long) for case in cases]
    return pytest.mark.parametrize(("fault", "moment"), marked)


def assert_exact_through_updates(engine, checkpoints):
    old, new = checkpoints
    _assert_exact(engine, old)
    engine.update_weights(new.oracle.model.state_dict(), "experts fused")
    _assert_exact(engine, new)
    engine.update_weights_from_disk(old.folder, "experts apart")
    _assert_exact(engine, old)
    assert all(node["kv_bytes_sent"] + node["kv_bytes_received"] for node in engine.nodes())
    assert total(engine, "host_pages_loaded") > 0
    assert total(engine, "failed_handoffs") == 0


def _assert_exact(engine, checkpoint):
    routed = hasattr(checkpoint.oracle.model.config, "num_experts")
    # Uneven, and more than the pools hold: the second round finds some in each tier of the cache.
    prompts = [fresh_prompt(length) for length in (600, 1, 17, 49, 130, 550, 500, 480, 400)]
    for _ in range(2):
        results = engine.generate(prompts, params(5, n=2), return_routed_experts=routed)
        for result in results:
            prompt = prompts[result.prompt_index]
            assert_matches(checkpoint.oracle, prompt, result)
            if routed:
                assert result.routed_experts.tolist() == checkpoint.oracle.routes(prompt + result.token_ids[:-1])
    assert any(result.cached_tokens > 100 for result in results[::2])
    assert len(set(engine.weights_checksums().values())) == 1


def assert_outlives_a_rank(engine, checkpoints, victim, fault, moment):
    """The rank is lost amid a sample's steps, or in the commit of other weights while the sample is held in place."""
    old, new = checkpoints
    engine.update_weights(old.tensors(), "before")
    prompt, seeded, pids = fresh_prompt(300), params(100, sampling_seed=1), rank_pids(engine, victim)
    (undisturbed,) = engine.generate(prompt, seeded, cache_salt="other", return_routed_experts=True)

    signal_last_rank_in(engine, victim, moment, signal.Signals[fault], after=4 if moment == "launch" else 0)
    with slow_steps(engine, "decode-0", 0.03):
        stream = engine.stream(prompt, seeded, return_routed_experts=True)
        first = next(stream)
        if moment == "commit":
            engine.pause_generation("in_place")
            engine.update_weights(new.tensors(), "after")
            engine.continue_generation()
        result = functools.reduce(join, stream, first)
        wait_for_successor(engine, victim, pids[0])

    versions = ["before", "after"] if moment == "commit" else ["before"]
    assert [span.version for span in result.weight_versions] == versions
    assert (len(result.token_ids), len(result.routed_experts)) == (100, 399)
    end = result.weight_versions[0].end
    assert result.token_ids[:end] == undisturbed.token_ids[:end]
    assert result.routed_experts[: 299 + end].tolist() == undisturbed.routed_experts[: 299 + end].tolist()
    assert not any(map(psutil.pid_exists, pids))
    assert node_named(engine, victim)["weight_version"] == versions[-1]
    assert len(set(engine.weights_checksums().values())) == 1
    assert_sound(engine, new if moment == "commit" else old)
