"""Checks the Triton kernels on a CPU, in subprocesses because Triton picks its mode when it is imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import interpreter_environment


def run_module(*arguments: str, interpret: bool) -> str:
    process = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | (interpreter_environment() if interpret else {"TRITON_INTERPRET": "0"}),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.parametrize("marks", ["not long", pytest.param("long", marks=pytest.mark.long)])
def test_kernels_match_their_twins_in_the_interpreter(marks):
    files = [f"tests/model/test_triton_{name}.py" for name in ("kernels", "attention", "experts")]
    assert "skipped" not in run_module("pytest", "-q", "-m", marks, *files, interpret=True)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.long)])
def test_every_kernel_compiles_for_hopper_before_the_first_request(dtype):
    report = run_module("tests.model.compile_for_hopper", dtype, interpret=False)
    assert {line.split()[0] for line in report.splitlines()} == {
        "_add_rms_norm",
        "_rotate_and_store",
        "_silu_mul",
        "_attend_prefill",
        "_attend_decode",
        "_merge_splits",
        "_choose_prefixes",
        "_form_tiles",
        "_attend_prefixes",
        "_search_lowest_kept",
        "_sort_choices",
        "_project_by_expert",
        "_sum_choices",
    }
