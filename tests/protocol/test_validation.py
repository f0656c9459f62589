import math

import numpy as np
import pytest
import torch

from pdray import InvalidRequestError, SamplingParams
from pdray.protocol.validation import Limits, Validator

LIMITS = Limits(vocab_size=100, context_length=64, pool_tokens=128, eos_token_ids=(2,))
FLOATS = ["temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"]


def request_for(params, prompt=(5, 6), limits=LIMITS, **options):
    validator = Validator(options, limits, stream=False)
    return validator.request(prompt, validator.params(params), fresh_seed=9)[0]


def test_null_means_the_default():
    assert request_for(dict.fromkeys(vars(SamplingParams()))) == request_for(SamplingParams())


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, "1", True, [1]])
@pytest.mark.parametrize("field", [*FLOATS, "max_new_tokens", "top_k", "n", "sampling_seed"])
def test_only_finite_numbers_pass(field, value):
    with pytest.raises(InvalidRequestError, match=f"{field} must be"):
        request_for({field: value})


@pytest.mark.parametrize("token", [-1, 100, 2**63, 1.5, True, None])
def test_every_token_id_field_is_bounded(token):
    for field, call in {
        "input_ids": lambda: request_for({}, [5, token]),
        "stop_token_ids": lambda: request_for({"stop_token_ids": [token]}),
        "logit_bias": lambda: request_for({"logit_bias": {str(token): 1}}),
    }.items():
        with pytest.raises(InvalidRequestError, match=f"{field} must be an integer from 0 to 99"):
            call()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"top_p": 0}, r"top_p must be a number in \(0, 1\]"),
        ({"temperature": -0.1}, "temperature"),
        ({"top_k": -2}, "top_k"),
        ({"n": 0}, "n must be an integer from 1 to 4,096"),
        ({"min_new_tokens": 9, "max_new_tokens": 8}, "min_new_tokens must be an integer from 0 to 8"),
        ({"logit_bias": {"5": math.nan}}, "logit_bias must be a number"),
        ({"stop": [""]}, "empty string"),
        ({"stop": ["\ud800"]}, "stop is not valid Unicode"),
        ({"stop": ["x"] * 257}, "the limit is 256"),
        ({"ignore_eos": "false"}, "ignore_eos must be true or false"),
        ({"custom_params": {"a": 1}}, "custom_params"),
        ({"max_tokens": 5}, "did you mean 'max_new_tokens'"),
    ],
)
def test_a_bad_value_names_its_field_and_limit(params, message):
    with pytest.raises(InvalidRequestError, match=message):
        request_for(params)


def test_a_prompt_that_can_never_fit_is_refused():
    with pytest.raises(InvalidRequestError, match="prompt is empty"):
        request_for({}, [])
    with pytest.raises(InvalidRequestError, match="64 tokens but the model takes 64"):
        request_for({}, [5] * 64)
    with pytest.raises(InvalidRequestError, match="32 tokens but a node's KV pool holds 32"):
        request_for({}, [5] * 32, Limits(100, 64, 32, ()))


def test_output_stops_where_the_context_does():
    assert request_for({"max_new_tokens": 10**9}, [5] * 60).max_new_tokens == 4


def test_values_that_mean_off_or_greedy_are_normalised():
    sampling = request_for({"top_k": 1e30, "temperature": 1e-9, "sampling_seed": -1}).sampling
    assert (sampling.top_k, sampling.temperature, sampling.seed) == (0, 0, 2**64 - 1)


def test_ignore_eos_keeps_the_stop_tokens_that_were_asked_for():
    assert request_for({"stop_token_ids": [7]}).sampling.stop_token_ids == {2, 7}
    assert request_for({"stop_token_ids": [7], "ignore_eos": True}).sampling.stop_token_ids == {7}


@pytest.mark.parametrize("prompt", [np.array([5, 6]), torch.tensor([5, 6]), [np.int32(5), np.int64(6)]])
def test_token_ids_may_come_in_arrays(prompt):
    request = request_for({}, prompt)
    assert request.prompt == [5, 6]
    assert set(map(type, request.prompt)) == {int}
