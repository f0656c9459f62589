"""Picks tokens by settings that are on the device, so that a CUDA graph can hold the work."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdray.model.arithmetic import Arithmetic
from pdray.model.batch import Integers
from pdray.model.sampling.adjustments import SAFE_FACTORS
from pdray.model.sampling.draw import draw, noise_key
from pdray.model.sampling.truncation import lowest_kept
from pdray.protocol.plan import Sampling


class PickMode(NamedTuple):
    """The kinds of row that a batch has. Only their work is done."""

    greedy: bool
    random: bool
    truncated: bool

    @classmethod
    def of(cls, sampling: Sampling) -> "PickMode":
        random = sampling.temperature > 0
        return cls(not random, random, random and sampling.has_cuts)


class Picked(NamedTuple):
    tokens: Tensor
    logprobs: Tensor  # NaN if the row's logits are not all finite
    cutoffs: Tensor | None = None  # [row, 1], if any row is cut: the least of its `reported_logits` that it kept


PICK_MODES = [
    *(PickMode(greedy, True, truncated) for greedy in (True, False) for truncated in (True, False)),
    PickMode(greedy=True, random=False, truncated=False),
]


def settings_column(sampling: Sampling, sample_index: int, vocab_size: int) -> Integers:
    """Real numbers are given by their bits, so that all of a step's settings travel in one copy."""
    if sampling.temperature == 0:
        sampling = Sampling(temperature=0)
    log_min_p = math.log(sampling.min_p) if sampling.min_p else -math.inf
    reals = np.array([min(sampling.temperature, SAFE_FACTORS[1]), sampling.top_p, log_min_p], np.float64)
    return np.append([noise_key(sampling.seed, sample_index), sampling.top_k or vocab_size], reals.view(np.int64))


def pick(
    logits: Tensor,
    table: Tensor,
    mode: PickMode,
    arithmetic: Arithmetic,
    adjust: Callable[[Tensor], object] | None = None,
) -> Picked:
    """`table` has a column for each row: its token's position, and then its `settings_column`."""
    scores = logits.to(torch.float32, copy=True)
    spoiled = ~scores.sum(1).isfinite()
    if adjust:
        adjust(scores)
    if not mode.random:
        picked = _pick_greedily(scores, logits, arithmetic)
    elif not mode.greedy:
        picked = _pick_randomly(scores, table, mode.truncated, arithmetic)
    else:
        best = _pick_greedily(scores, logits, arithmetic)
        drawn = _pick_randomly(scores, table, mode.truncated, arithmetic)
        is_greedy = _temperatures(table).squeeze(1) == 0
        tokens, logprobs = (torch.where(is_greedy, *pair) for pair in zip(best[:2], drawn[:2], strict=True))
        picked = Picked(tokens, logprobs, drawn.cutoffs)
    picked.logprobs.masked_fill_(spoiled, torch.nan)
    return picked


def reported_logits(logits: Tensor, table: Tensor, adjust: Callable[[Tensor], None]) -> Tensor:
    """The logits from which `pick` takes logprobs."""
    scores, temperatures = logits.to(torch.float32, copy=True), _temperatures(table)
    adjust(scores)
    return torch.where(temperatures == 0, logits, _apply_temperature(scores, temperatures))


def kept_tokens(reported: Tensor, table: Tensor, tokens: Tensor, cutoffs: Tensor | None) -> Tensor:
    """Those among which `pick` drew each row's token, as bool [row, token]. A greedy row had only its own."""
    least = torch.finfo(reported.dtype).min  # what is banned lies below even this
    kept = reported >= (least if cutoffs is None else cutoffs.clamp(min=least))
    return kept.logical_and_(_temperatures(table) != 0).scatter_(1, tokens[:, None], True)


def _pick_greedily(scores: Tensor, logits: Tensor, arithmetic: Arithmetic) -> Picked:
    tokens = scores.argmax(1)
    return Picked(tokens, arithmetic.log_softmax(logits).gather(1, tokens[:, None]).squeeze(1))


def _pick_randomly(scores: Tensor, table: Tensor, truncated: bool, arithmetic: Arithmetic) -> Picked:
    """Overwrites `scores`."""
    positions, keys, top_k = table[:3]
    temperatures, top_p, log_min_p = _reals(table)
    _apply_temperature(scores, temperatures)
    cutoffs = lowest_kept(scores, top_k[:, None], top_p).maximum(log_min_p) if truncated else None
    dropped = None if cutoffs is None else scores < cutoffs
    weights = scores.exp_()
    totals = arithmetic.sum(weights, 1)
    if dropped is not None:
        weights.masked_fill_(dropped, 0)
    tokens = draw(weights, keys, positions, arithmetic)
    return Picked(tokens, (weights.gather(1, tokens[:, None]).squeeze(1) / totals).log(), cutoffs)


def _apply_temperature(scores: Tensor, temperatures: Tensor) -> Tensor:
    # With the maximum at 0 first, no temperature can overflow.
    return scores.sub_(scores.amax(1, keepdim=True)).div_(temperatures.masked_fill(temperatures == 0, 1))


def _temperatures(table: Tensor) -> Tensor:
    return _reals(table)[0]


def _reals(table: Tensor) -> Tensor:
    """Temperature, top-p and the logarithm of min-p, each as [row, 1]."""
    return table[3:].view(torch.float64).float()[:, :, None]
