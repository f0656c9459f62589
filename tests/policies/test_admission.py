"""When a waiting sequence may start."""

import pytest

from pdray.policies.admission import Admission


@pytest.mark.parametrize(
    ("needed", "available", "admitted", "growing", "expected"),
    [(4, 4, 0, 0, True), (5, 4, 0, 0, False), (3, 4, 1, 1, True), (4, 4, 1, 1, False), (1, 99, 2, 0, False)],
)
def test_room_needs_a_slot_and_a_spare_page_for_each_growing_sequence(needed, available, admitted, growing, expected):
    admission = Admission(max_sequences=2)
    assert expected == admission.has_room(
        pages_needed=needed, pages_available=available, num_admitted=admitted, num_growing=growing
    )


@pytest.mark.parametrize(("coming", "missing", "expected"), [(0, 0, False), (1, 1, True), (1, 4, True), (1, 5, False)])
def test_only_a_fair_share_of_the_prompt_is_worth_waiting_for(coming, missing, expected):
    assert Admission.waits_for_prefix(coming=coming, missing=missing) == expected
