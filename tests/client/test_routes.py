"""Expert routes between a caller and a node's outputs."""

import base64
from functools import reduce

import msgspec
import numpy as np
import pytest
from tokenizers import Tokenizer, models

from pdray import InvalidRequestError
from pdray.client.sample import Sample
from pdray.client.text.vocabulary import Vocabulary
from pdray.protocol.budget import Budget, cost_of_prompt
from pdray.protocol.requests import FinishReason, Output, RequestKey, Version
from pdray.protocol.results import join
from pdray.protocol.validation import Limits, Validator
from pdray.server.generate_route import Generate, _render
from pdray.server.json_parts import json_parts

LIMITS = Limits(vocab_size=2048, context_length=8192, pool_tokens=8192, eos_token_ids=(), route_shape=(3, 2))
VOCABULARY = Vocabulary(Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, unk_token="a")).to_str())
PROMPT = [0] * 5
ROUTES = np.arange(16 * 3 * 2, dtype=np.int32).reshape(16, 3, 2)  # by position
LENGTH = FinishReason("length")


def validated(params, prompt=PROMPT, **options):
    validator = Validator({"return_routed_experts": True} | options, LIMITS, stream=False)
    return validator.request(prompt, validator.params(params), fresh_seed=0)


def pieces_of(params, batches, finish=LENGTH, start=0):
    """Plays a node that sends these batches of tokens, each with the routes that led to it."""
    request, rules = validated(params, routed_experts_start_len=start)
    sample, made = Sample(request, rules, 0, VOCABULARY), 0
    for index, tokens in enumerate(batches, start=1):
        made += len(tokens)
        end = len(PROMPT) + made - 1 if made else start
        news = {"token_ids": tokens, "logprobs": [0.0] * len(tokens), "routes": ROUTES[start:end].tobytes()}
        yield sample.piece_for(
            Output(RequestKey("client", 0), Version(), finish=finish if index == len(batches) else None, **news)
        )
        start = end


@pytest.mark.parametrize("start", [0, 2, 5])
def test_pieces_join_to_every_position_but_the_last(start):
    routes = reduce(join, pieces_of({}, [[], [1], [1, 1, 1]], start=start), None).routed_experts
    np.testing.assert_array_equal(routes, ROUTES[start:8], strict=True)
    assert routes.flags.writeable  # or torch.from_numpy would warn


def test_tokens_past_a_stop_string_take_their_routes_with_them():
    result = reduce(join, pieces_of({"stop": "c"}, [[1], [1, 2, 1, 1]]), None)
    assert result.token_ids == [1, 1, 2]
    np.testing.assert_array_equal(result.routed_experts, ROUTES[:7])


def test_a_prompt_alone_can_be_routed():
    assert validated({"max_new_tokens": 0})[0].max_new_tokens == 1
    (result,) = pieces_of({"max_new_tokens": 0}, [[1]])
    assert result.token_ids == []
    np.testing.assert_array_equal(result.routed_experts, ROUTES[:4])


def test_an_abort_before_any_token_has_no_rows():
    (result,) = pieces_of({}, [[]], FinishReason("abort"))
    assert result.routed_experts.shape == (0, 3, 2)
    assert "routed_experts" not in _render(result, Generate(return_routed_experts=True))["meta_info"]


def test_routes_are_none_unless_asked_for():
    request, rules = validated({}, return_routed_experts=False, routed_dp_rank=9)
    assert (request.routes_from, request.rank_hint) == (None, 9)
    assert Sample(request, rules, 0, None).piece_for(Output(RequestKey("client", 0), Version())).routed_experts is None


def test_only_a_streams_last_event_has_them_in_base64():
    body, (first, last) = Generate(return_routed_experts=True), pieces_of({}, [[1], [1]])
    assert "routed_experts" not in _render(first, body)["meta_info"]
    event = msgspec.json.decode(b"".join(json_parts(_render(join(first, last), body))))
    assert base64.b64decode(event["meta_info"]["routed_experts"]) == ROUTES[:6].tobytes()


@pytest.mark.parametrize("start", [-1, 6, 1.5, "0"])
def test_the_start_lies_in_the_prompt(start):
    with pytest.raises(InvalidRequestError, match="routed_experts_start_len must be an integer from 0 to 5"):
        validated({}, routed_experts_start_len=start)


def test_the_budget_counts_the_routes_of_all_that_may_be_generated():
    request, rules = validated({"n": 4, "max_new_tokens": 10}, routed_experts_start_len=2)
    spent = cost_of_prompt(request, 4, rules.route_shape)
    assert spent == Budget(prompt_tokens=20, entries=0, expert_ids=4 * 12 * 3 * 2)
    with pytest.raises(InvalidRequestError, match="return_routed_experts could give is over 287"):
        spent._replace(expert_ids=287).spend(Budget(), spent)


def test_one_prompts_logprobs_are_bounded_whatever_the_budget():
    request, rules = validated({}, [0] * 5000, logprob_start_len=1, token_ids_logprob=range(1024))
    with pytest.raises(InvalidRequestError, match="asks for 5,123,975 logprobs; the limit is 4,194,304"):
        cost_of_prompt(request, 1, rules.route_shape)
