"""How much may wait."""

import pytest

from pdray.policies.backpressure import SendWindow, queue_share


@pytest.mark.parametrize(("limit", "shares"), [(8, [8]), (8, [4, 4]), (8, [3, 3, 2]), (1, [1, 0, 0])])
def test_shares_of_the_queue_add_up_to_its_limit(limit, shares):
    assert [queue_share(limit, rank=rank, num_nodes=len(shares)) for rank in range(len(shares))] == shares


@pytest.mark.parametrize(
    ("refused_at", "outstanding", "sizes"),
    [(4, [4, 5, 7], [5, 7, 11]), (4, [3, 3, 4], [4, 4, 5]), (0, [0, 0], [1, 1])],
)
def test_window_shrinks_to_fit_and_widens_only_while_it_is_full(refused_at, outstanding, sizes):
    window = SendWindow()
    window.on_refusal(refused_at)
    for count, size in zip(outstanding, sizes, strict=True):
        window.on_tick(count)
        assert window.size == size
