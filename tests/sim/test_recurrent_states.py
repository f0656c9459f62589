"""A recurrent state is a resource like a page, but for this: it cannot be rewound."""

from dataclasses import replace as with_fields
from random import Random

import pytest
from msgspec.structs import replace

from pdray.core.cache.hybrid_cache_manager import HybridCacheManager
from pdray.core.cache.kv_cache_manager import KVCacheManager
from pdray.core.node.handoff_receiver import HandoffReceiver
from pdray.protocol.plan import LogprobSpec, Sampling, ScoreRun
from pdray.sim.cluster import Cluster
from pdray.sim.model import undisturbed
from pdray.sim.setup import HANDOFF, Setup
from tests.sim.stories import (
    assert_random_runs_find,
    finish_exactly,
    on_both_transports,
    request,
    stall_a_write,
    submit,
    submit_many,
    succeed,
)

with_and_without_prefill = pytest.mark.parametrize("prefill", [0, 1])
with_and_without_overlap = pytest.mark.parametrize("steps_in_flight", [1, 2])


def hybrid(**setup):
    return Cluster(Setup(**{"num_states": 16, "num_pages": 64} | setup))


def computed(cluster):
    return sum(len(plan.token_ids) for node in cluster.nodes.values() for plan in node.plans)


def cost(cluster, *requests, **weights):
    """The tokens that the whole cluster computes for these requests, which must come out right."""
    before = computed(cluster)
    finish_exactly(cluster, *cluster.client.submit(list(requests)), **weights)
    return computed(cluster) - before


def group(first, size):
    return [replace(first, sample_index=index) for index in range(size)]


def turn(earlier, prompt):
    return replace(earlier, prompt=prompt, max_new_tokens=1)


@with_and_without_prefill
@with_and_without_overlap
@pytest.mark.parametrize("length", [2, 9, 17, 33, 100])
def test_group_computes_its_prompt_once(prefill, steps_in_flight, length):
    cluster = hybrid(prefill=prefill, steps_in_flight=steps_in_flight, num_dp_ranks=2)
    assert cost(cluster, *group(request(0, length, 3), 6)) == length - 1 + 6 * 3
    cluster.check_ending()


@with_and_without_prefill
@pytest.mark.parametrize("num_states", [4, 8, 16])
def test_each_group_in_a_backlog_computes_its_prompt_once(prefill, num_states):
    cluster = hybrid(prefill=prefill, num_states=num_states)
    samples = [sample for topic in range(12) for sample in group(request(topic, 60, 3), 4)]
    assert cost(cluster, *samples) == 12 * (59 + 4 * 3)


@with_and_without_prefill
def test_next_turn_computes_only_what_is_new(prefill):
    cluster, first = hybrid(prefill=prefill), request(0, 37, 70)
    cost(cluster, first)
    assert cost(cluster, turn(first, first.prompt + undisturbed(first) + [1] * 10)) == 1 + 10


def test_step_that_was_planned_past_a_stop_leaves_a_state_that_has_taken_the_stop_token_in():
    cluster, first = hybrid(steps_in_flight=2), request(0, 37, 70)
    first = replace(first, sampling=replace(first.sampling, stop_token_ids=frozenset(undisturbed(first)[20:21])))
    answer = undisturbed(first)
    assert cost(cluster, first) == 37 + len(answer)
    cluster.run_for(0.1)
    assert cost(cluster, turn(first, first.prompt + answer + [1] * 5)) == 5
    assert cost(cluster, turn(first, first.prompt + answer)) == len(answer) + 1  # it is one token too far for this


@with_and_without_prefill
def test_next_turn_finds_the_prompt_though_its_template_rewrites_the_answer_and_the_prompts_end(prefill):
    cluster, first = hybrid(prefill=prefill), request(0, 200, 20)
    cost(cluster, first)
    assert cost(cluster, turn(first, first.prompt[:-4] + [1] * 44)) == 240 - 176


def test_handoff_moves_only_the_pages_that_are_new_and_one_state():
    cluster, first = hybrid(), request(0, 200, 1)
    cost(cluster, first)
    before = cluster.nodes["d0"].counters.kv_bytes_received
    cost(cluster, turn(first, first.prompt[:-4] + [1] * 44))
    assert cluster.nodes["d0"].counters.kv_bytes_received - before == cluster.world.setup.geometry.bytes_of(3, 1)


def test_prefill_node_serves_a_second_decode_node_from_its_snapshot():
    cluster = hybrid(decode=2)
    cost(cluster, request(0, 100, 3))
    succeed(cluster, cluster.remove_node("d0"))
    assert cost(cluster, request(0, 100, 3)) == 3
    assert cluster.nodes["d1"].counters.kv_bytes_received


@with_and_without_prefill
def test_system_prompt_is_computed_twice_however_many_begin_with_it(prefill):
    cluster, first = hybrid(prefill=prefill, num_pages=128), request(0, 160, 1)
    assert cost(cluster, *(turn(first, first.prompt + [topic] * 30) for topic in range(6))) == 2 * 160 + 6 * 30


def test_scored_prompt_is_computed_from_where_its_scores_begin():
    cluster, first = hybrid(prefill=0), request(0, 100, 1)
    cost(cluster, first)
    assert cost(cluster, *group(replace(first, scoring=ScoreRun(70, [], LogprobSpec())), 3)) == 100 + 2 * 30


@with_and_without_prefill
def test_snapshot_returns_from_the_host_tier_once_for_a_whole_group(prefill):
    cluster = hybrid(prefill=prefill, num_pages=16, num_states=4, num_host_pages=256, num_host_states=64)
    for topic in range(6):
        cost(cluster, request(topic, 100, 3))
    assert cost(cluster, *group(request(0, 100, 3), 3)) == 3 * 3
    assert cluster.nodes["d0"].counters.host_states_loaded == 1


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_paused_sample_goes_on_from_its_own_state(mode):
    cluster = hybrid(steps_in_flight=2)
    stream = submit(cluster, 0, 40, 30)
    cluster.run_until(lambda: len(stream.tokens) > 10)
    succeed(cluster, cluster.pause(mode))
    assert cluster.nodes["d0"].counters.states_in_use == (mode == "in_place")
    cluster.resume()
    finish_exactly(cluster, stream)
    assert computed(cluster) == 40 + 29


@with_and_without_overlap
def test_preempted_sample_returns_from_the_host_tier_and_computes_nothing_again(steps_in_flight):
    cluster = hybrid(prefill=0, num_pages=13, num_host_pages=64, num_host_states=16, steps_in_flight=steps_in_flight)
    assert cost(cluster, request(0, 20, 150), request(1, 27, 150)) == 20 + 27 + 2 * 149
    assert cluster.nodes["d0"].counters.preemptions


@with_and_without_prefill
def test_snapshots_outlast_a_sleep_only_in_the_host_tier(prefill):
    for num_host_states, expected in (0, 100), (8, 1):
        cluster = hybrid(prefill=prefill, num_host_pages=64, num_host_states=num_host_states)
        cost(cluster, request(0, 100, 1))
        cluster.run_for(0.5)
        succeed(cluster, cluster.sleep())
        succeed(cluster, cluster.wake())
        assert cost(cluster, request(0, 100, 1)) == expected


def test_state_that_crossed_an_update_in_place_is_never_cached():
    cluster = hybrid()
    stream = submit(cluster, 0, 40, 60)
    cluster.run_until(lambda: stream.tokens)
    succeed(cluster, cluster.update(1, "in_place"))
    cluster.finish(stream)
    assert [node.counters.states_cached for node in cluster.nodes.values()] == [0, 0]
    assert cost(cluster, turn(stream.request, stream.request.prompt + stream.tokens), weights=1) == 100


@on_both_transports
def test_late_write_cannot_reach_another_requests_state(transport):
    cluster = hybrid(transport=transport, num_states=3)
    first, write = stall_a_write(cluster, 0, 17)
    assert write.caught.state
    cluster.client.abort(first)
    others = submit_many(cluster, range(1, 6), 4, 12)
    cluster.run_until(lambda: others[3].tokens)
    write.release()
    finish_exactly(cluster, *others)
    cluster.check_ending()


def test_state_that_never_arrived_is_never_cached():
    cluster, first = hybrid(), request(0, 40, 1)
    cost(cluster, first)
    write = cluster.trap_next_write("stall")
    [second] = cluster.client.submit([turn(first, first.prompt[:32] + [1] * 40)])
    cluster.run_until(lambda: write.caught)
    cluster.client.abort(second)
    cluster.run_for(0.1)
    cost(cluster, turn(first, first.prompt[:32] + [2] * 4))


def test_prompt_that_fills_the_pool_runs_though_its_snapshot_needs_one_more_page():
    cluster, first = hybrid(prefill=0, num_pages=4, num_states=2), request(0, 20, 1)
    cost(cluster, first)
    assert cost(cluster, turn(first, first.prompt + [1] * 43)) == 63


def converse(seed):
    """Conversations on pools too small for them, which random faults seldom reach. Returns the states loaded."""
    random = Random(seed)
    cluster = hybrid(
        prefill=random.choice([0, 1]),
        num_pages=random.choice([12, 24]),
        num_states=random.choice([2, 4, 8]),
        num_host_pages=random.choice([24, 256]),
        num_host_states=random.choice([4, 64]),
        steps_in_flight=random.choice([1, 2]),
        chunk_tokens=random.choice([7, 64]),
        handoff=with_fields(HANDOFF, min_tokens=random.choice([1, 32])),
    )
    histories, moves = [[] for _ in range(4)], [cluster.flush_cache, None, None, None]
    for number in range(1, 7):
        groups = []
        for history in histories:
            prompt = history[: len(history) - random.choice([0, 0, 3])] + [number] * random.randint(1, 12)
            sampling = Sampling(seed=random.getrandbits(32), stop_token_ids=frozenset(range(6)))
            first = replace(request(0, 1, 18), prompt=[len(groups), *prompt], sampling=sampling)
            groups.append(cluster.client.submit(group(first, random.choice([1, 3]))))
        cluster.run_for(0.3 * random.random())
        cluster.client.abort(random.choice(groups)[-1])
        if move := random.choice([*moves, lambda number=number: cluster.update(number, "in_place")]):
            succeed(cluster, move())
        cluster.finish(*(stream for streams in groups for stream in streams))
        histories = [streams[0].request.prompt[1:] + streams[0].tokens for streams in groups]
    cluster.check_ending()
    return sum(node.counters.host_states_loaded for node in cluster.nodes.values())


def test_conversations_stay_exact_under_pressure():
    assert sum(map(converse, range(10))) > 30


def _cache_one_token_short(self, sequence, as_snapshot=HybridCacheManager._as_snapshot):
    """Takes the state to be where the last step that ended left it."""
    ahead, sequence.num_computed = sequence.num_computed, min(sequence.num_computed, sequence.num_tokens - 1)
    held, sequence.num_computed = as_snapshot(self, sequence), ahead
    return held


def _forget_state(self, sequence, detach=HybridCacheManager.detach):
    return with_fields(detach(self, sequence), states=[])


def _quarantine_only_pages(self, sequence, give_up=HandoffReceiver.give_up):
    if attempt := self._attempt_of.get(sequence):
        held = self._transfers[attempt].held
        self._caches[sequence.dp_rank].states.release(held.states)
        held.states = []
    give_up(self, sequence)


STATE_FAULTS = {
    "is wrong": (HybridCacheManager, "_as_snapshot", _cache_one_token_short),
    "states have no owner": (HybridCacheManager, "detach", _forget_state),
}


@pytest.mark.parametrize("symptom", STATE_FAULTS)
def test_random_runs_find_a_state_that_goes_astray(monkeypatch, symptom):
    monkeypatch.setattr(*STATE_FAULTS[symptom])
    assert_random_runs_find(symptom, monkeypatch, 400)


def test_state_that_is_left_out_of_quarantine_is_caught(monkeypatch):
    monkeypatch.setattr(HandoffReceiver, "give_up", _quarantine_only_pages)
    with pytest.raises(AssertionError, match="a state since reused"):
        test_late_write_cannot_reach_another_requests_state("direct")


def test_state_that_is_cached_before_its_handoff_is_caught(monkeypatch):
    monkeypatch.setattr(HybridCacheManager, "expect_handoff", KVCacheManager.expect_handoff)
    with pytest.raises(AssertionError, match="is wrong"):
        test_state_that_never_arrived_is_never_cached()
