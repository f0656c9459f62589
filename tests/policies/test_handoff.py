"""When a prefill node is asked."""

import pytest

from pdray.policies.handoff import HandoffPolicy


@pytest.mark.parametrize(
    ("missing", "failures", "nodes", "remote"),
    [(64, 0, 1, True), (63, 0, 1, False), (64, 1, 1, True), (64, 2, 1, False), (4096, 0, 0, False)],
)
def test_only_a_long_miss_goes_to_a_prefill_node_and_not_for_ever(missing, failures, nodes, remote):
    policy = HandoffPolicy()
    assert policy.is_remote(tokens_missing=missing, failed_attempts=failures, num_prefill_nodes=nodes) == remote


@pytest.mark.parametrize(
    ("missing", "only_here", "remote"), [(100, 96, True), (100, 112, False), (512, 4096, False), (513, 4096, True)]
)
def test_a_turn_stays_if_a_prefill_node_would_compute_more_of_the_old_than_of_the_new(missing, only_here, remote):
    counts = {"tokens_missing": missing, "tokens_only_here": only_here}
    assert HandoffPolicy().is_remote(**counts, failed_attempts=0, num_prefill_nodes=1) == remote
