"""When prefill is held back."""

import pytest

from pdray.policies.cadence import PrefillCadence


@pytest.mark.parametrize(
    ("interval", "chunked_only", "steps", "allows"),
    [
        (0, False, "c", True),
        (2, False, "", True),
        (2, False, "F", False),
        (2, False, "Fd", False),
        (2, False, "Fdd", True),
        (2, True, "cd", False),
        (2, True, "cdd", True),
        (2, True, "F", True),
        (2, True, "cF", True),
    ],
)
def test_prefill_is_held_after_an_unfinished_chunk_or_a_final_one(interval, chunked_only, steps, allows):
    cadence = PrefillCadence(interval, chunked_only)
    for step in steps:
        cadence.after_step(prefilled=step != "d", prompt_unfinished=step == "c")
    assert cadence.allows_prefill(has_decodes=True) == allows
    assert cadence.allows_prefill(has_decodes=False)
