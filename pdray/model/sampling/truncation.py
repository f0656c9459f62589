"""Top-k and top-p, as the lowest score that each row keeps."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def lowest_kept(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Each row's maximum must be 0. The limits and the result are [row, 1]. Tokens that tie stay together."""
    if not scores.is_cpu:
        from pdray.model.kernels.triton_truncation import search_lowest_kept  # torch for CPUs comes without Triton

        return search_lowest_kept(scores, top_k, top_p)
    rows = zip(scores.numpy(), top_k.flatten().tolist(), top_p.flatten().tolist(), strict=True)
    return scores.new_tensor([_lowest_in_row(*row) for row in rows])[:, None]


def _lowest_in_row(scores: NDArray[np.float32], top_k: int, top_p: float) -> float:
    if np.isnan(scores.max()):
        return np.nan
    if top_k < len(scores):
        scores = scores[scores >= np.partition(scores, -top_k)[-top_k]]
    if top_p == 1:
        return float(scores.min())
    mass = _weights(scores).sum(dtype=np.float64)
    # All the tokens below this weigh less together than top-p cuts off, so they need no sorting.
    negligible = np.float32(np.log((1 - top_p) * mass / (2 * len(scores))))
    ranked = -np.sort(-scores[scores >= negligible])
    reached = _weights(ranked).cumsum(dtype=np.float64).astype(np.float32)
    return float(ranked[reached[:-1].searchsorted(np.float32(top_p) * np.float32(mass))])


def _weights(scores: NDArray[np.float32]) -> NDArray[np.float32]:
    return torch.from_numpy(scores).exp().numpy()  # rounded as the sampler's own are
