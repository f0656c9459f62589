"""Priority and moves, on two real decode nodes."""

import httpx
import pytest

import pdray
from tests.engines import assert_matches, fresh_prompt, in_background, params, queued, total, wait_until
from tests.faults import slow_steps

SETTINGS = {"prefill": 0, "decode": 2, "max_running_requests": 4, "port": 0}


@pytest.fixture
def slow(engine):
    with slow_steps(engine, "decode-0", 0.02), slow_steps(engine, "decode-1", 0.02):
        yield


def count_of(engine, metric):
    lines = httpx.get(f"{engine.url}/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"pdray_{metric}{{"))


def test_one_group_runs_on_both_nodes_with_the_tokens_of_its_seed(engine, slow, checkpoints):
    prompt, before = fresh_prompt(20), [node["steps"] for node in engine.nodes()]
    results = engine.generate(prompt, params(30, n=16, sampling_seed=5))

    steps = [node["steps"] - earlier for node, earlier in zip(engine.nodes(), before, strict=True)]
    assert min(steps) >= 30 and max(steps) < 4 * 30
    for result in results:
        assert_matches(checkpoints[0].oracle, prompt, result)
        assert 0 <= result.queue_time < result.time_to_first_token < result.e2e_latency
    alone = engine.generate(prompt, params(30, n=4, sampling_seed=5))
    assert [result.token_ids for result in alone] == [result.token_ids for result in results[:4]]
    wait_until(lambda: count_of(engine, "moves_total") >= 4)
    assert count_of(engine, "failovers_total") == count_of(engine, "retries_total") == 0


def test_drain_finishes_a_batch_whose_samples_are_moving(engine, slow, checkpoints):
    batch = in_background(engine.generate, fresh_prompt(20), params(8, n=40))
    wait_until(lambda: all(node["load"] for node in engine.nodes()) or batch.done())
    engine.pause_generation("drain")
    results = batch.result(30)
    engine.continue_generation()
    assert {result.finish_reason.type for result in results} == {"length"}


def post(engine, path, **body):
    return httpx.post(engine.url + path, json=body, timeout=60).raise_for_status()


URGENT = {
    "python": lambda engine, ids: engine.generate(ids, params(2), priority=-1),
    "generate": lambda engine, ids: post(
        engine, "/generate", input_ids=ids, sampling_params={"max_new_tokens": 2}, priority=-1
    ),
    "vllm": lambda engine, ids: post(
        engine, "/inference/v1/generate", token_ids=ids, sampling_params={"max_tokens": 2}, priority=-1
    ),
    "openai": lambda engine, ids: post(engine, "/v1/completions", prompt=ids, max_tokens=2, priority=-1),
}


def test_priority_passes_another_clients_rollouts_by_every_route(engine, slow):
    with pdray.connect(engine.name) as other:
        rollouts = in_background(other.generate, [fresh_prompt(8) for _ in range(512)], params(20), rid="rollouts")
        wait_until(lambda: total(engine, "load") > 400)
        for name, ask in URGENT.items():
            ask(engine, fresh_prompt(8))
            assert queued(engine, "waiting") > 100, f"{name} waited for its turn"
        engine.abort("rollouts")
        rollouts.result(30)


@pytest.mark.parametrize("priority", [1.5, "high", 2**63])
def test_priority_must_be_an_integer(cluster, priority):
    with pytest.raises(pdray.InvalidRequestError, match="priority must be an integer"):
        cluster.generate([5], priority=priority)
