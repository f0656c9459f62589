"""Which of a step's sampled rows follow a guess, and which of those guesses held."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdray.model.batch import Integers
from pdray.model.upload import upload
from pdray.protocol.plan import RowKind, StepPlan

NO_DRAFT = -1


class Drafts(NamedTuple):
    """A sample's rows are adjacent: first one that follows a real token, and then those that follow its drafts."""

    tokens: Integers  # for each sampled row, the draft that it runs, or `NO_DRAFT`

    @classmethod
    def none(cls, num_rows: int) -> "Drafts":
        return cls(np.full(num_rows, NO_DRAFT))

    @classmethod
    def of(cls, plan: StepPlan) -> "Drafts":
        drafts = cls.none(len(plan.sampled_rows))
        if RowKind.DRAFT in plan.kinds:  # then every row up to the last draft has one token, and samples
            rows = np.flatnonzero(np.array(plan.kinds) == RowKind.DRAFT)
            drafts.tokens[rows] = np.take(plan.token_ids, rows)
        return drafts

    def __bool__(self) -> bool:
        return bool((self.tokens != NO_DRAFT).any())

    def select(self, rows: Integers) -> "Drafts":
        """`rows` must hold all of a sample's, or none."""
        return Drafts(self.tokens[rows])

    def assumed(self) -> Integers:
        """A column (row, token) for each draft that a row takes to be part of its output."""
        pairs = [
            (row, token)
            for row, first in enumerate(self._first_rows().tolist())
            for token in self.tokens[first + 1 : row + 1].tolist()
        ]
        return np.array(pairs, np.int64).T.copy()

    def kept(self, sampled: Tensor) -> Tensor:
        """Whether each row followed only true tokens. This does not wait for the device."""
        tokens, firsts = upload(np.stack([self.tokens, self._first_rows()]), sampled.device)
        wrong = torch.logical_and(tokens != NO_DRAFT, tokens != sampled.roll(1)).cumsum(0)
        return wrong == wrong[firsts]

    def _first_rows(self) -> Integers:
        return np.maximum.accumulate(np.where(self.tokens == NO_DRAFT, np.arange(len(self.tokens)), 0))
