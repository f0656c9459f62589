"""Sampling masks between a caller and a node's outputs."""

import pickle
from functools import reduce

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from tokenizers import Tokenizer, models

from pdray import InvalidRequestError
from pdray.client.sample import Sample
from pdray.client.text.vocabulary import Vocabulary
from pdray.model.sampling.bits import to_bits
from pdray.protocol.budget import HTTP_BUDGET, Budget, cost_of_masks
from pdray.protocol.masks import SamplingMask, pack_masks
from pdray.protocol.requests import FinishReason, Output, RequestKey, StepTokens, Version
from pdray.protocol.results import join
from pdray.protocol.scores import ENTRY
from pdray.protocol.validation import Limits, Validator

LIMITS = Limits(vocab_size=151_936, context_length=8192, pool_tokens=8192, eos_token_ids=())
VOCABULARY = Vocabulary(Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, unk_token="a")).to_str())


def packed(masks, vocab_size=LIMITS.vocab_size):
    members = torch.zeros(len(masks), vocab_size, dtype=torch.bool)
    for row, mask in zip(members, masks, strict=True):
        row[mask] = True
    return pack_masks(to_bits(members).numpy(), members.sum(1).numpy(), [-0.5] * len(masks))


def validated(params, **options):
    validator = Validator({"return_sampling_mask": True} | options, LIMITS, stream=False)
    return validator.request([0, 0], validator.params(params), fresh_seed=0)


def mask_of(token):
    return [token, 100, 151_935]


def scores_of(tokens):
    masks = packed(list(map(mask_of, tokens))) if tokens else []
    return [np.array([(-0.5, token)], ENTRY).tobytes() + mask for token, mask in zip(tokens, masks, strict=True)]


def result_of(params, batches, max_mask_ids=1000, **options):
    """Plays a node, which sends a lone token as a stream's."""
    request, rules = validated({"top_p": 0.9} | params, **options)
    sample, pieces = Sample(request, replace(rules, max_mask_ids=max_mask_ids), 0, VOCABULARY), []
    for tokens in batches:
        news = list(tokens), [-2.0] * len(tokens), scores_of(tokens)
        if len(tokens) == 1:
            pieces.append(sample.piece_for_row(StepTokens("client", Version(), [0], *news, [b""]), 0))
        else:
            pieces.append(sample.piece_for(Output(RequestKey("client", 0), Version(), *news)))
        assert len(pieces[-1].sampling_mask) == len(pieces[-1].token_ids)
    return reduce(join, pieces, None)


@pytest.mark.parametrize("vocab_size", [1, 63, 64, 300, 2048])
def test_masks_of_every_size_come_back(vocab_size):
    rng = np.random.default_rng(vocab_size)
    sizes = rng.permutation([*range(1, min(vocab_size, 70)), vocab_size])
    masks = [sorted(rng.choice(vocab_size, size, replace=False).tolist()) for size in sizes]
    ours = pickle.loads(pickle.dumps(SamplingMask(packed(masks, vocab_size))))
    assert ours == masks and ours[1:] == masks[1:] and ours[-1] == masks[-1]
    assert np.diff(ours.offsets()).tolist() == sizes.tolist()


def test_a_mask_takes_at_most_a_bit_for_each_token_of_the_vocabulary():
    sizes = [1, 50, 4748, 4749, LIMITS.vocab_size]
    assert [len(mask) - 8 for mask in packed([range(size) for size in sizes])] == [4, 200, 18_992, 18_992, 18_992]


def test_pieces_join_and_their_logprobs_are_over_the_mask_unless_that_is_declined():
    batches = [[], [1], [0, 1, 1], [0]]
    result, declined = result_of({}, batches), result_of({}, batches, truncated_logprobs=False)
    assert result.sampling_mask == declined.sampling_mask == [mask_of(token) for token in (1, 0, 1, 1, 0)]
    assert result.logprobs == declined.sampling_mask.logprobs() == [-0.5] * 5
    assert (declined.logprobs, result.output_scores) == ([-2.0] * 5, [])


def test_tokens_past_a_stop_string_take_their_masks_with_them():
    result = result_of({"stop": "c"}, [[1], [1, 2, 1, 1]])
    assert result.sampling_mask == [mask_of(token) for token in (1, 1, 2)]


@pytest.mark.parametrize("batches", [[[1, 1, 0, 0]], [[1], [1], [0]]])
def test_a_sample_ends_where_its_masks_would_pass_its_share(batches):
    result = result_of({}, batches, max_mask_ids=8)
    assert (result.token_ids, result.sampling_mask) == ([1, 1], [mask_of(1)] * 2)
    assert result.finish_reason.type == "abort" and "masks passed 8 token ids" in result.finish_reason.message
    stopped = result_of({"stop": "c"}, [[1, 2, 0, 0]], max_mask_ids=8)
    assert stopped.finish_reason == FinishReason("stop", matched="c")


@pytest.mark.parametrize(
    ("params", "width"),
    [({}, 151_936), ({"top_k": 50}, 50), ({"top_p": 0.9}, 0), ({"min_p": 0.1}, 0), ({"temperature": 0}, 0)],
)
def test_masks_whose_size_is_known_are_charged_at_once(params, width):
    request, _ = validated({"max_new_tokens": 1000} | params)
    cost = cost_of_masks(request, 4, LIMITS.vocab_size)
    assert cost == Budget(mask_ids=4000 * width)
    if not params:
        with pytest.raises(InvalidRequestError, match="each sampling mask"):
            HTTP_BUDGET.spend(Budget(), cost)


def test_a_prompts_scores_are_never_truncated():
    request, _ = validated({"top_k": 5}, logprob_start_len=0)
    assert not (request.scoring.logprob_spec.truncated or request.scoring.logprob_spec.with_mask)
