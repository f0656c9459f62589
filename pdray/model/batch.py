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

    @classmethod
    def from_table(cls, table: Tensor, counts: Integers, num_decodes: int, starts: Integers | None = None) -> "Batch":
        token_ids, positions, slots = table.unbind()
        return cls(token_ids, positions, slots, counts, num_decodes, starts)

    @classmethod
    def of_decodes(cls, table: Tensor) -> "Batch":
        return cls.from_table(table, np.ones(table.shape[1], np.int64), table.shape[1])


def token_table(plan: StepPlan) -> Integers:
    """A plan's token ids, positions and slots as one array, so that they travel in one copy."""
    counts = np.array(plan.counts)
    first_tokens = counts.cumsum() - counts
    positions = np.arange(len(plan.token_ids)) + np.repeat(plan.starts - first_tokens, counts)
    return np.stack([np.array(plan.token_ids), positions, np.repeat(plan.slots, counts)])


def padding_table(padding_slot: int) -> Integers:
    """The table of one token that belongs to no request."""
    return np.array([[0], [0], [padding_slot]])
