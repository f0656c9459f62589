from math import inf

import pytest

from pdray.policies.balancing import Fill, MovePolicy, pays_to_move_ahead, pays_to_move_running, pays_to_move_waiting


@pytest.mark.parametrize(
    ("source", "target", "waiting", "running"),
    [
        (100, 18, 0, 0),  # the target has its reserve
        (100, 17, 3, 0),
        (100, 10, 6, 0),  # its free slots come first
        (18, 17, 0, 0),  # they would only change places
        (17, 0, 1, 0),
        (16, 5, 0, 0),
        (16, 4, 0, 6),
        (7, 0, 0, 0),
    ],
)
def test_how_many_move_between_nodes_of_16_slots(source, target, waiting, running):
    fills = Fill(source, 16), Fill(target, 16)
    assert (MovePolicy().count_waiting(*fills), MovePolicy().count_running(*fills)) == (waiting, running)


@pytest.mark.parametrize(
    ("source", "target", "least"), [(inf, 8, 10), (11, 8, 10), (10, 8, None), (inf, inf, None), (inf, None, None)]
)
def test_only_much_longer_samples_pass_another_nodes_queue(source, target, least):
    assert MovePolicy.longer_than(source, target) == least


@pytest.mark.parametrize(
    ("cached", "is_turn", "waiting", "pays"),
    [
        (0, False, 1, True),
        (8000, False, 4, False),
        (8000, False, 20, True),
        (64, True, 16, False),
        (64, True, 17, True),
    ],
)
def test_waiting_sample_leaves_its_cached_prefix_only_for_a_long_queue(cached, is_turn, waiting, pays):
    assert pays_to_move_waiting(cached_tokens=cached, is_turn=is_turn, num_waiting=waiting, typical_length=100) is pays


@pytest.mark.parametrize(("cached", "length", "pays"), [(400, 100, True), (416, 100, False), (0, 50, False)])
def test_long_sample_moves_to_a_busy_node_only_if_its_prompt_is_cheap(cached, length, pays):
    assert pays_to_move_ahead(cached_tokens=cached, is_turn=False, length=length, longer_than=50) is pays


@pytest.mark.parametrize(
    ("output", "sibling", "pays"), [(100, 0, False), (512, 0, True), (10, 200, True), (90, 200, False)]
)
def test_running_sample_moves_only_if_much_of_it_is_likely_left(output, sibling, pays):
    lengths = {"num_tokens": 100 + output, "num_output_tokens": output, "longest_sibling": sibling}
    assert pays_to_move_running(**lengths, long_run=512) is pays
