"""KV crosses from a prefill node to a decode node, or the request goes on without it."""

from dataclasses import replace

import pytest
from msgspec import structs

from pdray.protocol.errors import InvalidRequestError
from pdray.protocol.validation import Limits, Validator
from pdray.sim.cluster import Cluster
from pdray.sim.setup import HANDOFF, Setup
from tests.sim.stories import (
    finish_exactly,
    on_both_transports,
    queue,
    request,
    stall_a_write,
    submit,
    submit_many,
)


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("prompt_tokens", [17, 31, 32, 33, 64, 65, 66])
def test_decode_node_computes_only_the_last_prompt_token(prompt_tokens, steps_in_flight):
    cluster = Cluster(Setup(steps_in_flight=steps_in_flight))
    finish_exactly(cluster, submit(cluster, 1, prompt_tokens))
    assert [plan.counts for plan in cluster.nodes["d0"].plans] == [[1]] * 8
    cluster.check_ending()


def test_samples_of_one_prompt_share_one_handoff():
    cluster = Cluster(Setup(prefill=2, decode=2))
    first = request(1, 65)
    samples = cluster.client.submit([structs.replace(first, sample_index=index) for index in range(8)])
    finish_exactly(cluster, *samples)
    nodes = cluster.nodes.values()
    assert sum(node.counters.kv_bytes_received for node in nodes) == 4  # a page is one byte here
    assert sum(sum(plan.counts) for node in nodes if node.role == "prefill" for plan in node.plans) == 64
    assert len({tuple(sample.tokens) for sample in samples}) == 8
    cluster.check_ending()


def test_cached_pages_are_not_sent_again():
    cluster = Cluster(Setup())
    finish_exactly(cluster, submit(cluster, 1, 49))
    finish_exactly(cluster, longer := submit(cluster, 1, 81))
    assert cluster.nodes["d0"].counters.kv_bytes_received == 5
    assert longer.outputs[-1].num_cached_tokens == 48


@on_both_transports
def test_failed_write_is_retried_at_once(transport):
    cluster = Cluster(Setup(transport=transport))
    cluster.trap_next_write("fail")
    finish_exactly(cluster, submit(cluster, 1), within=2)
    counters = cluster.nodes["d0"].counters
    assert (counters.failed_handoffs, counters.kv_bytes_received) == (1, 3)
    cluster.check_ending()


def test_request_whose_handoffs_keep_failing_is_computed_locally():
    cluster = Cluster(Setup(chunk_tokens=64))
    for _ in range(HANDOFF.max_attempts):
        cluster.trap_next_write("fail")
    finish_exactly(cluster, submit(cluster, 1), within=2)
    assert cluster.nodes["d0"].counters.kv_bytes_received == 0
    cluster.check_ending()


@on_both_transports
def test_dead_writers_do_not_drain_the_pool(transport):
    cluster = Cluster(Setup(transport=transport, num_pages=4))
    for topic in range(5):
        stream, _ = stall_a_write(cluster, topic)
        cluster.client.abort(stream)
        cluster.kill("p0")
        cluster.run_until(lambda: cluster.is_whole() and not cluster.nodes["d0"].counters.pages_in_use, within=4)
    cluster.check_ending()


@on_both_transports
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_request_completes_elsewhere_when_a_peer_stops_mid_write(transport, role):
    cluster = Cluster(Setup(transport=transport, prefill=2, decode=2))
    bystander = submit(cluster, 2, 4, 400)
    stream, trap = stall_a_write(cluster, 1)
    cluster.nodes[getattr(trap.caught.attempt, role).name].stop()
    cluster.run_for(1)
    before = len(bystander.tokens)
    cluster.run_for(1)
    assert len(bystander.tokens) > before + 20
    finish_exactly(cluster, stream, within=10)
    finish_exactly(cluster, bystander)
    cluster.check_ending()


@on_both_transports
def test_late_write_cannot_reach_another_requests_pages(transport):
    cluster = Cluster(Setup(transport=transport, num_pages=4, step_seconds=0.1))
    first, write = stall_a_write(cluster, 1)
    cluster.client.abort(first)
    second = submit(cluster, 2, 8, 56)
    cluster.run_until(lambda: len(second.tokens) > 44)
    write.release()
    finish_exactly(cluster, second)
    cluster.check_ending()


@on_both_transports
def test_stalled_write_to_a_live_request_is_shut_out_and_retried(transport):
    cluster = Cluster(Setup(transport=transport))
    writer = cluster.nodes["p0"]
    stream, _ = stall_a_write(cluster, 1)
    finish_exactly(cluster, stream, within=HANDOFF.write_timeout + 2)
    cluster.check_ending()
    assert writer.alive == (transport == "tcp")  # only its death stops a direct copy


@on_both_transports
def test_writer_outlives_restarts_of_its_peer(transport):
    cluster = Cluster(Setup(transport=transport))
    writer = cluster.nodes["p0"]
    for topic in range(10):
        cluster.kill("d0")
        cluster.run_until(cluster.is_whole)
        finish_exactly(cluster, submit(cluster, topic))
        assert cluster.nodes["d0"].counters.kv_bytes_received == 3
    assert writer.alive
    cluster.check_ending()


def test_writer_outlives_a_cut_link():
    cluster = Cluster(Setup(transport="tcp"))
    writer = cluster.nodes["p0"]
    stream, write = stall_a_write(cluster, 1)
    restore = cluster.cut("p0", "d0")
    write.release()
    finish_exactly(cluster, stream)
    restore()
    cluster.run_for(1)
    finish_exactly(cluster, submit(cluster, 2))
    assert writer.alive and cluster.nodes["d0"].counters.kv_bytes_received == 3
    cluster.check_ending()


def test_job_that_arrives_after_its_cancel_never_starts():
    for seed in range(10):
        cluster = Cluster(Setup(num_pages=4, duplication=1.0, longest_delay=0.5), seed)
        restore = cluster.cut("p0", "d0")
        first = submit(cluster, 1)
        cluster.run_until(lambda cluster=cluster: queue(cluster, "d0", "transfer"))
        cluster.client.abort(first)
        cluster.finish(first)
        restore()
        finish_exactly(cluster, submit(cluster, 2, 8, 56))
        cluster.check_ending()


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_transfers_that_fill_the_pool_exactly_all_finish(steps_in_flight):
    cluster = Cluster(Setup(num_pages=8, steps_in_flight=steps_in_flight))
    finish_exactly(cluster, *submit_many(cluster, range(4), 32, 40), submit(cluster, 9, 112, 16))
    cluster.check_ending()


def test_prompt_that_can_never_fit_is_refused_before_it_reaches_a_node():
    limits = Limits(vocab_size=64, context_length=4096, pool_tokens=128, eos_token_ids=())
    validator = Validator({}, limits, stream=False)
    with pytest.raises(InvalidRequestError, match="KV pool holds 128"):
        validator.request([1] * 128, validator.params({}), fresh_seed=0)
    cluster = Cluster(Setup(num_pages=8))
    request, _ = validator.request([1] * 127, validator.params({}), fresh_seed=0)
    finish_exactly(cluster, *cluster.client.submit([request]))


def test_short_prompt_passes_one_that_waits_for_a_credit():
    cluster = Cluster(Setup(handoff=replace(HANDOFF, credits=1)))
    _, write = stall_a_write(cluster, 1)
    long, short = submit(cluster, 2), submit(cluster, 3, 4)
    finish_exactly(cluster, short, within=1)
    assert not long.done
    write.release()
    cluster.check_ending()
