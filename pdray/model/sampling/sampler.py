"""Picks each row's next token by the settings of its slot."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from pdray.model.arithmetic import FASTEST, Arithmetic
from pdray.model.batch import Integers
from pdray.model.sampling.adjustments import Adjustments
from pdray.model.sampling.allowed import AllowedTokens
from pdray.model.sampling.drafts import Drafts
from pdray.model.sampling.pick import Picked, PickMode, kept_tokens, pick, reported_logits, settings_column
from pdray.model.scoring import Scores, score
from pdray.model.upload import upload
from pdray.protocol.plan import LogprobSpec, Sampling, SlotSetup


class Sampler:
    """Applies adjustments, grammars, temperature, top-k, top-p and min-p, in that order.

    A logprob is taken after temperature and before the three cuts; a greedy row's, from the raw logits.
    Settings stay on the host, so choosing what work a batch needs never waits for the device.
    """

    def __init__(self, num_slots: int, vocab_size: int, device: torch.device, arithmetic: Arithmetic = FASTEST) -> None:
        self._vocab_size = vocab_size
        self._device, self._arithmetic = device, arithmetic
        self._settings = settings_column(Sampling(), 0, vocab_size)[:, None].repeat(num_slots, 1)
        self._modes = np.zeros((num_slots, len(PickMode._fields)), bool)
        self._logprob_specs = np.full(num_slots, None)
        self._adjustments = Adjustments(num_slots, vocab_size, device)
        self.allowed = AllowedTokens(num_slots, vocab_size, device)

    def set_up(self, setup: SlotSetup) -> None:
        self._settings[:, setup.slot] = settings_column(setup.sampling, setup.sample_index, self._vocab_size)
        self._modes[setup.slot] = PickMode.of(setup.sampling)
        self._logprob_specs[setup.slot] = setup.sampling.logprob_spec
        self._adjustments.set_up(setup)

    def table(self, slots: Integers, positions: Integers) -> Integers:
        """The rows as `pick` takes them."""
        return np.concatenate([positions[None], self._settings.take(slots, 1)])

    def mode(self, slots: Integers) -> PickMode:
        return PickMode(*self._modes[slots].max(0).tolist())

    def adjusts(self, slots: Integers, positions: Integers) -> bool:
        return self._adjustments.touch(slots, positions)

    def logprob_specs(self, slots: Integers) -> dict[int, LogprobSpec]:
        """By row, for the rows that want more than their own token's logprob."""
        wanted = self._logprob_specs[slots]
        return {int(row): wanted[row] for row in np.flatnonzero(wanted)}

    def sample(
        self,
        logits: Tensor,
        slots: Integers,
        positions: Integers,
        places: Integers | None = None,
        drafts: Drafts | None = None,
    ) -> tuple[Picked, Scores | None]:
        """Each row's token for its position, and the scores of the rows that have `logprob_specs`.

        `places` are those of the rows' masks in `allowed`.
        """
        places = np.zeros_like(slots) if places is None else places
        drafts = drafts or Drafts.none(len(slots))
        adjust = partial(self._adjust, slots, positions, places, drafts)
        table = upload(self.table(slots, positions), self._device)
        picked = pick(logits, table, self.mode(slots), self._arithmetic, adjust)
        scores = self._score(logits, picked, slots, positions, places, drafts)
        self._adjustments.record(picked.tokens, slots, drafts)  # only now, as this moves the penalties on
        return picked, scores

    def _adjust(self, slots: Integers, positions: Integers, places: Integers, drafts: Drafts, scores: Tensor) -> None:
        self._adjustments.apply(scores, slots, positions, drafts)
        self.allowed.apply_where_needed(scores, places)

    def _score(
        self, logits: Tensor, picked: Picked, slots: Integers, positions: Integers, places: Integers, drafts: Drafts
    ) -> Scores | None:
        if not (specs := self.logprob_specs(slots)):
            return None
        wanted = np.array(list(specs))
        rows, slots, positions = upload(wanted, self._device), slots[wanted], positions[wanted]
        table, tokens = upload(self.table(slots, positions), self._device), picked.tokens[rows]
        adjust = partial(self._adjust, slots, positions, places[wanted], drafts.select(wanted))
        reported, kept = reported_logits(logits[rows], table, adjust), None
        if any(spec.truncated or spec.with_mask for spec in specs.values()):
            kept = kept_tokens(reported, table, tokens, None if picked.cutoffs is None else picked.cutoffs[rows])
        return score(reported, tokens, list(specs.values()), self._arithmetic, kept)
