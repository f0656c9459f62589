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
