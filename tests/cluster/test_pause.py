import asyncio
import itertools
import threading
import time

import pytest

import pdray
from tests.engines import (
    TOLERANCE,
    assert_matches,
    fresh_prompt,
    in_background,
    launch,
    logprob_error,
    params,
    queued,
    total,
    wait_until,
)
from tests.faults import held_writes, slow_steps
from tests.version_oracle import check_stream

SETTINGS = {"chunk_tokens": 64, "kv_tokens": 1024, "max_running_requests": 8}
MODES = ("retract", "in_place", "abort", "drain")


def start(engine, prompt, max_new_tokens=300):
    """A stream that has made its first token."""
    stream = engine.stream(prompt, params(max_new_tokens))
    return itertools.chain([next(stream)], stream)


def test_results_after_pause_update_and_continue_equal_a_cold_start(engine, checkpoints):
    prompts, seeded = [fresh_prompt(length) for length in (5, 100, 200)], params(20, sampling_seed=7, n=2)
    engine.generate(prompts, seeded)

    engine.pause_generation("retract")
    engine.update_weights_from_disk(checkpoints[1].folder, weight_version="1")
    engine.continue_generation()

    with launch(checkpoints[1], **SETTINGS) as cold:
        for updated, expected in zip(engine.generate(prompts, seeded), cold.generate(prompts, seeded), strict=True):
            assert updated.token_ids == expected.token_ids
            assert updated.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
            assert (updated.weight_version, updated.cached_tokens) == ("1", expected.cached_tokens)
        assert engine.weights_checksums() == cold.weights_checksums()


@pytest.mark.parametrize("mode", MODES)
def test_nothing_moves_after_a_pause_returns(engine, checkpoints, mode):
    prompts = [fresh_prompt(150) for _ in range(12)]
    with slow_steps(engine, "prefill-0", 0.03):
        batch = in_background(engine.generate, prompts, params(30))
        wait_until(lambda: queued(engine, "transfer") and total(engine, "load") >= 12)
        engine.pause_generation(mode)

    paused = engine.nodes()
    time.sleep(0.5)
    assert engine.nodes() == paused
    assert (total(engine, "pages_in_use") > 0) == (mode == "in_place")
    assert wait_until(batch.done) if mode in ("abort", "drain") else not batch.done()
    engine.flush_cache()
    engine.continue_generation()

    for prompt, result in zip(prompts, batch.result(), strict=True):
        if mode != "abort":
            assert_matches(checkpoints[0].oracle, prompt, result)
    assert any(result.finish_reason.type == "abort" for result in batch.result()) == (mode == "abort")


def test_pause_waits_for_a_write_that_is_under_way(engine, checkpoints, tmp_path):
    prompt = fresh_prompt(100)
    with held_writes(engine, "prefill-0", tmp_path / "go"):
        request = in_background(engine.generate, prompt, params(3))
        wait_until(lambda: queued(engine, "inflight"))
        pause = in_background(engine.pause_generation, "in_place")
        time.sleep(1)
        assert not pause.done()
        (tmp_path / "go").touch()
        pause.result()
    engine.continue_generation()
    assert_matches(checkpoints[0].oracle, prompt, *request.result())


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_each_token_reports_the_version_that_made_it(engine, checkpoints, mode):
    prompt = fresh_prompt(80)
    with slow_steps(engine, "decode-0", 0.02):
        stream = start(engine, prompt)
        engine.update_weights(checkpoints[1].tensors(), "next", mode=mode)
    pieces = list(stream)

    assert [span.version for span in pieces[-1].weight_versions] == ["start", "next"]
    assert pieces[-1].prefill_weight_versions == [("next" if mode == "retract" else "start", 0, 80)]
    models = {"start": checkpoints[0].oracle.model, "next": checkpoints[1].oracle.model}
    assert check_stream(prompt, pieces, models) == 300


def test_kv_kept_in_place_serves_no_later_request(engine, checkpoints):
    prompt = fresh_prompt(160)
    with slow_steps(engine, "decode-0", 0.02):
        old = start(engine, prompt)
        engine.update_weights(checkpoints[1].tensors(), "next", mode="in_place")
    follow_up = prompt + [token for piece in old for token in piece.token_ids]

    (result,) = engine.generate(follow_up, params(4))

    assert result.cached_tokens == 0
    assert_matches(checkpoints[1].oracle, follow_up, result)


def test_retract_between_two_chunks_keeps_no_old_kv(engine, checkpoints):
    prompt, steps = fresh_prompt(900), total(engine, "steps")
    with slow_steps(engine, "prefill-0", 0.2):
        request = in_background(engine.generate, prompt, params(4))
        wait_until(lambda: total(engine, "steps") >= steps + 2)
        engine.pause_generation("retract")
    engine.update_weights(checkpoints[1].tensors(), "next")
    engine.continue_generation()

    (result,) = request.result()
    assert result.num_retractions == 1
    assert_matches(checkpoints[1].oracle, prompt, result)


def test_abort_returns_the_tokens_so_far_and_new_requests_wait(engine, checkpoints):
    prompt = fresh_prompt(10)
    with slow_steps(engine, "decode-0", 0.2):  # so that the client's own abort arrives during the last step
        steps = total(engine, "steps")
        request = in_background(engine.generate, prompt, params(900))
        wait_until(lambda: total(engine, "steps") > steps + 3)
        engine.pause_generation("abort")
    late = in_background(engine.generate, prompt, params(3))
    wait_until(lambda: queued(engine, "held"))
    engine.pause_generation("abort")

    (result,) = request.result()
    assert result.finish_reason.type == "abort"
    assert len(result.token_ids) == total(engine, "steps") - steps
    assert logprob_error(checkpoints[0].oracle, prompt, result) < TOLERANCE
    assert not late.done()
    engine.continue_generation()
    engine.continue_generation()
    assert_matches(checkpoints[0].oracle, prompt, *late.result())


def test_flush_update_and_continue_work_first_time_at_four_times_capacity(engine, checkpoints):
    prompts = [fresh_prompt(100) for _ in range(32)]
    with slow_steps(engine, "decode-0", 0.02):
        batch = in_background(engine.generate, prompts, params(28))
        wait_until(lambda: total(engine, "load") >= 32)
        engine.pause_generation("retract")
    engine.flush_cache()
    engine.update_weights_from_disk(checkpoints[1].folder, "next")
    assert engine.status()["gate"] == "retract"
    engine.continue_generation()

    oracles = {"start": checkpoints[0].oracle, "next": checkpoints[1].oracle}
    for prompt, result in zip(prompts, batch.result(), strict=True):
        assert len(result.token_ids) == 28
        for version, first, end in result.weight_versions:
            assert logprob_error(oracles[version], prompt, result, first, end) < TOLERANCE


def test_flush_forgets_prefixes(engine):
    prompt = fresh_prompt(100)
    assert [engine.generate(prompt, params(1))[0].cached_tokens for _ in range(2)] == [0, 96]
    engine.flush_cache()
    assert engine.generate(prompt, params(1))[0].cached_tokens == 0


@pytest.mark.parametrize("order", list(itertools.permutations(["pause", "update", "continue"])), ids="-".join)
def test_pause_update_and_continue_may_race(engine, checkpoints, order):
    calls = {
        "pause": engine.pause_generation,
        "update": lambda: engine.update_weights(checkpoints[1].tensors(), "next"),
        "continue": engine.continue_generation,
    }
    stream = start(engine, fresh_prompt(70))

    for call in [in_background(calls[name]) for name in order]:
        call.result()

    assert {node["weight_version"] for node in engine.nodes()} == {"next"}
    engine.continue_generation()
    assert sum(len(piece.token_ids) for piece in stream) == 300


def test_late_arrivals_do_not_keep_a_drain_from_ending(engine):
    stop, finished = threading.Event(), []

    async def submit():
        while not stop.is_set():
            finished.extend(await engine.aio.generate(fresh_prompt(70), params(3)))

    async def submit_without_rest():
        await asyncio.gather(*(submit() for _ in range(6)))

    load = in_background(asyncio.run, submit_without_rest())
    try:
        for _ in range(100):
            engine.pause_generation("drain")
            assert total(engine, "pages_in_use") == 0
            engine.continue_generation()
    finally:
        stop.set()
    load.result()
    assert len(finished) > 100
    assert {(result.finish_reason.type, result.num_retractions) for result in finished} == {("length", 0)}


def test_a_drain_that_times_out_harms_nothing(engine):
    pids = [node["pid"] for node in engine.nodes()]
    with slow_steps(engine, "decode-0", 0.05):
        stream = start(engine, fresh_prompt(10))
        with pytest.raises(pdray.EngineUnavailableError, match="decode-0 did not drain"):
            engine.pause_generation("drain", drain_timeout=0.2)
    assert sum(len(piece.token_ids) for piece in stream) == 300
    assert [node["pid"] for node in engine.nodes()] == pids


def test_an_unknown_mode_is_refused(engine):
    with pytest.raises(pdray.InvalidRequestError, match="did you mean 'in_place'"):
        engine.pause_generation("inplace")


def test_an_event_loop_runs_through_a_pause_an_update_and_a_continue(engine, checkpoints):
    aio, turns = engine.aio, 0

    def tensors(loop):
        for item in checkpoints[1].tensors().items():
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(30)
            yield item

    async def count_turns():
        nonlocal turns
        while True:
            await asyncio.sleep(0)
            turns += 1

    async def train():
        counter, versions = asyncio.create_task(count_turns()), []
        for call in (
            aio.pause_generation(),
            aio.update_weights(tensors(asyncio.get_running_loop()), "tensors"),
            aio.update_weights_from_disk(checkpoints[2].folder, "disk"),
            aio.continue_generation(),
            aio.rename_weights(7),
        ):
            before = turns
            await call
            assert turns > before
            versions.append(await aio.weight_version)
        counter.cancel()
        return versions, await aio.generate(prompt, params(4))

    prompt = fresh_prompt(70)
    versions, (result,) = asyncio.run(train())
    assert versions == ["start", "tensors", "disk", "disk", "7"]
    assert result.weight_version == "7"
    assert_matches(checkpoints[2].oracle, prompt, result)
