import pytest

from pdray.policies.ordering import STARTED, Waves, standing


def test_probes_go_first_then_groups_with_no_end_then_the_longest_and_then_the_next_wave():
    order = [
        STARTED,
        standing(wave=0, is_probe=True, longest=None),
        standing(wave=0, is_probe=False, longest=None),
        standing(wave=0, is_probe=False, longest=90),
        standing(wave=0, is_probe=False, longest=3),
        standing(wave=1, is_probe=True, longest=None),
    ]
    assert sorted(set(order)) == order


@pytest.mark.parametrize(
    ("prompt_tokens", "num_states", "waves"), [(15, 8, [0, 0, 0, 0]), (128, 0, [0, 0, 1, 1]), (16, 14, [0, 0, 0, 1])]
)
def test_wave_holds_as_many_prompts_as_the_cache_can_keep(prompt_tokens, num_states, waves):
    policy = Waves(num_slots=4, num_pages=64, num_states=num_states)
    assert [policy.add_group(prompt_tokens) for _ in waves] == waves


@pytest.mark.parametrize(("is_move", "arrivals"), [(False, 1), (True, 5)])
def test_round_closes_once_as_many_have_ended_as_still_wait(is_move, arrivals):
    policy = Waves(num_slots=4, num_pages=64, num_states=0)
    assert not policy.begins_round(num_waiting=0, is_move=False)
    for _ in range(10):
        policy.on_end()
    verdicts = [policy.begins_round(num_waiting=10, is_move=is_move) for _ in range(arrivals)]
    assert verdicts == [False] * (arrivals - 1) + [True]
