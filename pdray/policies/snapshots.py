"""Where in a prompt a recurrent state is worth keeping."""

from pdray.protocol.geometry import PAGE_TOKENS

_TEMPLATE_TOKENS = 8  # a chat template may spell a prompt's last few differently in the next turn, as `<think>`
_LEAST_GAIN = 2 * PAGE_TOKENS  # over the snapshot before; each takes a state and cuts a chunk short


def snapshot_positions(*, start: int, common: int, prompt_end: int, group_start: int) -> list[int]:
    """For a sequence that computes from `start`, and whose first `common` tokens some other prompt has too.

    The other samples of its group can begin at `group_start`, so that one is kept however little it gains.
    """
    positions = [start]
    for position in sorted([min(common, prompt_end), prompt_end - _TEMPLATE_TOKENS]):
        if (position := position - position % PAGE_TOKENS) - positions[-1] >= _LEAST_GAIN:
            positions.append(position)
    return sorted(position for position in {*positions, group_start} if position > start)


def states_kept_for_snapshots(num_states: int) -> int:
    """Or a backlog would take every state, and each sample of a group would then compute its prompt."""
    return max(1, num_states // 4)
