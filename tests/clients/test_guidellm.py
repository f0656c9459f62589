"""A public load generator against the OpenAI routes."""

import contextlib
import json
import os
import signal
import subprocess

import pytest

from tests.clients.environment import BIN, variables

pytestmark = pytest.mark.clients


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_completes_a_run_with_no_errors(engines, tmp_path, route):
    command = [BIN / "guidellm", "run", "--disable-console-interactive"]
    command += ["--backend", f"kind=openai_http,target={engines[0].url},request_format={route}"]
    command += ["--profile", "kind=concurrent,streams=4"]
    command += ["--constraint", "kind=max_requests,count=24"]
    command += ["--data", "kind=synthetic_text,prompt_tokens=96,output_tokens=16"]
    command += ["--output", "kind=json,path=report.json"]
    with subprocess.Popen(command, cwd=tmp_path, env=variables(tmp_path), start_new_session=True) as process:
        try:
            assert process.wait(240) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers would outlive it

    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert benchmark["metrics"]["request_totals"] == {"successful": 24, "errored": 0, "incomplete": 0, "total": 24}
    for request in benchmark["requests"]["successful"]:
        assert request["output_tokens"] == 16
        assert request["prompt_tokens"] >= 96
        assert request["time_to_first_token_ms"] > 0
