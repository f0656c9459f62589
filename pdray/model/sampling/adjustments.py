"""What a sequence does to its logits before temperature: biases, then penalties, then bans."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdray.model.batch import Integers
from pdray.model.sampling.drafts import Drafts
from pdray.model.upload import upload
from pdray.protocol.biases import unpack_biases
from pdray.protocol.plan import SlotSetup

SAFE_FACTORS = (1e-30, 1e30)  # a logit times or over any of these stays finite in float32
_LARGEST_SCORE = 1e38  # a logit with a bias may not


class Adjustments:
    """Keeps [slot, token] tables on the device. Each is allocated, and each row read, only when needed."""

    def __init__(self, num_slots: int, vocab_size: int, device: torch.device) -> None:
        self._shape = (num_slots, vocab_size)
        self._device = device
        self._penalised = np.zeros(num_slots, bool)
        self._penalties = np.zeros((num_slots, 3), np.float32)
        self._biased = np.zeros(num_slots, bool)
        self._banned_until = np.zeros(num_slots, np.int64)

    @cached_property
    def _in_prompt(self) -> Tensor:
        return torch.empty(self._shape, dtype=torch.bool, device=self._device)

    @cached_property
    def _output_counts(self) -> Tensor:
        return torch.empty(self._shape, dtype=torch.float32, device=self._device)

    @cached_property
    def _biases(self) -> Tensor:
        return torch.empty(self._shape, dtype=torch.float32, device=self._device)

    @cached_property
    def _bans(self) -> Tensor:
        return torch.empty(self._shape, dtype=torch.bool, device=self._device)

    def set_up(self, setup: SlotSetup) -> None:
        slot, sampling, prompt_length = setup.slot, setup.sampling, setup.num_prompt_tokens
        self._penalised[slot] = sampling.has_penalties
        if sampling.has_penalties:
            repetition = np.clip(sampling.repetition_penalty, *SAFE_FACTORS)
            self._penalties[slot] = repetition, sampling.frequency_penalty, sampling.presence_penalty
            history = self._indices(setup.history)
            prompt, output = history[:prompt_length], history[prompt_length:]
            self._in_prompt[slot].zero_().scatter_(0, prompt, True)
            self._output_counts[slot].zero_().index_add_(0, output, torch.ones_like(output, dtype=torch.float32))

        self._biased[slot] = bool(sampling.logit_bias)
        if sampling.logit_bias:
            biases = unpack_biases(sampling.logit_bias)
            values = upload(biases["amount"].copy(), self._device)
            self._biases[slot].zero_().index_add_(0, self._indices(biases["token_id"]), values)

        self._banned_until[slot] = 0
        if sampling.min_new_tokens and sampling.stop_token_ids and not sampling.grammar:  # whose masks see to this
            self._banned_until[slot] = prompt_length + sampling.min_new_tokens
            self._bans[slot].zero_().scatter_(0, self._indices(list(sampling.stop_token_ids)), True)

    def touch(self, slots: Integers, positions: Integers) -> bool:
        """Whether `apply` would do anything."""
        return bool((self._biased[slots] | self._penalised[slots] | (positions < self._banned_until[slots])).any())

    def apply(self, scores: Tensor, slots: Integers, positions: Integers, drafts: Drafts) -> None:
        """Adjusts, in place, each row's scores for the token at its position."""
        if (biased := self._biased[slots]).any():
            rows, owners = self._select(biased, slots)
            scores[rows] += self._biases[owners]
        if (penalised := self._penalised[slots]).any():
            rows, owners = self._select(penalised, slots)
            penalties = upload(self._penalties[slots[penalised]], self._device)
            repetition, frequency, presence = penalties[:, :, None].unbind(1)
            chosen, counts = scores[rows], self._output_counts[owners]
            if own := drafts.select(np.flatnonzero(penalised)):
                assuming, tokens = upload(own.assumed(), self._device)
                counts.index_put_((assuming, tokens), counts.new_ones(()), accumulate=True)
            in_output = counts > 0
            repeated = torch.where(chosen > 0, chosen / repetition, chosen * repetition)
            repeated.clamp_(-_LARGEST_SCORE, _LARGEST_SCORE)
            chosen = torch.where(in_output | self._in_prompt[owners], repeated, chosen)
            scores[rows] = chosen.sub_(counts * frequency).sub_(in_output * presence)
        if (banned := positions < self._banned_until[slots]).any():
            rows, owners = self._select(banned, slots)
            scores[rows] = scores[rows].masked_fill_(self._bans[owners], -torch.inf)

    def record(self, tokens: Tensor, slots: Integers, drafts: Drafts) -> None:
        """Counts the tokens just sampled, which the host has not seen yet."""
        if (penalised := self._penalised[slots]).any():
            rows, owners = self._select(penalised, slots)
            if drafts:
                self._output_counts.index_put_(
                    (owners, tokens[rows]), drafts.kept(tokens)[rows].float(), accumulate=True
                )
            else:
                self._output_counts[owners, tokens[rows]] += 1

    def _select(self, wanted: NDArray[np.bool_], slots: Integers) -> tuple[Tensor, ...]:
        """The wanted rows, and their slots."""
        return upload(np.stack([np.flatnonzero(wanted), slots[wanted]]), self._device).unbind()

    def _indices(self, tokens: Sequence[int] | Integers) -> Tensor:
        return upload(np.array(tokens, np.int64), self._device)
