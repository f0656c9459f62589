"""Real signals to real processes, over both transports."""

import itertools
import signal

import httpx
import pytest

from tests.engines import (
    assert_matches,
    fresh_prompt,
    in_background,
    node_named,
    params,
    queued,
    total,
    wait_until,
)
from tests.faults import (
    held_writes,
    inside,
    kill_actor,
    one_failed_write,
    signal_node,
    slow_steps,
    wait_for_successor,
    wedge_loop,
)

SETTINGS = {"decode": 2, "kv_tokens": 1024, "node_timeout": 4, "port": 0}


def _on_transports(marks_of_direct):
    cases = [pytest.param({"transport": "tcp"}, id="tcp")]
    cases.append(pytest.param({"transport": "direct"}, id="direct", marks=marks_of_direct))
    return pytest.mark.parametrize("cluster", cases, indirect=True)


on_both = _on_transports(())  # for faults that meet a write, which each transport fences in its own way
on_tcp_in_ci = _on_transports(pytest.mark.long)


def busy_decode_node(engine):
    return wait_until(lambda: [node for node in engine.nodes() if node["role"] == "decode" and node["load"]])[0]["name"]


def tokens_by_sample(pieces):
    tokens = {}
    for piece in pieces:
        tokens.setdefault(piece.sample_index, []).extend(piece.token_ids)
    return [tokens[index] for index in sorted(tokens)]


@on_both
def test_a_failed_write_is_retried(engine, checkpoints):
    prompt, failures, received = fresh_prompt(100), total(engine, "failed_handoffs"), total(engine, "kv_bytes_received")
    with one_failed_write(engine, "prefill-0"):
        assert_matches(checkpoints[0].oracle, prompt, *engine.generate(prompt, params(3)))
    assert total(engine, "failed_handoffs") == failures + 1
    assert total(engine, "kv_bytes_received") > received


@on_both
def test_pages_promised_to_a_dead_writer_come_back(engine, checkpoints, tmp_path):
    for _ in range(2):  # together, more than either pool holds
        with held_writes(engine, "prefill-0", tmp_path / "never"):
            request = in_background(engine.generate, fresh_prompt(900), params(3), rid="doomed")
            wait_until(lambda: queued(engine, "inflight"))
            engine.abort("doomed")
            assert request.result()[0].finish_reason.type == "abort"
            wait_until(lambda: queued(engine, "quarantine") == 1)
            pid = signal_node(engine, "prefill-0", signal.SIGKILL)
            wait_until(lambda: (node_named(engine, "prefill-0") or {}).get("pid") != pid)  # noqa: B023
        prompt = fresh_prompt(200)
        assert_matches(checkpoints[0].oracle, prompt, *engine.generate(prompt, params(3)))
        assert engine.status()["healthy"]
        wait_for_successor(engine, "prefill-0", pid)
        wait_until(lambda: total(engine, "pages_in_use") == 0)


@pytest.mark.parametrize("role", ["prefill", "decode"])
@on_tcp_in_ci
def test_a_request_outlives_a_node_that_stops_mid_write(engine, checkpoints, tmp_path, role):
    prompt = fresh_prompt(500)
    with held_writes(engine, "prefill-0", tmp_path / "go"):
        request = in_background(engine.generate, prompt, params(5))
        wait_until(lambda: queued(engine, "inflight"))
        victim = "prefill-0" if role == "prefill" else busy_decode_node(engine)
        pid = signal_node(engine, victim, signal.SIGSTOP)
        (tmp_path / "go").touch()

        assert_matches(checkpoints[0].oracle, prompt, *request.result())
    wait_for_successor(engine, victim, pid)


@on_both
def test_a_write_that_lands_late_reaches_no_other_request(engine, checkpoints, tmp_path):
    """The write is released only when every timeout has passed and its pages belong to others."""

    def plant(actor):
        import time

        agent = actor._driver.ranks.leader.transport._agent
        write = agent.write

        def late(source, peer, blocks, give_up, on_progress):
            del agent.write
            while not (go.exists() or give_up()):
                time.sleep(0.01)
            write(source, peer, blocks, lambda: False)

        agent.write = late

    go = tmp_path / "go"
    inside(engine, "prefill-0", plant)
    first = in_background(engine.generate, fresh_prompt(1000), params(3), rid="first")
    wait_until(lambda: queued(engine, "inflight"))
    engine.abort("first")
    first.result()
    wait_until(lambda: queued(engine, "quarantine") == 1)
    wait_until(lambda: queued(engine, "quarantine") == 0)

    prompts = [fresh_prompt(900), fresh_prompt(900)]
    with slow_steps(engine, "decode-0", 0.01), slow_steps(engine, "decode-1", 0.01):
        others = in_background(engine.generate, prompts, params(100))
        wait_until(lambda: sum(node["queues"]["running"] for node in engine.nodes() if node["role"] == "decode") == 2)
        go.touch()
        for prompt, result in zip(prompts, others.result(), strict=True):
            assert_matches(checkpoints[0].oracle, prompt, result)


@pytest.mark.parametrize("fault", [signal.SIGTERM, signal.SIGKILL, "wedge"], ids=["term", "kill", "wedge"])
@on_tcp_in_ci
def test_streams_go_on_elsewhere_with_no_token_lost_or_repeated(engine, fault):
    prompt, seeded = fresh_prompt(100), params(150, n=3, sampling_seed=1)
    undisturbed = [result.token_ids for result in engine.generate(prompt, seeded)]
    prefill_pid = node_named(engine, "prefill-0")["pid"]

    with slow_steps(engine, "decode-0", 0.03), slow_steps(engine, "decode-1", 0.03):
        stream = engine.stream(prompt, seeded)
        pieces = list(itertools.islice(stream, 9))
        victim = busy_decode_node(engine)
        pid = node_named(engine, victim)["pid"]
        wedge_loop(engine, victim) if fault == "wedge" else signal_node(engine, victim, fault)
        wait_until(lambda: any(problem.startswith(victim) for problem in engine.status()["problems"]))
    pieces += stream

    assert tokens_by_sample(pieces) == undisturbed
    assert sum(piece.finish_reason is not None for piece in pieces) == 3
    wait_for_successor(engine, victim, pid)
    assert node_named(engine, "prefill-0")["pid"] == prefill_pid


@pytest.mark.parametrize("restarts", [2, pytest.param(10, marks=pytest.mark.long)])
@on_tcp_in_ci
def test_a_prefill_node_outlasts_restarts_of_its_peers(engine, restarts):
    prefill_pid = node_named(engine, "prefill-0")["pid"]
    for _ in range(restarts // 2):
        for name, pid in [(name, signal_node(engine, name, signal.SIGKILL)) for name in ("decode-0", "decode-1")]:
            wait_for_successor(engine, name, pid)
        wait_until(lambda: len(engine._handle.connect().session.view.decode_nodes) == 2)
        engine.generate([fresh_prompt(100) for _ in range(4)], params(2))
        assert all(node["kv_bytes_received"] for node in engine.nodes() if node["role"] == "decode")
        assert total(engine, "failed_handoffs") == 0
    assert node_named(engine, "prefill-0")["pid"] == prefill_pid


@on_tcp_in_ci
def test_a_pause_evicts_a_silent_node_and_returns(engine):
    pid = signal_node(engine, "decode-1", signal.SIGSTOP)
    engine.pause_generation()
    assert (node_named(engine, "decode-1") or {}).get("pid") != pid
    engine.continue_generation()
    wait_for_successor(engine, "decode-1", pid)


@on_tcp_in_ci
def test_a_step_longer_than_the_timeout_is_no_failure(engine, checkpoints):
    pids, prompt = [node["pid"] for node in engine.nodes()], fresh_prompt(100)
    with slow_steps(engine, "prefill-0", 2 * SETTINGS["node_timeout"], busy=True):
        request = in_background(engine.generate, prompt, params(2))
        while not request.done():
            assert httpx.get(f"{engine.url}/health", timeout=60).json() == {"healthy": True, "problems": []}
    assert_matches(checkpoints[0].oracle, prompt, *request.result())
    assert [node["pid"] for node in engine.nodes()] == pids


@on_tcp_in_ci
def test_killing_the_controller_interrupts_no_request(engine, checkpoints):
    prompt, pids = fresh_prompt(100), [node["pid"] for node in engine.nodes()]
    with slow_steps(engine, "decode-0", 0.02), slow_steps(engine, "decode-1", 0.02):
        request = in_background(engine.generate, prompt, params(100))
        busy_decode_node(engine)
        kill_actor(engine, "controller")
        assert_matches(checkpoints[0].oracle, prompt, *engine.generate(prompt, params(2)))
        (result,) = request.result()
    assert_matches(checkpoints[0].oracle, prompt, result)
    assert [node["pid"] for node in engine.nodes()] == pids


@on_tcp_in_ci
def test_a_killed_gateway_comes_back_and_its_requests_are_freed(engine):
    body = {"input_ids": fresh_prompt(10), "sampling_params": {"max_new_tokens": 2}}
    engine.pause_generation()
    held = in_background(httpx.post, f"{engine.url}/generate", json=body, timeout=60)
    wait_until(lambda: total(engine, "load") == 1)

    kill_actor(engine, "gateway")

    assert isinstance(held.exception(), httpx.TransportError)
    wait_until(lambda: total(engine, "load") == 0)
    engine.continue_generation()
    wait_until(lambda: httpx.get(f"{engine.url}/health", timeout=60).status_code == 200)
    assert len(httpx.post(f"{engine.url}/generate", json=body, timeout=60).json()["output_ids"]) == 2
