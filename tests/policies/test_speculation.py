import pytest

from pdray.policies.speculation import HitRates, StepCosts


def costs_after(*steps, free_rows=8):
    costs = StepCosts(free_rows)
    for rows, has_drafts, seconds in steps:
        costs.note(rows=rows, has_drafts=has_drafts, seconds=seconds)
    return costs


@pytest.mark.parametrize(
    ("samples", "free_rows", "chances", "count"),
    [
        (1, 8, [0.9, 0.8, 0.7], 3),
        (1, 8, [0.5, 0.25, 0.12], 2),
        (1, 8, [0.11], 0),
        (32, 8, [0.6] * 32, 0),  # a full batch on a CPU
        (32, 128, [0.6] * 32, 32),  # which is a small one on a GPU
        (1, 8, [], 0),
    ],
)
def test_drafts_are_taken_while_they_raise_the_tokens_a_second(samples, free_rows, chances, count):
    assert costs_after((samples, False, 1.0), free_rows=free_rows).best_count(samples, chances) == count


def test_a_size_that_proved_slow_is_avoided_until_it_is_due_to_be_tried_again():
    costs = costs_after((1, False, 1.0), (2, True, 2.5))
    assert costs.best_count(1, [0.9]) == 0
    for _ in range(200):
        costs.note(rows=1, has_drafts=False, seconds=1.0)
    assert costs.best_count(1, [0.9]) == 1


def test_one_step_that_was_held_up_changes_no_choice():
    assert costs_after((1, False, 1.0), *[(2, True, 1.1)] * 4, (2, True, 60.0)).best_count(1, [0.5]) == 1


def test_plain_steps_are_timed_again_however_well_drafts_do():
    plain = [(1, False, 1.0)] * 2
    assert costs_after(*plain, *[(8, True, 1.1)] * 100).knows(1)
    assert not costs_after(*plain, *[(8, True, 1.1)] * 200).knows(1)
    assert not costs_after(*plain).knows(4)


@pytest.mark.parametrize("held_up", [0, 1])
@pytest.mark.parametrize("delay", [1.0, 60.0])
def test_a_plain_step_that_was_held_up_does_not_make_drafts_seem_to_pay(held_up, delay):
    """Each row costs as much as the first, so none does."""
    costs, num_drafts = StepCosts(8), 0
    for step in range(150):
        count = costs.best_count(4, [0.5] * 12) if costs.knows(4) else 0
        costs.note(rows=4 + count, has_drafts=count > 0, seconds=1 + count / 4 + delay * (step == held_up))
        num_drafts += count
    assert 0 < num_drafts < 30


def test_searches_in_vain_are_spaced_out_where_steps_are_quick():
    assert costs_after((1, False, 0.03)).rest(1) == 0
    assert costs_after((256, False, 0.01)).rest(256) == 25


def test_hit_rates_follow_what_happens_at_each_length():
    rates = HitRates()
    for _ in range(30):
        rates.note(2, is_hit=False)
        rates.note(40, is_hit=True)
    assert rates.chances(2, 15) == []
    assert len(chances := rates.chances(16, 15)) == 15 and chances[-1] > 0.7
