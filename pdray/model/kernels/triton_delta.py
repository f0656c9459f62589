"""The gated delta rule in Triton: a convolution, the rule itself, and a gated norm."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdray.model.batch import Batch
from pdray.model.kernels.interface import DeltaWeights
from pdray.model.kernels.triton_delta_rule import ChunkedRule, RecurrentRule, follows
from pdray.protocol.layers import DeltaNet

_BLOCK_TOKENS = 16


class TritonDeltaRule:
    """Decode rows take the recurrent form, whose launches depend only on their number, so a graph can hold them.

    If `invariant`, so do prefill rows, as the chunked form rounds otherwise.
    """

    def __init__(self, batch: Batch, spec: DeltaNet, pool: Tensor, *, invariant: bool = False) -> None:
        self._batch, self._spec, self._pool = batch, spec, pool
        self._rules: list[RecurrentRule | ChunkedRule] = []
        recurrent_tokens = len(batch.positions) if invariant else batch.num_decodes
        if recurrent_tokens:
            self._rules.append(RecurrentRule(recurrent_tokens))
        if recurrent_tokens < len(batch.positions):
            self._rules.append(ChunkedRule(batch))

    def __call__(self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, layer: int) -> Tensor:
        spec, tokens, heads = self._spec, len(qkvz), self._pool.shape[1]
        values = heads * spec.group_size * spec.value_dim
        sizes = {"HEADS": heads, "GROUP": spec.group_size, "KEY_DIM": spec.key_dim, "VALUE_DIM": spec.value_dim}
        block = triton.next_power_of_2(max(spec.key_dim, spec.value_dim))
        tiling = {"WIDTH": spec.conv_width, "BLOCK_TOKENS": _BLOCK_TOKENS, "BLOCK": block}
        grid = triton.cdiv(tokens, _BLOCK_TOKENS), heads, 2 + spec.group_size
        cells = self._pool[:, :, layer]
        where = self._batch.positions, self._batch.states, cells, *cells.stride()[:2]

        qkv, results = qkvz.new_empty(tokens, qkvz.shape[1] - values), qkvz.new_empty(tokens, values)
        _convolve[grid](qkvz, weights.taps, qkv, tokens, *where, **sizes, **tiling)
        for rule in self._rules:
            rule((qkv, ba, weights.log_rates, weights.dt_bias), results, where, sizes)
        outputs = torch.empty_like(results)
        _finish_delta[grid](qkvz, results, weights.norm, outputs, weights.eps, tokens, *where, **sizes, **tiling)
        return outputs


@triton.jit
def _channels(HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr):
    """A program has a key head's q, its k or one of its v: their start in a token and in the ring, and their size."""
    head, part = tl.program_id(1), tl.program_id(2)
    is_value = part >= 2
    value_start = 2 * HEADS * KEY_DIM + (head * GROUP + part - 2) * VALUE_DIM
    in_token = tl.where(is_value, value_start, (part * HEADS + head) * KEY_DIM)
    in_ring = tl.where(is_value, 2 * KEY_DIM + (part - 2) * VALUE_DIM, part * KEY_DIM)
    return in_token, GROUP * KEY_DIM * VALUE_DIM + in_ring, tl.where(is_value, VALUE_DIM, KEY_DIM)


# Positions and states are rows of one table, so their alignment varies with the batch and must not recompile.
@triton.jit(do_not_specialize=["num_tokens", "positions", "states"])
def _convolve(
    qkvz,
    taps,
    qkv,
    num_tokens,
    positions,
    states,
    pool,
    state_stride,
    head_stride,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Also applies SiLU, and scales q and k."""
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    TOKEN_SIZE: tl.constexpr = HEADS * (CHANNELS + GROUP * VALUE_DIM)
    in_token, in_ring, size = _channels(HEADS, GROUP, KEY_DIM, VALUE_DIM)
    tokens = (tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    dims = tl.arange(0, BLOCK)[None, :]
    real = (tokens < num_tokens) & (dims < size)
    position, state = (
        tl.load(positions + tokens, tokens < num_tokens, 0),
        tl.load(states + tokens, tokens < num_tokens, 0),
    )
    ring = pool + state * state_stride + tl.program_id(1) * head_stride + in_ring + dims

    total = tl.zeros((BLOCK_TOKENS, BLOCK), tl.float32)
    for back in tl.static_range(WIDTH):
        in_step = follows(positions, states, tokens - back, num_tokens, position - back, state)
        inputs = tl.load(qkvz + (tokens - back) * TOKEN_SIZE + in_token + dims, real & in_step, 0.0).to(tl.float32)
        if back > 0:
            inputs += tl.load(
                ring + (position - back) % (WIDTH - 1) * CHANNELS, real & ~in_step & (position >= back), 0.0
            )
        total += inputs * tl.load(taps + (in_token + dims) * WIDTH + WIDTH - 1 - back, dims < size, 0.0).to(tl.float32)
    total *= tl.sigmoid(total)
    if tl.program_id(2) < 2:
        total *= tl.rsqrt(
            (tl.sum(total * total, 1, keep_dims=True) + 1e-6) * tl.where(tl.program_id(2) == 0, KEY_DIM, 1)
        )
    tl.store(qkv + tokens * (HEADS * CHANNELS) + in_token + dims, total, real)


@triton.jit(do_not_specialize=["num_tokens", "positions", "states"])
def _finish_delta(
    qkvz,
    results,
    norm,
    outputs,
    eps,
    num_tokens,
    positions,
    states,
    pool,
    state_stride,
    head_stride,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Applies the gated norm. It also keeps each row's last inputs, as no program of the convolution reads them now."""
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    VALUES: tl.constexpr = HEADS * GROUP * VALUE_DIM
    in_token, in_ring, size = _channels(HEADS, GROUP, KEY_DIM, VALUE_DIM)
    tokens = (tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    dims = tl.arange(0, BLOCK)[None, :]
    real = (tokens < num_tokens) & (dims < size)
    position, state = (
        tl.load(positions + tokens, tokens < num_tokens, 0),
        tl.load(states + tokens, tokens < num_tokens, 0),
    )
    inputs = qkvz + tokens * (HEADS * CHANNELS + VALUES) + in_token + dims

    kept = real & ~follows(positions, states, tokens + WIDTH - 1, num_tokens, position + WIDTH - 1, state)
    ring = pool + state * state_stride + tl.program_id(1) * head_stride + in_ring + dims
    tl.store(ring + position % (WIDTH - 1) * CHANNELS, tl.load(inputs, kept, 0.0).to(tl.float32), kept)
    if tl.program_id(2) >= 2:
        cells = tokens * VALUES + in_token - 2 * HEADS * KEY_DIM + dims
        values, gates = (
            tl.load(results + cells, real, 0.0).to(tl.float32),
            tl.load(inputs + VALUES, real, 0.0).to(tl.float32),
        )
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / VALUE_DIM + eps)
        values *= tl.load(norm + dims, dims < size, 0.0).to(tl.float32)
        tl.store(outputs + cells, values * gates * tl.sigmoid(gates), real)
