"""Replays a result that spanned weight updates in transformers, each position under its own weights."""

import contextlib
from itertools import groupby

import numpy as np
import torch
from transformers import DynamicCache

TOLERANCE = 2e-3
TIE = 5e-6  # between two experts' router logits: float32 rounding may then choose either


def check_stream(prompt, pieces, models):
    """Returns how many output tokens were checked. `models` maps a version's name to its transformers model."""
    result = pieces[-1]
    tokens = [*prompt, *(token for piece in pieces for token in piece.token_ids)]
    logprobs = dict(enumerate((logprob for piece in pieces for logprob in piece.logprobs), start=len(prompt)))
    scores = [score.logprob for piece in pieces for score in piece.prompt_scores if score.logprob is not None]
    sampled_by, num_checked = _spelt_out(result.weight_versions), 0
    ends = [*(first for first, _ in result.kv_versions[1:]), len(logprobs)]
    for (first, spans), end in zip(result.kv_versions, ends, strict=False):
        made_by = _spelt_out(spans) + sampled_by[first + 1 : end]
        reported = {position: logprobs[position] for position in range(len(prompt) + first, len(prompt) + end)}
        if first == 0:
            reported |= dict(enumerate(scores, start=len(prompt) - len(scores)))
        assert made_by[len(prompt) + first - 1] == sampled_by[first]
        error = _least_error(tokens[: len(prompt) + end], made_by, reported, models)
        assert error < TOLERANCE, f"off by {error} under {[version for version, _ in groupby(made_by)]}"
        num_checked += end - first
    return num_checked


def error_whichever_way_ties_fell(model, prompt, result):
    """For a result that one version made."""
    tokens = [*prompt, *result.token_ids]
    reported = dict(enumerate(result.logprobs, start=len(prompt)))
    return _least_error(tokens, [""] * (len(tokens) - 1), reported, {"": model})


def _spelt_out(spans):
    return [version for version, start, end in spans for _ in range(start, end)]


def _least_error(tokens, made_by, reported, models, swapped=()):
    """A tie excuses nothing by itself: the logprobs must all match under one way of breaking the ties."""
    expected, ties = _replay(tokens, made_by, models, swapped)
    error = np.abs(expected[np.array(list(reported)) - 1] - list(reported.values())).max()
    for tie in sorted(ties):
        if error >= TOLERANCE and tie > max(swapped, default=()):
            error = min(error, _least_error(tokens, made_by, reported, models, (*swapped, tie)))
    return error


@torch.inference_mode()
def _replay(tokens, made_by, models, swapped):
    """The logprob of each token but the first, and each (position, expert layer) at which a router tied."""
    assert len(made_by) == len(tokens) - 1
    cache, logits, ties, start = DynamicCache(config=models[made_by[0]].config), [], [], 0
    for version, group in groupby(made_by):
        end, model = start + len(list(group)), models[version]
        routers = [layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "gate")]
        with contextlib.ExitStack() as hooks:
            for layer, router in enumerate(routers):
                hook = _tie_breaker(model.config.num_experts_per_tok, start, layer, swapped, ties)
                hooks.enter_context(router.register_forward_pre_hook(hook))
            logits.append(model(torch.tensor([tokens[start:end]]), past_key_values=cache).logits[0])
        start = end
    return torch.cat(logits).log_softmax(-1)[range(start), tokens[1:]].numpy(), ties


def _tie_breaker(top_k, start, layer, swapped, ties):
    def hook(router, inputs):
        hidden = inputs[0].flatten(end_dim=-2).clone()
        values, experts = (hidden @ router.weight.T).topk(top_k + 1)
        for row in (values[:, -2] - values[:, -1] < TIE).nonzero().flatten().tolist():
            ties.append((start + row, layer))
            if ties[-1] in swapped:
                towards = router.weight[experts[row, -1]] - router.weight[experts[row, -2]]
                hidden[row] += 4 * TIE * towards / towards.dot(towards)
        return hidden

    return hook
