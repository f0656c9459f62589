import itertools
import threading

import pytest

import pdray
from tests.engines import assert_matches, fresh_prompt, in_background, params, total, wait_until
from tests.faults import kill_actor, slow_steps

SETTINGS = {"prefill": 0, "kv_tokens": 4096}


def names(engine):
    return [node["name"] for node in engine.nodes() if node["state"] == "serving"]


def test_nodes_come_and_go_under_load(engine, checkpoints):
    engine.update_weights(checkpoints[1].tensors(), "next")
    stop, served = threading.Event(), []

    def submit_without_rest():
        while not stop.wait(0.05):
            prompts = [fresh_prompt(80) for _ in range(4)]
            served.extend(zip(prompts, engine.generate(prompts, params(10)), strict=True))

    load = in_background(submit_without_rest)
    try:
        with pdray.connect(engine.name) as other:
            other.scale(prefill=1, decode=2)
        assert sorted(names(engine)) == ["decode-0", "decode-1", "prefill-0"]
        wait_until(lambda: all(node["steps"] for node in engine.nodes()))
        wait_until(lambda: total(engine, "kv_bytes_received"))
        kill_actor(engine, "controller")
        wait_until(lambda: len(names(engine)) == 3)
        engine.scale(prefill=0, decode=1)
        assert names(engine) == ["decode-0"]
    finally:
        stop.set()
    load.result()

    assert {(result.weight_version, len(result.token_ids)) for _, result in served} == {("next", 10)}
    for prompt, result in served[::7]:
        assert_matches(checkpoints[1].oracle, prompt, result)


def test_a_node_may_leave_during_a_pause(engine):
    engine.scale(decode=2)
    wait_until(lambda: len(engine._handle.connect().session.view.decode_nodes) == 2)
    prompts, seeded = [fresh_prompt(20), fresh_prompt(20)], params(200, sampling_seed=3)
    undisturbed = [result.token_ids for result in engine.generate(prompts, seeded)]
    with slow_steps(engine, names(engine)[1], 0.05):
        stream = engine.stream(prompts, seeded)
        pieces = [next(stream)]
        engine.pause_generation("in_place")

    engine.scale(decode=1)
    engine.continue_generation()

    pieces += stream
    for index, expected in enumerate(undisturbed):
        assert [*itertools.chain(*(piece.token_ids for piece in pieces if piece.prompt_index == index))] == expected


def test_the_last_decode_node_cannot_be_removed(engine):
    with pytest.raises(pdray.InvalidRequestError, match="decode must be an integer from 1"):
        engine.scale(decode=0)
