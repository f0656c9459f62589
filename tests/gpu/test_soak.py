"""Handoffs without rest to two decode nodes, of which one is killed on the way."""

import random
import signal
import time

import pytest

from tests.engines import TRANSPORTS, fresh_prompt, node_named, params, total, wait_until
from tests.faults import signal_node, wait_for_successor
from tests.gpu.setup import MARKS, REHEARSAL, BFloat16Checkpoint, launch_in_bfloat16

pytestmark = MARKS
SECONDS = 2 if REHEARSAL else 40  # before the kill, and again after it


def hand_off(engine, checkpoint, rng):
    deadline, rounds = time.monotonic() + SECONDS, []
    while len(rounds) < 2 or time.monotonic() < deadline:
        prompts = [fresh_prompt(rng.randrange(70, 900)) for _ in range(16)]
        results = engine.generate(prompts, params(4))
        assert {result.finish_reason.type for result in results} == {"length"}
        rounds.append((prompts, results))
    for prompts, results in rounds[0], rng.choice(rounds), rounds[-1]:
        checkpoint.assert_accurate(prompts, results)


# Over TCP, UCX copies through the host, which is where NIXL's own thread has been seen to crash.
@pytest.mark.parametrize("transport", ["tcp"] if REHEARSAL else ["direct", "tcp"])
def test_a_prefill_node_outlasts_a_soak_and_a_restart_of_its_peer(shared_ray, tmp_path, monkeypatch, transport):
    monkeypatch.setitem(TRANSPORTS, "tcp", {"UCX_TLS": "tcp" if REHEARSAL else "tcp,cuda_copy"})
    checkpoint, rng = BFloat16Checkpoint(tmp_path, 0), random.Random(0)
    with launch_in_bfloat16(checkpoint, transport=transport, decode=2, kv_tokens=16_384) as engine:
        writer = node_named(engine, "prefill-0")["pid"]
        hand_off(engine, checkpoint, rng)
        assert total(engine, "failed_handoffs") == 0
        wait_for_successor(engine, "decode-1", signal_node(engine, "decode-1", signal.SIGKILL))
        hand_off(engine, checkpoint, rng)

        assert node_named(engine, "prefill-0")["pid"] == writer
        assert all(node["kv_bytes_received"] for node in engine.nodes() if node["role"] == "decode")
        assert total(engine, "failed_handoffs") == 0
        wait_until(lambda: total(engine, "pages_in_use") == 0)
