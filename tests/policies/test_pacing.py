import heapq

import pytest

from pdray.policies.pacing import WritePace


def gaps_between_writes(num_streams, step_seconds):
    """Each stream writes once it has rested and a step has ended. These are the last gaps of each."""
    pace, due, gaps = WritePace(), [(0.0, stream) for stream in range(num_streams)], {}
    while due[0][0] < 2:
        now, stream = heapq.heappop(due)
        gaps[stream] = max(pace.rest_after_write(now), step_seconds)
        heapq.heappush(due, (now + gaps[stream], stream))
    return list(gaps.values())


@pytest.mark.parametrize(
    ("num_streams", "step_seconds", "gap"),
    [(1, 0.001, 0.001), (8, 0.005, 0.005), (32, 0.02, 0.02), (256, 0.005, 0.128), (2000, 0.005, 0.15)],
)
def test_streams_are_written_each_step_until_that_would_pass_the_rate(num_streams, step_seconds, gap):
    assert gaps_between_writes(num_streams, step_seconds) == pytest.approx([gap] * num_streams, rel=0.02)
