"""AReaL's own RemoteSGLangEngine, unmodified, with two engines as its servers."""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest

from tests.clients.environment import BIN, variables
from tests.engines import TOLERANCE, fresh_prompt, node_named, total, wait_until
from tests.faults import slow_steps

pytestmark = pytest.mark.clients


@pytest.fixture(scope="module")
def areal(pair, tmp_path_factory):
    """Calls a method of the trainer in areal_trainer.py, or else of its RemoteSGLangEngine."""
    scratch = tmp_path_factory.mktemp("areal")
    addresses = [engine.url.removeprefix("http://") for engine in pair]
    command = [BIN / "python", Path(__file__).with_name("areal_trainer.py"), scratch, *addresses]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def call(*method_and_arguments):
        print(json.dumps(method_and_arguments, default=str), file=process.stdin, flush=True)
        for line in process.stdout:
            if line.startswith("answer "):
                answer = json.loads(line.removeprefix("answer "))
                assert "value" in answer, answer["error"]
                return answer["value"]
        pytest.fail("AReaL exited; see its stderr")

    with subprocess.Popen(command, env=variables(scratch), **pipes) as process:
        try:
            call("join_group")
            yield call
        finally:
            process.kill()


def assert_exact(checkpoint, context, tokens, logprobs, temperature=1.0):
    assert logprobs == pytest.approx(checkpoint.oracle.logprobs(context, tokens, temperature), abs=TOLERANCE)


def wait_for_tokens(engine, num_requests):
    wait_until(lambda: node_named(engine, "decode-0")["queues"].get("running") == num_requests)
    steps = node_named(engine, "decode-0")["steps"]
    wait_until(lambda: node_named(engine, "decode-0")["steps"] > steps + 3)


def test_areal_gets_exact_logprobs_from_both_engines(areal, engines, weights):
    prompts, steps = [fresh_prompt(80) for _ in range(4)], [total(engine, "steps") for engine in engines]
    areal("submit", prompts, {"max_new_tokens": 16, "temperature": 0.7, "top_p": 0.9, "ignore_eos": True})
    for prompt, response in zip(prompts, areal("collect"), strict=True):
        assert (response["stop_reason"], len(response["output_tokens"])) == ("length", 16)
        assert_exact(weights[0], prompt, response["output_tokens"], response["output_logprobs"], 0.7)
    assert all(total(engine, "steps") > before for engine, before in zip(engines, steps, strict=True))


def test_areal_keeps_the_stop_token(areal, engines):
    prompt, sampling = fresh_prompt(10), {"max_new_tokens": 8, "greedy": True}
    areal("submit", [prompt], sampling)
    tokens = areal("collect")[0]["output_tokens"]
    areal("submit", [prompt], sampling | {"stop_token_ids": [tokens[4]]})
    (response,) = areal("collect")
    assert (response["stop_reason"], response["output_tokens"]) == ("stop", tokens[: tokens.index(tokens[4]) + 1])


@pytest.mark.parametrize("resubmits", ["after_the_update", "during_the_pause"])
@pytest.mark.parametrize("update", ["update_from_disk", "update_by_broadcast"])
def test_areal_resumes_interrupted_requests_under_the_new_weights(areal, engines, weights, update, resubmits):
    prompts, length, version = [fresh_prompt(80) for _ in range(4)], 150, areal("get_version")
    with contextlib.ExitStack() as stack:
        for engine in engines:
            stack.enter_context(slow_steps(engine, "decode-0", 0.1))
        areal("submit", prompts, {"max_new_tokens": length, "ignore_eos": True})
        for engine in engines:
            wait_for_tokens(engine, 2)
        if resubmits == "after_the_update":
            areal("pause")
        areal("pause_generation")
    if resubmits == "during_the_pause":
        wait_until(lambda: [total(engine, "load") for engine in engines] == [2, 2])

    areal(update, weights[1].folder)
    areal("set_version", version + 1)
    areal("continue_generation")
    areal("resume")

    for prompt, response in zip(prompts, areal("collect"), strict=True):
        tokens, logprobs, versions = (response[f"output_{field}"] for field in ("tokens", "logprobs", "versions"))
        assert (response["input_tokens"], response["stop_reason"], len(tokens)) == (prompt, "length", length)
        cut = versions.count(version)
        assert 0 < cut < length
        assert versions == [version] * cut + [version + 1] * (length - cut)
        assert_exact(weights[0], prompt, tokens[:cut], logprobs[:cut])
        assert_exact(weights[1], prompt + tokens[:cut], tokens[cut:], logprobs[cut:])
