from tests.engines import launch
from tests.soak import MODES, SETTINGS, soak


def test_thirty_updates_lose_nothing(shared_ray, checkpoints):
    with launch(checkpoints[0], prefill=2, decode=2, **SETTINGS) as engine:
        counts = soak(engine, checkpoints, 30)
    assert counts["pages restored from the host tier"] > 0
    assert all(counts[f"{mode} updates"] for mode in MODES)
    assert counts["samples that spanned versions"] > 0
