"""Every family in the registry against transformers, on real engines. A new family gets all of these."""

import functools
import signal

import pytest
from transformers import CONFIG_MAPPING

from pdray.protocol.results import join
from tests.engines import assert_matches, assert_sound, fresh_prompt, params, total
from tests.faults import signal_node, slow_steps, wait_for_successor
from tests.http import post
from tests.models import FAMILIES, HYBRID
from tests.ranks import assert_exact_through_updates, launch_family
from tests.trainer import Trainer, ok, send_all

LAYOUTS = {
    "tp2-to-1": {"prefill_tp": 2},
    "tp1-to-2": {"decode_tp": 2, "transport": "tcp", "overlap": True},
    "dp2": {"dp_attention": 2},
    "gpu": {"device": "cuda"},
}


def _cases():
    for family in FAMILIES:
        config = CONFIG_MAPPING[family]
        yield pytest.param((family, "tp2-to-1"), marks=() if family == HYBRID else pytest.mark.long)
        if hasattr(config, "num_experts"):
            yield pytest.param((family, "dp2"), marks=pytest.mark.long)
    yield pytest.param((HYBRID, "tp1-to-2"), marks=pytest.mark.long)
    yield pytest.param((HYBRID, "gpu"), marks=pytest.mark.gpu)


@pytest.fixture(scope="module", params=list(_cases()), ids="-".join)
def served(request, shared_ray, tmp_path_factory):
    family, layout = request.param
    with launch_family(tmp_path_factory.mktemp(family), family, port=0, **LAYOUTS[layout]) as launched:
        yield launched


def test_chunks_handoffs_and_the_host_tier_through_updates_from_tensors_and_from_disk(served):
    assert_exact_through_updates(*served)


def test_preemption(served):
    engine, (old, _) = served
    engine.update_weights(old.tensors())
    prompts = [fresh_prompt(140) for _ in range(4)]  # they fit the pool together only until they have grown

    results = engine.generate(prompts, params(120), routed_dp_rank=0)

    assert any(result.num_retractions for result in results)
    for prompt, result in zip(prompts, results, strict=True):
        assert_matches(old.oracle, prompt, result)
    assert_sound(engine, old)


def test_update_by_broadcast_then_failover_to_a_node_that_copies_it_from_a_peer(served):
    engine, (_, new) = served
    trainer = Trainer(engine)
    ok(post(engine, "/pause_generation"))
    send_all([trainer], new)
    ok(post(engine, "/continue_generation"))
    ok(trainer.post("/destroy_weights_update_group").result())
    checksums = engine.weights_checksums()

    prompt = fresh_prompt(100)
    with slow_steps(engine, "decode-0", 0.03):
        stream = engine.stream(prompt, params(100))
        first = next(stream)
        pid = signal_node(engine, "decode-0", signal.SIGKILL)
        result = functools.reduce(join, stream, first)
        wait_for_successor(engine, "decode-0", pid)

    assert (len(result.token_ids), engine.weights_checksums()) == (100, checksums)
    assert_matches(new.oracle, prompt, result)
    assert total(engine, "failed_handoffs") == 0
    assert_sound(engine, new)
