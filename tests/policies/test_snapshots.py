import pytest

from pdray.policies.snapshots import snapshot_positions


@pytest.mark.parametrize(
    ("start", "common", "prompt_end", "group_start", "expected"),
    [
        pytest.param(0, 0, 9, 9, [9], id="short prompt"),
        pytest.param(0, 0, 200, 200, [192, 200], id="one before the template's last tokens"),
        pytest.param(0, 0, 199, 199, [176, 199], id="which may be a page earlier"),
        pytest.param(0, 96, 200, 200, [96, 192, 200], id="shared system prompt"),
        pytest.param(170, 176, 200, 200, [200], id="too little to gain"),
        pytest.param(200, 192, 200, 200, [], id="sibling"),
        pytest.param(0, 0, 200, 70, [70, 192], id="scored from its middle"),
        pytest.param(0, 400, 200, 200, [192, 200], id="recompute, whose output nobody shares"),
    ],
)
def test_positions(start, common, prompt_end, group_start, expected):
    assert snapshot_positions(start=start, common=common, prompt_end=prompt_end, group_start=group_start) == expected
