"""Picks each row's next token by the settings of its slot."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdray.model.batch import Integers
from pdray.model.sampling.adjustments import SAFE_FACTORS, Adjustments
from pdray.model.sampling.draw import draw, noise_key
from pdray.model.sampling.truncation import lowest_kept
from pdray.model.upload import upload
from pdray.protocol.plan import LogprobSpec, SlotSetup

_SETTINGS = np.dtype([("key", "i8"), ("temperature", "f4"), ("top_k", "i8"), ("top_p", "f4"), ("log_min_p", "f4")])


class Sampler:
    """Applies adjustments, temperature, top-k, top-p and min-p, in that order.

    A logprob is taken after temperature and before the three cuts; a greedy row's, from the raw logits.
    Settings stay on the host, so choosing what work a batch needs never waits for the device.
    """

    def __init__(self, num_slots: int, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._device = device
        self._settings = np.zeros(num_slots, _SETTINGS)
        self._logprob_specs = np.full(num_slots, None)
        self._adjustments = Adjustments(num_slots, vocab_size, device)

    def set_up(self, setup: SlotSetup) -> None:
        sampling = setup.sampling
        self._settings[setup.slot] = (
            noise_key(sampling.seed, setup.sample_index),
            min(sampling.temperature, SAFE_FACTORS[1]),
            sampling.top_k or self._vocab_size,
            sampling.top_p,
            math.log(sampling.min_p) if sampling.min_p else -math.inf,
        )
        self._logprob_specs[setup.slot] = sampling.logprob_spec
        self._adjustments.set_up(setup)

    def logprob_specs(self, slots: Integers) -> dict[int, LogprobSpec]:
        """By row, for the rows that want more than their own token's logprob."""
        wanted = self._logprob_specs[slots]
        return {int(row): wanted[row] for row in np.flatnonzero(wanted)}

    def reported_logits(self, logits: Tensor, slots: Integers, positions: Integers) -> Tensor:
        """The logits from which logprobs are taken. Ask before `sample`, which moves the penalties on."""
        scores, temperatures = logits.to(torch.float32, copy=True), self._upload(self._settings["temperature"][slots])
        self._adjustments.apply(scores, slots, positions)
        scores.sub_(scores.amax(1, keepdim=True)).div_(temperatures[:, None])
        return torch.where(temperatures[:, None] == 0, logits, scores)

    def sample(self, logits: Tensor, slots: Integers, positions: Integers) -> tuple[Tensor, Tensor]:
        """Each row's token for its position, and the logprob: NaN if the row's logits are not all finite."""
        scores = logits.to(torch.float32, copy=True)
        finite = scores.sum(1).isfinite()
        self._adjustments.apply(scores, slots, positions)

        settings = self._settings[slots]
        greedy = settings["temperature"] == 0
        if greedy.all():
            tokens, logprobs = _pick_greedily(scores, logits)
        elif not greedy.any():
            tokens, logprobs = self._pick_randomly(scores, settings, positions)
        else:
            tokens, logprobs = scores.new_empty(len(slots), dtype=torch.int64), scores.new_empty(len(slots))
            rows = self._upload(np.flatnonzero(greedy))
            tokens[rows], logprobs[rows] = _pick_greedily(scores[rows], logits[rows])
            rows = self._upload(np.flatnonzero(~greedy))
            tokens[rows], logprobs[rows] = self._pick_randomly(scores[rows], settings[~greedy], positions[~greedy])

        self._adjustments.record(tokens, slots)
        return tokens, logprobs.masked_fill_(~finite, torch.nan)

    def _pick_randomly(self, scores: Tensor, settings: NDArray[np.void], positions: Integers) -> tuple[Tensor, Tensor]:
        # With the maximum at 0 first, no temperature can overflow.
        scores.sub_(scores.amax(1, keepdim=True)).div_(self._upload(settings["temperature"])[:, None])
        dropped = self._dropped(scores, settings)
        weights = scores.exp_()
        totals = weights.sum(1)
        if dropped is not None:
            weights.masked_fill_(dropped, 0)
        tokens = draw(weights, self._upload(settings["key"]), self._upload(positions))
        return tokens, (weights.gather(1, tokens[:, None]).squeeze(1) / totals).log()

    def _dropped(self, scores: Tensor, settings: NDArray[np.void]) -> Tensor | None:
        ranked = (settings["top_k"] < self._vocab_size) | (settings["top_p"] < 1)
        if not ranked.any() and np.isinf(settings["log_min_p"]).all():
            return None
        floors = self._upload(settings["log_min_p"])[:, None]
        if ranked.any():
            rows = self._upload(np.flatnonzero(ranked))
            top_k, top_p = (self._upload(settings[name][ranked])[:, None] for name in ("top_k", "top_p"))
            floors[rows] = floors[rows].maximum(lowest_kept(scores[rows], top_k, top_p))
        return scores < floors

    def _upload(self, column: NDArray[Any]) -> Tensor:
        return upload(column.copy(), self._device)  # a field of a record array has a stride that torch refuses


def _pick_greedily(scores: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    tokens = scores.argmax(1)
    return tokens, logits.log_softmax(1, dtype=torch.float32).gather(1, tokens[:, None]).squeeze(1)
