"""Two steps of the GRPO example, run as a user runs it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo.py"


@pytest.fixture(scope="module")
def plot(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("grpo") / "plots" / "reward.png"


@pytest.fixture(
    scope="module", params=[["--colocated"], pytest.param([], marks=pytest.mark.long)], ids=["colocated", "apart"]
)
def output(request: pytest.FixtureRequest, plot: Path) -> str:
    flags = ["--steps", "2", "--prompts", "3", "--held-out", "8", "--plot", str(plot), *request.param]
    run = subprocess.run([sys.executable, EXAMPLE, *flags], capture_output=True, text=True, timeout=240)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_each_rollout_comes_from_the_latest_weights(output: str) -> None:
    assert re.findall(r"sampled from weights (\w+)", output) == ["default", "1"]
    assert re.findall(r"held-out reward .* weights (\w+)", output) == ["default", "2"]


def test_engine_agrees_with_trainer_before_and_after_an_update(output: str) -> None:
    first_reward = float(re.findall(r"^step .* reward (\S+)", output, re.MULTILINE)[0])
    assert round(first_reward * 3, 2) % 1, "if each group's rewards are all alike, the first step changes no weight"

    gaps = [float(gap) for gap in re.findall(r"logprob gap mean \S+ max (\S+)", output)]
    assert len(gaps) == 2
    assert all(gap < 1e-3 for gap in gaps), gaps


@pytest.mark.usefixtures("output")
def test_plot_is_saved(plot: Path) -> None:
    assert imread(plot).std() > 0
