"""One slot, one credit and a queue of four."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from urllib.parse import urlsplit

import httpx
import pytest

import pdray
from pdray.cli.status_table import show
from tests.engines import assert_matches, fresh_prompt, in_background, params, queued, total, wait_until
from tests.faults import held_writes, inside, signal_node, slow_steps, wait_for_successor, wedge_loop
from tests.http import events, get, post
from tests.metrics.prometheus import Scrape

SETTINGS = {"max_running_requests": 1, "handoff_credits": 1, "max_queued_requests": 4, "port": 0, "node_timeout": 4}


def body(length=80, max_new_tokens=5, n=1, **more):
    sampling = {"max_new_tokens": max_new_tokens, "ignore_eos": True, "temperature": 0, "n": n}
    return {"input_ids": fresh_prompt(length), "sampling_params": sampling, **more}


@pytest.mark.parametrize("stream", [False, True])
def test_each_of_a_flood_gets_its_whole_output_or_one_refusal(engine, stream):
    bodies = [body(stream=stream) for _ in range(32)]
    engine.pause_generation()
    calls = [in_background(post, engine, "/generate", **each) for each in bodies]
    wait_until(lambda: sum(call.done() for call in calls) == 28)
    assert total(engine, "load") == 4
    engine.continue_generation()

    replies = [call.result() for call in calls]
    assert sorted(reply.status_code for reply in replies) == [200] * 4 + [503] * 28
    for each, reply in zip(bodies, replies, strict=True):
        if reply.status_code == 503:
            assert 4 <= int(reply.headers["Retry-After"]) <= 60
            assert "queue is full" in reply.json()["error"]["message"]
        else:
            (expected,) = engine.generate(each["input_ids"], each["sampling_params"])
            assert (events(reply)[-1] if stream else reply.json())["output_ids"] == expected.token_ids


def test_a_refused_sample_stops_its_siblings(engine):
    steps = total(engine, "steps")
    with pytest.raises(pdray.QueueFullError):
        list(engine.stream(fresh_prompt(80), params(1500, n=32)))
    wait_until(lambda: total(engine, "load") == 0)
    assert total(engine, "steps") - steps < 1500


def test_a_batch_waits_for_room_and_so_may_any_caller(engine, checkpoints):
    prompts = [fresh_prompt(80) for _ in range(32)]
    singles = [in_background(post, engine, "/generate", **body(wait_for_room=True)) for _ in range(16)]
    for prompt, result in zip(prompts, engine.generate(prompts, params(3)), strict=True):
        assert_matches(checkpoints[0].oracle, prompt, result)
    assert [single.result().status_code for single in singles] == [200] * 16


def test_the_load_the_metrics_and_the_status_count_what_waits_in_a_client_and_in_a_gateway(engine, capsys):
    def waiting():
        return get(engine, "/v1/loads").json()["loads"][0]["num_waiting_reqs"]

    def metric(name):
        return Scrape(engine.metrics()).total(name, queue="unsent")

    def shows_them():
        show(engine.status())
        return "unsent=22 held=4" in capsys.readouterr().out

    engine.pause_generation()
    batch = in_background(engine.generate, [fresh_prompt(80) for _ in range(16)], params(3))
    over_http = in_background(post, engine, "/generate", **body(n=10, wait_for_room=True))
    wait_until(lambda: waiting() == 26)
    wait_until(lambda: get(engine, "/get_load").json()[0]["num_pending_tokens"] == 26 * 80)
    wait_until(lambda: metric("queue_depth") == 22 and metric("queue_oldest_seconds") > 0)
    wait_until(shows_them)
    engine.abort_all()
    assert len(batch.result()) + len(over_http.result().json()) == 26
    wait_until(lambda: waiting() == metric("queue_depth") == 0, timeout=5)  # well before a count would lapse
    engine.continue_generation()


def test_requests_that_wait_for_room_can_be_aborted(engine):
    engine.pause_generation()
    batch = in_background(engine.generate, [fresh_prompt(80) for _ in range(16)], params(3))
    wait_until(lambda: total(engine, "load") == 4)
    engine.abort_all()
    assert [result.finish_reason.type for result in batch.result()] == ["abort"] * 16
    engine.continue_generation()


@pytest.mark.parametrize(
    ("path", "fields"), [("/abort_request", {"rid": "x"}), ("/pause_generation", {"mode": "abort"})]
)
def test_an_abort_reaches_a_request_whose_body_is_still_being_read(engine, path, fields):
    address, content = urlsplit(engine.url), json.dumps(body(rid="x")).encode()
    head = b"POST /generate HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nConnection: close\r\n"
    with socket.create_connection((address.hostname, address.port), 30) as connection:
        connection.sendall(head + b"Content-Length: %d\r\n\r\n" % len(content))
        with connection.makefile("rb") as reply:
            assert b"100 Continue" in reply.readline()
            assert post(engine, path, **fields).status_code == 200
            engine.continue_generation()
            connection.sendall(content)
            assert b'"type":"abort"' in reply.read()
    assert post(engine, "/generate", **body(rid="x")).json()["meta_info"]["finish_reason"]["type"] == "length"


def test_a_pause_stops_deadlines(engine):
    engine.pause_generation()
    wait_until(lambda: engine._handle.connect().session.view.gate == "retract")
    request = in_background(engine.generate, fresh_prompt(10), params(1), timeout=2)
    time.sleep(4)
    engine.continue_generation()
    assert request.result()[0].finish_reason.type == "length"


@contextlib.contextmanager
def open_request(engine, **fields):
    """A connection that is closed without its reply being read."""
    address, content = urlsplit(engine.url), json.dumps(fields).encode()
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(
            b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(content), content)
        )
        yield


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["waiting", "transfer", "running"])
def test_a_disconnect_frees_the_request_at_any_stage(engine, stream, paused, stage):
    # Left alone, each of these requests would take minutes.
    with slow_steps(engine, "decode-0", 0.1), slow_steps(engine, "prefill-0", 0.3), contextlib.ExitStack() as stack:
        for _ in range(2 if stage == "waiting" else 1):
            stack.enter_context(open_request(engine, **body(1100 if stage == "transfer" else 10, 900, stream=stream)))
        wait_until(lambda: engine.nodes()[1]["queues"][stage])
        if paused:
            engine.pause_generation("in_place")
        stack.close()
        wait_until(lambda: total(engine, "load") == total(engine, "pages_in_use") == 0, timeout=30)
    engine.continue_generation()


def test_a_client_that_dies_is_noticed(engine):
    program = f"import pdray; pdray.connect({engine.name!r}).generate([5])"
    engine.pause_generation()
    with subprocess.Popen([sys.executable, "-c", program]) as client:
        wait_until(lambda: total(engine, "load") == 1)
        client.kill()
    wait_until(lambda: total(engine, "load") == 0)
    engine.continue_generation()


def assert_healthy_without_enqueueing(engine):
    before = total(engine, "load"), total(engine, "refusals")
    for path in "/health", "/health_generate":
        assert get(engine, path, timeout=3).status_code == 200
    assert (total(engine, "load"), total(engine, "refusals")) == before


@contextlib.contextmanager
def backlog_with_no_batch(engine, tmp_path):
    """One request waits for a write, and others for its slot."""
    with held_writes(engine, "prefill-0", tmp_path / "go"):
        batch = in_background(engine.generate, [fresh_prompt(80) for _ in range(3)], params(2))
        wait_until(lambda: queued(engine, "inflight") and queued(engine, "waiting") == 2)
        try:
            yield
        finally:
            (tmp_path / "go").touch()
            batch.result()


def test_backlog_and_pause_are_healthy(engine, tmp_path):
    with backlog_with_no_batch(engine, tmp_path):
        assert_healthy_without_enqueueing(engine)
    with slow_steps(engine, "decode-0", 0.05):
        batch = in_background(engine.generate, [fresh_prompt(10) for _ in range(3)], params(1000))
        wait_until(lambda: queued(engine, "waiting") == 2)
        assert_healthy_without_enqueueing(engine)
        engine.pause_generation("abort")
    batch.result()
    time.sleep(SETTINGS["node_timeout"] + 2)
    assert_healthy_without_enqueueing(engine)
    engine.continue_generation()


@pytest.mark.parametrize("fault", ["it queues", "it waits for a batch"])
def test_a_probe_with_an_old_fault_would_be_caught(engine, tmp_path, fault):
    def plant(_):
        import asyncio

        from pdray.server import health_routes as routes

        async def is_idle(engine):
            async def steps():
                return (await engine.nodes())[1]["steps"]

            before = await steps()
            while fault == "it waits for a batch" and routes._is_idle is is_idle and await steps() == before:
                await asyncio.sleep(0.1)
            return fault == "it queues"

        routes._sound, routes._is_idle = routes._is_idle, is_idle

    def remove(_):
        from pdray.server import health_routes as routes

        routes._is_idle = routes._sound

    inside(engine, "gateway", plant)
    try:
        with backlog_with_no_batch(engine, tmp_path), pytest.raises(httpx.ReadTimeout):
            assert_healthy_without_enqueueing(engine)
    finally:
        inside(engine, "gateway", remove)


def test_an_idle_cluster_is_probed_with_a_real_token(engine):
    before = engine.nodes()[1]
    assert get(engine, "/health_generate").status_code == 200
    after = engine.nodes()[1]
    assert after["steps"] == before["steps"] + 1
    assert after["kv_bytes_received"] > before["kv_bytes_received"]


def test_a_probe_that_gets_no_token_fails_for_every_caller(engine, tmp_path):
    def set_patience(seconds, tokens_per_second):
        def plant(_):
            from pdray.server import health_routes as routes

            routes._PROBE_SECONDS, routes._SLOWEST_TOKENS_PER_SECOND = seconds, tokens_per_second

        inside(engine, "gateway", plant)

    set_patience(3, 1000)
    with held_writes(engine, "prefill-0", tmp_path / "go"):
        first = in_background(get, engine, "/health_generate")
        wait_until(lambda: queued(engine, "inflight"))
        replies = get(engine, "/health_generate"), first.result()
        (tmp_path / "go").touch()
    set_patience(20, 100)
    for reply in replies:
        assert (reply.status_code, reply.json()["problems"]) == (503, ["the idle engine made no token in 3 s"])


def test_a_wedged_loop_is_unhealthy_and_then_replaced(engine):
    pid = engine.nodes()[1]["pid"]
    wedge_loop(engine, "decode-0")
    wait_until(lambda: get(engine, "/health").status_code == 503)
    assert get(engine, "/health").json()["problems"][0].startswith("decode-0")
    assert get(engine, "/live").status_code == 200
    wait_for_successor(engine, "decode-0", pid)


@pytest.mark.long
def test_a_long_gpu_step_is_healthy_until_its_layers_stop_ending(engine):
    def plant(actor):
        runner = actor._driver.ranks.leader.runner

        def pass_marks():
            for _ in range(3 * SETTINGS["node_timeout"]):
                time.sleep(1)
                runner._stepper.num_marks_passed += 1

        runner.collect = lambda: (threading.Thread(target=pass_marks).start(), threading.Event().wait())

    pid, deadline = engine.nodes()[1]["pid"], time.monotonic() + 2 * SETTINGS["node_timeout"]
    inside(engine, "decode-0", plant)
    request = in_background(engine.generate, fresh_prompt(10), params(2))
    while time.monotonic() < deadline:
        assert engine.status()["problems"] == []
        time.sleep(0.2)
    wait_for_successor(engine, "decode-0", pid)
    request.result()


def test_with_no_prefill_node_decode_serves_on_and_status_says_so(engine):
    pid = signal_node(engine, "prefill-0", signal.SIGKILL)
    wait_until(lambda: any("prefill-0" in problem for problem in get(engine, "/health").json()["problems"]))
    assert get(engine, "/health").status_code == post(engine, "/generate", **body()).status_code == 200
    wait_for_successor(engine, "prefill-0", pid)


def test_nodes_uses_the_last_snapshot_of_a_node_that_is_slow(engine):
    pid = signal_node(engine, "prefill-0", signal.SIGSTOP)
    try:
        assert get(engine, "/nodes").json()[0]["pid"] == pid
    finally:
        subprocess.run(["kill", "-CONT", str(pid)], check=False)
