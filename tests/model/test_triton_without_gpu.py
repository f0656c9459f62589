"""Runs the Triton kernels' tests on a CPU, in a subprocess because Triton picks its mode when it is imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import interpreter_environment


@pytest.mark.parametrize("marks", ["not long", pytest.param("long", marks=pytest.mark.long)])
def test_kernels_match_their_twins_in_the_interpreter(marks):
    files = [f"tests/model/test_triton_{name}.py" for name in ("kernels", "attention", "experts", "fp8", "invariance")]
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", marks, *files],
        cwd=Path(__file__).parents[2],
        env=os.environ | interpreter_environment(),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "skipped" not in process.stdout
