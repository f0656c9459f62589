"""The rests between a busy gateway's writes."""

import asyncio

import pytest

from pdray.policies.pacing import WritePace
from pdray.server.rests import Rests


def test_rests_share_timers_and_none_is_longer_than_the_pace_asks(monkeypatch):
    now, timers, pace = 100.003, {}, WritePace()

    async def write_at_once():
        rests = Rests()
        with monkeypatch.context() as patch:
            patch.setattr(asyncio.get_running_loop(), "time", lambda: now)
            patch.setattr(asyncio.get_running_loop(), "call_at", timers.__setitem__)
            return [rests.after_write() for _ in range(400)]

    ends = asyncio.run(write_at_once())
    lasted = {None: 0.0}
    for when, fire in timers.items():
        fire()
        lasted |= {end: when - now for end in ends if end not in lasted and end.is_set()}
    assert (ends[0], len(timers)) == (None, 15)
    for end in ends:
        assert pace.rest_after_write(now) - lasted[end] == pytest.approx(0.005, abs=0.005 + 1e-9)
