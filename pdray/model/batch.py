"""A step's tokens in the form that the decoder takes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pdray.protocol.plan import StepPlan

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    """The rows' tokens, joined. Each tensor is on the device and has an entry for each token."""

    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    counts: Integers  # tokens in each row, on the host
    num_decodes: int  # these rows come first, and each has one token
    starts: Integers | None = None  # each row's first position, on the host; a graph cannot depend on them
    states: Tensor | None = None  # the recurrent state that each token advances, if the model has any

    @classmethod
    def from_table(cls, table: Tensor, counts: Integers, num_decodes: int, starts: Integers | None = None) -> "Batch":
        token_ids, positions, slots, *states = table.unbind()
        return cls(token_ids, positions, slots, counts, num_decodes, starts, *states)

    @classmethod
    def of_decodes(cls, table: Tensor) -> "Batch":
        return cls.from_table(table, np.ones(table.shape[1], np.int64), table.shape[1])


def token_table(plan: StepPlan) -> Integers:
    """A plan's token ids, positions, slots and any states as one array, so that they travel in one copy."""
    counts = np.array(plan.counts)
    first_tokens = counts.cumsum() - counts
    positions = np.arange(len(plan.token_ids)) + np.repeat(plan.starts - first_tokens, counts)
    by_row = [plan.slots, plan.states] if plan.states else [plan.slots]
    return np.vstack([plan.token_ids, positions, np.repeat(by_row, counts, axis=1)])


def padding_table(padding_slot: int, padding_state: int | None = None) -> Integers:
    """The table of one token that belongs to no request."""
    return np.array([0, 0, padding_slot, *([] if padding_state is None else [padding_state])])[:, None]
