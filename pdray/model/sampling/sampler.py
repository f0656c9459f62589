"""Picks each row's next token by the settings of its slot."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from pdray.model.batch import Integers
from pdray.model.sampling.adjustments import Adjustments
from pdray.model.sampling.pick import PickMode, pick, reported_logits, settings_column
from pdray.model.upload import upload
from pdray.protocol.plan import LogprobSpec, Sampling, SlotSetup


class Sampler:
    """Applies adjustments, temperature, top-k, top-p and min-p, in that order.

    A logprob is taken after temperature and before the three cuts; a greedy row's, from the raw logits.
    Settings stay on the host, so choosing what work a batch needs never waits for the device.
    """

    def __init__(self, num_slots: int, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._device = device
        self._settings = settings_column(Sampling(), 0, vocab_size)[:, None].repeat(num_slots, 1)
        self._modes = np.zeros((num_slots, len(PickMode._fields)), bool)
        self._logprob_specs = np.full(num_slots, None)
        self._adjustments = Adjustments(num_slots, vocab_size, device)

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

    def reported_logits(self, logits: Tensor, slots: Integers, positions: Integers) -> Tensor:
        """The logits from which logprobs are taken. Ask before `sample`, which moves the penalties on."""
        adjust = partial(self._adjustments.apply, slots=slots, positions=positions)
        return reported_logits(logits, upload(self.table(slots, positions), self._device), adjust)

    def sample(self, logits: Tensor, slots: Integers, positions: Integers) -> tuple[Tensor, Tensor]:
        """Each row's token for its position, and the logprob: NaN if the row's logits are not all finite."""
        adjust = partial(self._adjustments.apply, slots=slots, positions=positions)
        tokens, logprobs = pick(logits, upload(self.table(slots, positions), self._device), self.mode(slots), adjust)
        self._adjustments.record(tokens, slots)
        return tokens, logprobs
