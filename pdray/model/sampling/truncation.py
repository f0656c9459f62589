"""Top-k and top-p, as the lowest score that each row keeps."""

import numpy as np
import torch
from torch import Tensor


def lowest_kept(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Each row's maximum must be 0. The limits and the result are [row, 1]. Tokens that tie stay together."""
    ranked = _sort_descending(scores)
    kth = ranked.gather(1, top_k - 1)
    mass = ranked.exp().masked_fill_(ranked < kth, 0).cumsum_(1)
    last = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
    # The sum stops growing before the tail ends, so a top-p of 1 would cut that off.
    return torch.where(top_p < 1, ranked.gather(1, last).maximum(kth), kth)


def _sort_descending(scores: Tensor) -> Tensor:
    if scores.is_cpu:  # NumPy's sort is vectorised and carries no indices: many times faster than torch's
        return torch.from_numpy(np.sort(scores.neg().numpy())).neg_()
    return scores.sort(descending=True).values
