"""Callers that are slow, busy or dead, on real Ray."""

import ctypes
import json
import logging
import subprocess
import sys
import time

import httpx
import pytest

from pdray.actors.node import outbox
from pdray.protocol.results import JoinedPieces
from tests.engines import assert_matches, fresh_prompt, in_background, params, total, wait_until
from tests.faults import inside, slow_steps
from tests.http import post

SETTINGS = {"prefill": 0, "port": 0, "kv_tokens": 4096, "max_running_requests": 2}


@pytest.fixture
def lease(request, engine):
    def set_to(lease_seconds, poll_seconds):
        def plant(_):
            outbox.LEASE_SECONDS, outbox.POLL_SECONDS = lease_seconds, poll_seconds

        inside(engine, "decode-0", plant)

    set_to(request.param, request.param / 4)
    yield request.param
    set_to(outbox.LEASE_SECONDS, outbox.POLL_SECONDS)


@pytest.mark.parametrize("lease", [1, pytest.param(outbox.LEASE_SECONDS, marks=pytest.mark.long)], indirect=True)
def test_a_client_that_holds_the_gil_loses_nothing_and_blames_no_node(engine, checkpoints, lease, caplog):
    prompt, pieces = fresh_prompt(10), []
    with slow_steps(engine, "decode-0", lease / 20), caplog.at_level(logging.WARNING):
        stream = engine.stream(prompt, params(300))
        for count in 1, 2, 3:
            while not pieces or len(pieces[-1].kv_versions) < count:  # until it runs again
                pieces.append(next(stream))
            ctypes.PyDLL(None).sleep(int(lease) + 2)
    (result,) = JoinedPieces([*pieces, *stream]).results()

    assert len(result.token_ids) == 300
    assert len(result.kv_versions) > 3
    assert_matches(checkpoints[0].oracle, prompt, result)
    assert "lost" not in caplog.text


@pytest.mark.parametrize("lease", [1], indirect=True)
def test_a_dead_clients_requests_are_freed(engine, lease):
    program = f"import pdray; pdray.connect({engine.name!r}).generate([5], dict(max_new_tokens=2000, ignore_eos=True))"
    with slow_steps(engine, "decode-0", 0.2), subprocess.Popen([sys.executable, "-c", program]) as client:
        try:
            wait_until(lambda: total(engine, "load"))
        finally:
            client.kill()
        wait_until(lambda: total(engine, "load") == total(engine, "pages_in_use") == 0)


@pytest.mark.parametrize("seconds", [0, pytest.param(62, marks=pytest.mark.long)])
def test_a_slow_reader_loses_nothing(engine, checkpoints, seconds):
    stream = engine.stream(prompt := fresh_prompt(10), params(200))
    with slow_steps(engine, "decode-0", seconds / 100):
        first = next(stream)
        time.sleep(seconds)
    wait_until(lambda: total(engine, "load") == 0)
    (result,) = JoinedPieces([first, *stream]).results()
    assert len(result.token_ids) == 200
    assert_matches(checkpoints[0].oracle, prompt, result)


def test_a_result_says_how_long_it_queued_and_waited_for_its_first_token(engine):
    with slow_steps(engine, "decode-0", 0.05):
        first, _, queued = engine.generate([fresh_prompt(5) for _ in range(3)], params(8))
    assert 0 <= first.queue_time < first.time_to_first_token <= first.e2e_latency - 7 * 0.05
    assert first.time_to_first_token < queued.queue_time < queued.time_to_first_token < queued.e2e_latency

    engine.pause_generation()
    held = in_background(engine.generate, fresh_prompt(5), params(8), rid="held")
    wait_until(lambda: total(engine, "load"))
    engine.abort("held")
    (aborted,) = held.result()
    engine.continue_generation()
    assert aborted.time_to_first_token is None
    assert 0 < aborted.queue_time <= aborted.e2e_latency


def test_a_reply_of_many_parts_is_whole(engine):
    asks = {"input_ids": fresh_prompt(100), "return_logprob": True, "top_logprobs_num": 256, "logprob_start_len": 0}
    reply = post(engine, "/generate", sampling_params={"n": 2, "max_new_tokens": 40, "ignore_eos": True}, **asks)
    assert reply.headers["transfer-encoding"] == "chunked"
    for sample in reply.json():
        scores = sample["meta_info"]["input_top_logprobs"] + sample["meta_info"]["output_top_logprobs"]
        assert [top and len(top) for top in scores] == [None] + [256] * 139


@pytest.mark.long
def test_a_paused_stream_gets_a_comment_within_15_seconds(engine):
    engine.pause_generation()
    body = {"prompt": fresh_prompt(5), "max_tokens": 1, "stream": True}
    with httpx.stream("POST", f"{engine.url}/v1/completions", json=body, timeout=20) as reply:
        lines = filter(None, reply.iter_lines())
        comment = next(lines)
        engine.continue_generation()
        event, done = lines
    assert (comment, done) == (": keep-alive", "data: [DONE]")
    assert json.loads(event.removeprefix("data: "))["choices"][0]["finish_reason"]
