"""Checks a stream that spanned weight updates against transformers, each position under its own weights."""

from itertools import groupby

import numpy as np
import torch
from transformers import DynamicCache

from tests.engines import TOLERANCE


def check_stream(prompt, pieces, models):
    """Returns how many tokens were checked. `models` maps a version's name to its transformers model."""
    tokens, num_checked = list(prompt), 0
    for _, group in groupby(pieces, lambda piece: piece.num_retractions):
        # Between two retractions the KV only grows, so it is one history.
        run = [piece for piece in group if piece.token_ids]
        if not run:
            continue
        made_by = [span.version for span in run[0].prefill_weight_versions for _ in range(span.start, span.end)]
        resumed = len(tokens) - len(prompt)
        # If an in-place update fell within the recompute of earlier output, no result says where.
        knowable = made_by[-1] == run[0].weight_version
        assert knowable or resumed
        made_by = made_by[: len(tokens) - 1] + made_by[-1:] * (resumed - 1)
        made_by += [piece.weight_version for piece in run for _ in piece.token_ids]
        tokens += [token for piece in run for token in piece.token_ids]
        logprobs = [logprob for piece in run for logprob in piece.logprobs]
        if knowable:
            expected, has_tie = _logprobs(tokens, made_by, models)
            error = np.abs(expected[-len(logprobs) :] - logprobs).max()
            if error >= TOLERANCE and has_tie:
                continue  # rounding alone may choose the other expert
            assert error < TOLERANCE, f"off by {error} under {[version for version, _ in groupby(made_by)]}"
            num_checked += len(logprobs)
    return num_checked


@torch.inference_mode()
def _logprobs(tokens, made_by, models):
    """With whether a router found two experts equal to within float32 rounding."""
    assert len(made_by) == len(tokens) - 1
    cache, logits, start, has_tie = DynamicCache(), [], 0, False
    for version, group in groupby(made_by):
        end = start + len(list(group))
        top_k = getattr(models[version].config, "num_experts_per_tok", 0)
        asks = {"output_router_logits": True} if top_k else {}
        output = models[version](torch.tensor([tokens[start:end]]), past_key_values=cache, **asks)
        logits.append(output.logits[0])
        for scores in output.router_logits if top_k else ():
            has_tie |= bool(scores.topk(top_k + 1).values.diff()[:, -1].max() > -5e-6)
        start = end
    return torch.cat(logits).log_softmax(-1)[range(start), tokens[1:]].numpy(), has_tie
