"""What the replay of a result forgives when a router ties."""

import pytest
import torch

from pdray.protocol.requests import FinishReason
from pdray.protocol.results import KVVersions, Result, VersionSpan
from tests.engines import TOLERANCE, assert_matches
from tests.models import Oracle, save_random_model
from tests.version_oracle import check_stream

PROMPT, OUTPUT = [11, 12, 13], [14, 15]


def result_with(logprobs):
    result = Result(rid="", prompt_index=0, sample_index=0, prompt_tokens=3, token_ids=OUTPUT, logprobs=logprobs)
    result.weight_versions, result.kv_versions = [VersionSpan("v", 0, 2)], [KVVersions(0, [VersionSpan("v", 0, 3)])]
    result.finish_reason = FinishReason("length")
    return result


def as_a_stream(oracle, result):
    assert check_stream(PROMPT, [result], {"v": oracle.model}) == len(OUTPUT)


def as_a_whole(oracle, result):
    assert_matches(oracle, PROMPT, result)


@pytest.mark.parametrize("check", [as_a_stream, as_a_whole])
@torch.no_grad()
def test_tie_allows_either_expert_and_no_other_error(tmp_path, check):
    oracle = Oracle(save_random_model(tmp_path, "qwen3_moe"))
    router, inputs = oracle.model.model.layers[0].mlp.gate, []
    with router.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        oracle.logprobs(PROMPT, OUTPUT)
    hidden = inputs[0].flatten(end_dim=-2)[2]
    (_, chosen, left_out), (*_, expert) = (router.weight @ hidden).topk(3)
    either = []
    for shift in (chosen - left_out - 1e-4, 2e-4):
        router.weight[expert] += shift * hidden / hidden.dot(hidden)
        either.append(oracle.logprobs(PROMPT, OUTPUT))
    router.weight[expert] -= 1e-4 * hidden / hidden.dot(hidden)

    assert abs(either[0][0] - either[1][0]) > 2 * TOLERANCE
    for logprobs in either:
        check(oracle, result_with(logprobs))
    with pytest.raises(AssertionError, match="off by"):
        check(oracle, result_with([either[0][0], either[0][1] + 5 * TOLERANCE]))
