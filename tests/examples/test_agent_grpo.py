"""Two steps of the agent's example, run as a user runs it."""

import re
import subprocess
import sys

import pytest

from tests.pages import ROOT


@pytest.mark.long
def test_it_trains_on_tool_loops_whose_logprobs_are_the_trainers():
    command = [sys.executable, ROOT / "examples" / "agent_grpo.py", "--steps", "2", "--prompts", "1"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert run.returncode == 0, run.stdout + run.stderr
    steps = re.findall(r"weights (\w+) +reward (\S+) +(\d+) turns in (\d+) segments +logprob gap max (\S+)", run.stdout)
    assert [step[0] for step in steps] == ["default", "1"]
    assert 0 < float(steps[0][1]) < 1, "or the first step changes no weight"
    for _, _, turns, segments, gap in steps:
        assert int(turns) > int(segments) == 8
        assert float(gap) < 1e-3
