"""The steps between the kernels whose rounding, or order among ties, torch lets depend on the other rows."""

import torch
from torch import Tensor

from pdray.model.config import RunnerConfig

_WIDEST_SORTED = 1024  # a vocabulary is too wide to sort


class Arithmetic:
    """torch's own operations, which are the fastest."""

    def sum(self, values: Tensor, axis: int) -> Tensor:
        return values.sum(axis)

    def log_softmax(self, rows: Tensor) -> Tensor:
        return rows.log_softmax(1, dtype=torch.float32)

    def top(self, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each row's greatest values, from the first down, and their columns."""
        return rows.topk(count)

    def sigmoid_(self, values: Tensor) -> Tensor:
        return values.sigmoid_()

    def add_product_(self, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return total.addcmul_(left, right)


class InvariantArithmetic(Arithmetic):
    """Built from operations that treat each element alike, wherever it lies.

    torch splits a sum by its shape and its threads. On a CPU, its sigmoid and its multiply-add have other code for
    the elements that do not fill a vector, which its exponential, logarithm, sine and cosine do not.
    """

    def sum(self, values: Tensor, axis: int) -> Tensor:
        return sum_by_halves(values, axis)

    def log_softmax(self, rows: Tensor) -> Tensor:
        shifted = rows.float() - rows.amax(1, keepdim=True)
        return shifted.sub_(self.sum(shifted.exp(), 1).log_()[:, None])

    def top(self, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Of equal values, the leftmost comes first."""
        if count == 0 or rows.shape[1] <= _WIDEST_SORTED:
            columns = rows[:, : None if count else 0].argsort(dim=1, descending=True, stable=True)[:, :count]
        else:
            bits = rows.float().view(torch.int32)
            ranks = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long()  # in the order of the values
            columns = ranks.mul_(1 << 32).sub_(torch.arange(rows.shape[1], device=rows.device)).topk(count).indices
        return rows.gather(1, columns), columns.contiguous()

    def sigmoid_(self, values: Tensor) -> Tensor:
        return values.copy_(values.float().neg_().exp_().add_(1).reciprocal_())

    def add_product_(self, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return total.add_(left * right)


def sum_by_halves(values: Tensor, axis: int) -> Tensor:
    """Adds the second half of an axis to the first, until one entry is left. Only its length decides the order."""
    values = values.movedim(axis, 0)
    while (length := len(values)) > 1:
        half = length // 2
        total = values[:half] + values[half : 2 * half]
        if length % 2:
            total[0].add_(values[-1])
        values = total
    return values[0]


FASTEST, INVARIANT = Arithmetic(), InvariantArithmetic()


def arithmetic_for(config: RunnerConfig) -> Arithmetic:
    return INVARIANT if config.deterministic else FASTEST
