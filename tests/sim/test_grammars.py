"""Samples whose grammars start late, turn slow or fail, beside others."""

import pytest
from msgspec.structs import replace

from pdray.core.node.constraints import START_TIMEOUT
from pdray.protocol.events import MatcherFailed, MatcherReady
from pdray.protocol.grammar import Grammar
from pdray.protocol.plan import PENDING_TOKEN
from pdray.sim.cluster import Cluster
from pdray.sim.matchers import CountingMatchers
from pdray.sim.setup import Setup
from tests.sim.stories import finish_exactly, request, submit


def constrained(cluster, *arguments, **fields):
    free = request(*arguments, **fields)
    return cluster.client.submit([replace(free, sampling=replace(free.sampling, grammar=Grammar("regex", ".*")))])[0]


def announcing(monkeypatch, announce):
    """Each matcher says this once it has started, and nothing later."""

    def once(matchers, number):
        if (matcher := matchers._live.get(number)) and not matcher.has_been_quick and (event := announce(number)):
            matcher.num_masks, matcher.has_been_quick = None, True
            matchers._post(event)

    monkeypatch.setattr(CountingMatchers, "_announce", once)


def test_steps_are_planned_ahead_for_a_row_with_a_grammar_as_for_any(monkeypatch):
    announcing(monkeypatch, MatcherReady)
    cluster = Cluster(Setup(steps_in_flight=2))
    finish_exactly(cluster, submit(cluster, 1, 8, 150), constrained(cluster, 2, 8, 20))

    plans = [plan for plan in cluster.nodes["d0"].plans if plan.matchers]
    assert [plan.token_ids for plan in plans[1:]] == [[PENDING_TOKEN] * 2] * 19
    cluster.check_ending()


@pytest.mark.parametrize("num_states", [0, 8])
def test_slow_and_quick_masks_give_the_same_tokens_to_a_group(num_states):
    cluster = Cluster(Setup(steps_in_flight=2, num_states=num_states))
    finish_exactly(cluster, *(constrained(cluster, 1, 21, 30, sample_index=index) for index in range(4)))
    cluster.check_ending()


@pytest.mark.parametrize("prompt_tokens", [7, 40])  # computed here, or handed off
@pytest.mark.parametrize("num_states", [0, 8])
def test_a_grammar_that_never_compiles_holds_up_nothing_with_its_prompt_and_then_ends(
    monkeypatch, num_states, prompt_tokens
):
    announcing(monkeypatch, lambda number: None)
    cluster = Cluster(Setup(num_states=num_states))
    stuck = constrained(cluster, 1, prompt_tokens)
    finish_exactly(cluster, submit(cluster, 1, prompt_tokens))
    cluster.run_for(START_TIMEOUT - 5)
    assert not stuck.done
    cluster.finish(stuck)
    assert stuck.ending.message == "its regex failed after 0 tokens: it was not compiled within 120 s"
    cluster.check_ending()


def test_a_matcher_that_fails_ends_only_its_own_sample(monkeypatch):
    announcing(monkeypatch, MatcherReady)
    cluster = Cluster(Setup(steps_in_flight=2))
    doomed, other = constrained(cluster, 1, 8, 150), constrained(cluster, 2, 8, 150)
    cluster.run_until(lambda: len(doomed.tokens) > 3)
    cluster.nodes["d0"].post(MatcherFailed(1, "it is too complex"))
    finish_exactly(cluster, other)
    assert doomed.ending.message == f"its regex failed after {len(doomed.tokens)} tokens: it is too complex"
    cluster.check_ending()
