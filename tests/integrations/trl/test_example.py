"""The TRL example, run as a user runs it."""

import re
import subprocess
import sys

import pytest

from tests.integrations.trl.training import TOLERANCE
from tests.pages import ROOT

pytestmark = pytest.mark.clients


@pytest.mark.timeout(900)
def test_the_held_out_reward_rises_and_the_logprobs_agree(tmp_path):
    command = [sys.executable, ROOT / "examples" / "trl_grpo.py", "--output_dir", tmp_path]
    run = subprocess.run(command, capture_output=True, text=True, timeout=880)
    assert run.returncode == 0, run.stdout + run.stderr
    print(run.stdout)
    before, after = map(float, re.search(r"held-out reward (\S+) before, (\S+) after", run.stdout).groups())
    assert after > before + 0.2
    assert float(re.search(r"logprob gap .* max (\S+)", run.stdout)[1]) < TOLERANCE
