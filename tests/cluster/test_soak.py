from tests.soak import MODES, soak


def test_thirty_updates_lose_nothing(shared_ray, checkpoints):
    counts = soak(checkpoints, 30)
    assert all(counts[f"{mode} updates"] for mode in MODES)
    assert counts["samples that spanned versions"] > 0
    assert counts["tokens checked"] > 0.9 * counts["tokens"] > 0
