"""The gated delta rule in PyTorch, in its chunked form. Rows of one length are computed together."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pdray.model.batch import Batch
from pdray.model.kernels.interface import DeltaWeights
from pdray.protocol.layers import DeltaNet

_CHUNK = 64


class TorchDeltaRule:
    """One step of every delta layer. A row that starts at position 0 ignores what its state holds.

    A key head's cells are a matrix [key, value] for each of its value heads, and then a ring of the convolution's
    latest inputs [position modulo their number, that head's q, k and v channels].
    """

    def __init__(self, batch: Batch, spec: DeltaNet, pool: Tensor) -> None:
        assert batch.states is not None
        self._spec, self._pool = spec, pool
        bounds = run_bounds(batch)
        lengths = bounds.diff()
        self._groups = []
        for length in set(lengths.tolist()):
            firsts = bounds[:-1][lengths == length]
            tokens = firsts[:, None] + torch.arange(length, device=firsts.device)
            self._groups.append((tokens, batch.positions[firsts], batch.states[firsts]))

    def __call__(self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, layer: int) -> Tensor:
        spec, heads = self._spec, self._pool.shape[1]
        values = spec.group_size * spec.value_dim
        sizes = [spec.key_dim, spec.key_dim, values]
        channels, gates = torch.split(qkvz.float(), [heads * sum(sizes), heads * values], 1)
        inputs, taps = (_by_head(each, heads, sizes) for each in (channels, weights.taps[:, 0].T.float()))
        b, a = ba.float().view(len(ba), 2, heads, -1).unbind(1)
        log_decays = -weights.log_rates.exp().view(heads, -1) * F.softplus(a + weights.dt_bias.view(heads, -1))

        outputs = gates.new_empty(len(gates), heads, spec.group_size, spec.value_dim)
        for tokens, starts, states in self._groups:
            cells = self._pool[states, :, layer]
            matrices = torch.unflatten(cells[..., : spec.key_dim * values], 2, (-1, spec.key_dim, spec.value_dim))
            ring = torch.unflatten(cells[..., spec.key_dim * values :], 2, (spec.conv_width - 1, -1)).transpose(1, 2)
            matrices.masked_fill_((starts == 0).view(-1, 1, 1, 1, 1), 0)
            q, k, v = torch.split(_convolve(inputs[tokens], taps, ring, starts), sizes, 3)
            q, k = (_unit(each)[:, :, :, None] for each in (q, k))
            rows = q / spec.key_dim**0.5, k, torch.unflatten(v, 3, (spec.group_size, -1))
            by_token = *rows, b[tokens].sigmoid()[..., None], log_decays[tokens][..., None]
            chunks = zip(*(torch.split(each.movedim(1, 3), _CHUNK, 3) for each in by_token), strict=True)
            outputs[tokens] = torch.cat([_advance(matrices, *chunk) for chunk in chunks], 3).movedim(3, 1)
            self._pool[states, :, layer] = cells
        normed = F.rms_norm(outputs, (spec.value_dim,), weights.norm.float(), weights.eps)
        return (normed.flatten(1) * F.silu(gates)).to(qkvz.dtype)


def run_bounds(batch: Batch) -> Tensor:
    """Where each sequence's tokens begin, and where the last end. A graph's batch does not say which form a row."""
    assert batch.states is not None
    follows = (batch.states.diff() == 0) & (batch.positions.diff() == 1)
    return F.pad(~follows, (1, 1), value=True).nonzero()[:, 0]


def _by_head(channels: Tensor, heads: int, sizes: list[int]) -> Tensor:
    """From [row, Q | K | V] to [row, key head, q | k | v]."""
    parts = torch.split(channels, [heads * size for size in sizes], 1)
    return torch.cat([torch.unflatten(part, 1, (heads, -1)) for part in parts], 2)


def _convolve(inputs: Tensor, taps: Tensor, ring: Tensor, starts: Tensor) -> Tensor:
    """`inputs` and `ring` are [row, token, key head, channel]. The ring is brought up to date."""
    (num_rows, length, *_), kept = inputs.shape, ring.shape[1]
    rows = torch.arange(num_rows, device=ring.device)[:, None]
    positions = starts[:, None] + torch.arange(-kept, 0, device=ring.device)
    joined = torch.cat([ring[rows, positions % kept], inputs], 1)
    ring[rows, (positions + length) % kept] = joined[:, length:]
    joined[:, :kept].masked_fill_((positions < 0)[..., None, None], 0)
    return F.silu(torch.stack([joined[:, tap : tap + length] * taps[tap] for tap in range(kept + 1)]).sum(0))


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decays: Tensor) -> Tensor:
    """For each token in turn: `state *= decay; state += outer(k, beta * (v - k @ state)); output = q @ state`.

    The last two axes are [token, dimension]. What the tokens write depends on what earlier ones wrote, which
    makes a triangular system.
    """
    so_far = log_decays.cumsum(-2)
    between = (so_far - so_far.mT).tril().exp().tril()
    wanted = beta * (v - so_far.exp() * (k @ state))
    written = torch.linalg.solve_triangular(beta * between * (k @ k.mT), wanted, upper=False, unitriangular=True)
    outputs: Tensor = so_far.exp() * (q @ state) + (between * (q @ k.mT)) @ written
    total = so_far[..., -1:, :]
    state.mul_(total.exp()).add_((k * (total - so_far).exp()).mT @ written)
    return outputs
