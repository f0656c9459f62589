"""Which node gets a prompt."""

import pytest

from pdray.policies.routing import PrefixRouter, RankOffer, choose_rank
from pdray.protocol.cluster import NodeId

A, B = NodeId("a", 0), NodeId("b", 0)
PROMPT = list(range(128))


@pytest.mark.parametrize(
    ("prompt", "extra_load", "chosen"),
    [
        (PROMPT, 3, A),
        (PROMPT, 5, B),
        (PROMPT[:64] + [0] * 64, 1, A),
        (PROMPT[:64] + [0] * 64, 3, B),
        ([0] * 64 + PROMPT[64:], 1, B),
        (PROMPT[:63], 1, B),
    ],
)
def test_known_prefix_outweighs_load_in_proportion_to_its_length(prompt, extra_load, chosen):
    router = PrefixRouter(affinity=4)
    assert router.choose(PROMPT, {A: 0, B: 1}) == A
    assert router.choose(prompt, {A: extra_load, B: 0}) == chosen


def test_router_forgets_the_oldest_prompts():
    router = PrefixRouter(affinity=4, max_blocks=2)
    router.choose(PROMPT, {A: 0, B: 1})
    router.choose([0] * 128, {A: 0, B: 1})
    assert router.choose(PROMPT, {A: 1, B: 0}) == B


@pytest.mark.parametrize(
    ("offers", "hint", "rank"),
    [
        ([(3, 0, True), (1, 0, True)], None, 1),
        ([(9, 1, True), (1, 0, True)], None, 0),
        ([(18, 1, True), (1, 0, True)], None, 1),
        ([(9, 0, True), (1, 1, True)], 4, 0),
        ([(0, 1, False), (9, 0, True)], 0, 1),
    ],
    ids=["load", "prefix", "too much load", "hint", "room"],
)
def test_a_rank_is_chosen_by_room_then_hint_then_load_and_prefix(offers, hint, rank):
    assert choose_rank([RankOffer(*offer) for offer in offers], decodes=True, hint=hint) == rank
