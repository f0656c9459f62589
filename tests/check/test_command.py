import json
import os
import subprocess
import sys

import pytest

from tests.models import HYBRID, save_random_model

SKIPPED_ON_A_CPU = {"graph replay", "update from GPU memory", "update over NCCL"}


def check(*arguments, **variables):
    """Returns the exit status, the report, and the lines by name."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""} | variables
    command = [sys.executable, "-m", "pdray", "check", "--json", *arguments]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.stdout, run.stderr
    report = json.loads(run.stdout)
    assert all(f"{line['name']}: {line['why']}" in run.stderr for line in report["checks"])
    return run.returncode, report, {line["name"]: line for line in report["checks"]}


def named(lines, outcome):
    return {name for name, line in lines.items() if line["outcome"] == outcome}


def test_it_passes_on_a_cpu_with_no_arguments():
    status, report, lines = check(PDRAY_ADMIN_KEY="not-for-a-bug-report")
    assert [lines[name] for name in named(lines, "failed")] == []
    assert (status, report["passed"], named(lines, "skipped")) == (0, True, SKIPPED_ON_A_CPU)
    pauses = {f"pause: {mode}" for mode in ("drain", "in_place", "retract", "abort")}
    updates = {"update from disk", "update from host memory", "update over gloo"}
    others = {"kernel decode attention", "launch", "memory", "handoff", "logprobs", "killed node"}
    assert named(lines, "passed") >= pauses | updates | others | {"sleep: level 1", "sleep: level 2"}
    assert "/" in lines["link within 127.0.0.1"]["figures"]["transport"]
    assert report["versions"]["nixl"] and report["hosts"]["127.0.0.1"]["devices"]["cores"]
    assert "not-for-a-bug-report" not in json.dumps(report)


@pytest.mark.long
def test_a_pool_that_does_not_fit_fails_alone(checkpoints):
    arguments = str(checkpoints[0].folder), "--kv-tokens", str(1 << 34), "--prefill", "0"
    status, _, lines = check(*arguments, UCX_TLS="tcp")
    assert (status, named(lines, "failed")) == (1, {"memory"})
    assert "lower kv_tokens" in lines["memory"]["advice"]
    assert "unset UCX_TLS" in lines["link within 127.0.0.1"]["advice"]
    assert named(lines, "skipped") == SKIPPED_ON_A_CPU | {"handoff"}


@pytest.mark.long
def test_it_passes_for_a_model_with_recurrent_layers_in_fp8(tmp_path):
    status, _, lines = check(str(save_random_model(tmp_path, HYBRID)), "--quantization", "fp8")
    assert ([lines[name] for name in named(lines, "failed")], status) == ([], 0)
    assert named(lines, "passed") >= {"kernel chunked delta rule", "kernel recurrent delta rule", "handoff", "logprobs"}
