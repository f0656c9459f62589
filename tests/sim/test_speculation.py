"""Drafts save steps, and change nothing that a caller sees."""

from dataclasses import replace

import pytest
from msgspec import structs

from pdray.core.node.output_batcher import OutputBatcher
from pdray.core.scheduling.rank_step import RankStep
from pdray.protocol.grammar import Grammar
from pdray.protocol.plan import DraftLimits, RowKind, Sampling
from pdray.sim.cluster import Cluster
from pdray.sim.model import REPETITIVE_SEEDS, undisturbed
from pdray.sim.setup import Setup
from tests.sim.stories import assert_random_runs_find, finish_exactly, request, succeed, versions

SETUP = Setup(prefill=0, num_pages=128, speculation=True)
layouts = pytest.mark.parametrize(
    "layout", [{}, {"steps_in_flight": 2}, {"num_states": 32}, {"num_dp_ranks": 2}, {"prefill": 1}], ids=str
)


def repetitive(topic, new_tokens=200, sampling=None, **fields):
    sampling = Sampling(seed=REPETITIVE_SEEDS[topic], **sampling or {})
    return structs.replace(request(topic, 40, new_tokens, **fields), sampling=sampling)


def serve(setup, *requests):
    cluster = Cluster(setup)
    finish_exactly(cluster, *cluster.client.submit(list(requests)))
    cluster.check_ending()
    return cluster.nodes["d0"]


@layouts
@pytest.mark.parametrize("stream", [False, True])
def test_text_that_repeats_takes_far_fewer_steps(layout, stream):
    counters = serve(replace(SETUP, **layout), repetitive(0, stream=stream, routes_from=0)).counters
    assert counters.steps < 140
    assert counters.drafts_accepted > 70 and counters.drafts_rejected > 0


def test_a_sample_drafts_from_a_sibling_that_has_ended_but_not_across_salts():
    """Its tokens are random, and so only a twin foretells them."""
    first, setup = request(1, 40, 100), replace(SETUP, max_sequences=1)
    assert serve(setup, first, first).counters.drafts_accepted > 80
    assert serve(setup, first, structs.replace(first, cache_salt="other")).counters.drafts_accepted < 5


def test_drafts_stop_when_they_fail_or_cost_more_than_they_save():
    def drafts(setup, request):
        counters = serve(setup, request).counters
        return counters.drafts_accepted + counters.drafts_rejected

    assert drafts(SETUP, request(1, 40, 600)) < 15
    assert drafts(replace(SETUP, draft_seconds=3 * SETUP.step_seconds), repetitive(0, 600)) < 40
    assert drafts(SETUP, repetitive(0, 600)) > 600


def test_each_sample_drafts_more_as_the_batch_empties():
    setup = replace(SETUP, max_sequences=64, num_pages=512, chunk_tokens=4096)
    plans = serve(setup, repetitive(0), *(repetitive(topic, 60) for topic in range(1, 64))).plans

    def drafts_each(sizes):
        own = [plan for plan in plans if plan.kinds.count(RowKind.DECODE) in sizes]
        return sum(plan.kinds.count(RowKind.DRAFT) for plan in own) / sum(len(set(plan.slots)) for plan in own)

    assert drafts_each([1]) > 4 * drafts_each(range(48, 65)) > 0


@pytest.mark.parametrize("num_states", [0, 64])
def test_a_step_keeps_within_what_the_runner_was_sized_for(num_states):
    setup = replace(SETUP, max_sequences=20, num_pages=512, num_states=num_states)
    plans = serve(setup, *map(repetitive, range(20))).plans
    limits = DraftLimits.of(20, is_recurrent=bool(num_states))
    drafting = [{slot for slot in plan.slots if plan.slots.count(slot) > 1} for plan in plans]
    assert max(len(plan.sampled_rows) for plan in plans) == limits.rows
    assert 7 < max(map(len, drafting)) <= limits.samples


@layouts
def test_a_stop_token_that_the_prompt_foretells_ends_the_sample_there(layout):
    first = request(1, 40, 100)
    stop = next(token for at, token in enumerate(undisturbed(first)) if undisturbed(first).index(token) == at >= 30)
    stopping = structs.replace(first, sampling=Sampling(seed=1, stop_token_ids=frozenset([stop])))
    node = serve(replace(SETUP, **layout | {"num_dp_ranks": 1}, max_sequences=1), first, stopping)
    assert node.counters.drafts_accepted > 10


def test_a_sample_with_a_grammar_gets_no_drafts_and_its_neighbour_does():
    node = serve(SETUP, repetitive(0, sampling={"grammar": Grammar("regex", ".*")}), repetitive(1))
    constrained = {plan.slots[plan.sampled_rows[entry]] for plan in node.plans for entry in plan.matchers}
    assert all(plan.slots.count(slot) <= 1 for plan in node.plans for slot in constrained)
    assert len(constrained) == 1 and node.counters.drafts_accepted > 50


def test_drafts_preempt_nobody_in_a_pool_that_just_fits():
    counters = serve(replace(SETUP, num_pages=10), repetitive(0, 40), repetitive(1, 40)).counters
    assert counters.preemptions == 0 and counters.drafts_accepted


@layouts
@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_each_token_has_the_version_that_verified_it(layout, mode):
    """The cluster's oracle checks every token against the weights and the KV that its output names."""
    cluster = Cluster(replace(SETUP, **layout))
    (stream,) = cluster.client.submit([repetitive(0, 400, routes_from=0)])
    cluster.run_until(lambda: cluster.nodes["d0"].counters.drafts_accepted > 5)
    succeed(cluster, cluster.update(1, mode))
    accepted = cluster.nodes["d0"].counters.drafts_accepted
    cluster.check_ending()
    assert stream.succeeded and len(set(versions(stream))) == 2
    assert cluster.nodes["d0"].counters.drafts_accepted > accepted


def test_random_runs_find_a_draft_that_is_kept_unchecked(monkeypatch):
    verify = RankStep._verify

    def trusting(self, sequence, result, place):
        self._drafts[sequence][-1] = result.token_ids[place + len(self._drafts[sequence]) - 1]
        return verify(self, sequence, result, place)

    monkeypatch.setattr(RankStep, "_verify", trusting)
    assert_random_runs_find("is wrong", monkeypatch, 50)


def test_random_runs_find_a_stream_whose_end_overtakes_its_drafts(monkeypatch):
    add = OutputBatcher.add
    monkeypatch.setattr(OutputBatcher, "add", lambda self, p, finish: add(self, p._replace(has_more=False), finish))
    assert_random_runs_find("", monkeypatch, 50)
