"""A mixture of experts in plain PyTorch, one expert at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from pdray.model.fp8 import Matrix
from pdray.model.kernels.torch_ops import silu_mul
from pdray.model.linear import linear


def run_experts(
    hidden: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    first_expert: int,
    product: Callable[[Tensor, Matrix], Tensor] = linear,
    activate: Callable[[Tensor], Tensor] = silu_mul,
) -> Tensor:
    """Sums, for each token of `hidden`, the weighted outputs of those of its experts that this rank holds.

    `expert_ids` and `weights` are [token, choice]. `gate_up` is [expert, gate rows then up rows, hidden] and
    `down` is [expert, hidden, inner]; both begin at `first_expert`. Any other id, such as -1, adds nothing.
    """
    ids, choices = (expert_ids.flatten() - first_expert).sort(stable=True)
    experts, counts = torch.unique_consecutive(ids, return_counts=True)
    shares = weights.flatten().float()
    total = torch.zeros_like(hidden, dtype=torch.float32)
    for expert, own in zip(experts.tolist(), torch.split(choices, counts.tolist()), strict=True):
        if 0 <= expert < len(gate_up):
            tokens = own // expert_ids.shape[1]
            outputs = product(activate(product(hidden[tokens], gate_up[expert])), down[expert])
            total.index_add_(0, tokens, outputs * shares[own, None])
    return total.to(hidden.dtype)
