"""Sampling masks as transformers' logits and its warpers give them."""

import pytest
import torch
from transformers.generation import logits_process as hf

from tests.engines import TOLERANCE

CUTS = [
    {"top_k": 7},
    {"top_p": 0.8, "temperature": 0.7},
    {"top_p": 0.999, "temperature": 2.0},  # most of the vocabulary
    {"top_k": 40, "top_p": 0.9, "min_p": 0.05},
]
_NEAR = 1e-3  # rounding may put a token whose score is this near to the cut on either side of it


def warped(scores, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    warpers = [hf.TemperatureLogitsWarper(temperature), hf.TopKLogitsWarper(top_k or scores.shape[1])]
    return hf.LogitsProcessorList([*warpers, hf.TopPLogitsWarper(top_p), hf.MinPLogitsWarper(min_p)])(None, scores)


@torch.inference_mode()
def output_logits(oracle, prompt, tokens):
    return oracle.model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, len(prompt) - 1 :]


def assert_masks_match(logits, cut, tokens, masks, logprobs):
    expected = warped(logits, **cut)
    for raw, scores, token, mask, logprob in zip(logits, expected, tokens, masks, logprobs, strict=True):
        kept = scores.isfinite().nonzero().flatten().tolist()
        assert mask == sorted(set(mask))
        assert all(abs(raw[other] - raw[kept].min()) < _NEAR for other in set(kept) ^ set(mask))
        over_mask = (raw[mask] / cut.get("temperature", 1)).log_softmax(0)
        assert logprob == pytest.approx(over_mask[mask.index(token)].item(), abs=TOLERANCE)
