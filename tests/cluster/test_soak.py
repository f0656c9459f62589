import pytest

from tests.engines import launch
from tests.soak import MODES, SETTINGS, soak
from tests.target_soak import soak_target


def test_thirty_updates_lose_nothing(shared_ray, checkpoints):
    with launch(checkpoints[0], prefill=2, decode=2, **SETTINGS) as engine:
        counts = soak(engine, checkpoints, 30)
    assert counts["pages restored from the host tier"] > 0
    assert all(counts[f"{mode} updates"] for mode in MODES)
    assert counts["samples that spanned versions"] > 0


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_target_setup_loses_nothing_and_finds_later_turns_cached(shared_ray, tmp_path):
    counts = soak_target(tmp_path, 100)
    print(*(f"{count:9,} {name}" for name, count in sorted(counts.items())), sep="\n")
    assert counts["samples that spanned versions"] > 0 and counts["states restored from the host tier"] > 0
    for kind in "undisturbed turns", "later turns":
        assert counts[f"{kind}: cached"] >= 0.8 * counts[f"{kind}: tokens"] > 0
