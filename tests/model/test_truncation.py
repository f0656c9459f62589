"""Top-k and top-p against sorting the whole vocabulary."""

import pytest

from pdray.model.sampling.truncation import lowest_kept
from tests.model.driver import DEVICES
from tests.model.thresholds import by_sorting, hard_rows


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [50, 4099])
def test_lowest_kept_is_what_sorting_finds(device, size):
    rows = hard_rows(size)
    assert lowest_kept(*(part.to(device) for part in rows)).tolist() == by_sorting(*rows)
