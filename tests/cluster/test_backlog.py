"""Aborts, pauses and a stop reach the samples that wait for room in any client."""

import os
import signal

import pytest

import pdray
from pdray.launcher import stop
from pdray.protocol.aborts import BY_A_PAUSE, CUT_BY_AN_UPDATE, ON_REQUEST
from tests.engines import assert_matches, fresh_prompt, in_background, node_named, params, total, wait_until
from tests.faults import slow_steps

SETTINGS = {"prefill": 0, "decode": 2, "max_running_requests": 4, "max_queued_requests": 16}


@pytest.fixture
def other(engine):
    with pdray.connect(engine.name) as other:
        yield other


@pytest.fixture
def slow(engine):
    with slow_steps(engine, "decode-0", 0.02), slow_steps(engine, "decode-1", 0.02):
        yield


def start_batch(engine, client, count=100, **options):
    """Returns once 8 run and 16 are queued, and the rest have been refused."""
    refusals, steps = total(engine, "refusals"), total(engine, "steps")
    batch = in_background(client.generate, [fresh_prompt(8) for _ in range(count)], params(2000), **options)
    wait_until(lambda: total(engine, "refusals") >= refusals + count - 24 and total(engine, "steps") > steps + 6)
    return batch


def messages(results):
    return {result.finish_reason.message for result in results}


def test_abort_pause_ends_every_clients_backlog_and_later_requests_wait(engine, other, slow, checkpoints):
    batches = [start_batch(engine, client) for client in (other, engine)]
    engine.pause_generation("abort")
    later = in_background(other.generate, prompt := fresh_prompt(8), params(3))
    results = [result for batch in batches for result in batch.result(30)]
    engine.continue_generation()

    assert (len(results), messages(results)) == (200, {BY_A_PAUSE})
    assert 0 < sum(bool(result.token_ids) for result in results) < 100
    assert_matches(checkpoints[0].oracle, prompt, *later.result(30))


@pytest.mark.parametrize("rid", ["x", None])
def test_abort_reaches_another_clients_backlog_and_nothing_later(engine, other, slow, rid):
    batch = start_batch(engine, other, rid="x")
    engine.abort(rid) if rid else engine.abort_all()
    later = other.generate([fresh_prompt(8) for _ in range(50)], params(2), rid="x")

    assert messages(batch.result(30)) == {ON_REQUEST}
    assert {result.finish_reason.type for result in later} == {"length"}


def test_stopping_without_a_gateway_returns_the_tokens_so_far(engine, other, slow, monkeypatch):
    monkeypatch.setattr(stop, "_DRAIN_SECONDS", 0.1)
    batch = start_batch(engine, other)
    stop.finish_requests(engine.name)
    results = batch.result(30)
    engine.continue_generation()

    assert messages(results) == {BY_A_PAUSE} and len(results) == 100
    assert any(result.token_ids for result in results)


def test_node_that_dies_in_a_drain_gives_no_sample_two_versions(engine, other, checkpoints):
    pid, last = node_named(engine, "decode-1")["pid"], {}
    with slow_steps(engine, "decode-1", 0.02):
        stream = other.stream([fresh_prompt(8) for _ in range(4)], params(500))
        while len(last) < 4:
            if (piece := next(stream)).token_ids:
                last[piece.prompt_index] = piece
        pause = in_background(engine.pause_generation, "drain")
        wait_until(lambda: engine.status()["gate"] == "draining")
    os.kill(pid, signal.SIGKILL)
    pause.result()
    engine.update_weights(checkpoints[1].tensors(), "next")
    engine.continue_generation()
    last |= {piece.prompt_index: piece for piece in stream}

    assert {span.version for piece in last.values() for span in piece.weight_versions} == {"start"}
    assert messages(last.values()) == {None, CUT_BY_AN_UPDATE}
