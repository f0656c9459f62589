"""Top-k and top-p by sorting, and rows on which to compare other ways with that."""

import math

import torch
from torch import Tensor


def by_sorting(scores: Tensor, top_k: Tensor, top_p: Tensor) -> list[list[float]]:
    ranked = scores.sort(descending=True).values
    kth = ranked.gather(1, top_k - 1)
    mass = ranked.exp().masked_fill_(ranked < kth, 0).cumsum(1)
    last = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
    return torch.where(top_p < 1, ranked.gather(1, last), kth).tolist()


def hard_rows(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Scores, top-k and top-p: flat and peaked rows, ties, banned tokens, and limits at their extremes."""
    normal = torch.randn(size, generator=torch.Generator().manual_seed(0))
    tied, banned = (3 * normal).round(), normal.masked_fill(normal < 1, -math.inf)
    rows = [
        (normal, size, 0.9),
        (6 * normal, size, 0.95),
        (normal, 1, 1.0),
        (normal, 40, 0.7),
        (normal, size, 1.0),
        (normal, size, 0.0),
        (tied, 20, 0.99),
        (banned, size - 1, 1.0),
        (banned, size - 1, 0.5),
        (torch.zeros(size), 7, 0.5),
    ]
    scores, top_k, top_p = zip(*rows, strict=True)
    stacked = torch.stack(scores)
    return stacked - stacked.amax(1, keepdim=True), torch.tensor(top_k)[:, None], torch.tensor(top_p)[:, None]
