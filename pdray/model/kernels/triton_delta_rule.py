"""The two forms of the gated delta rule in Triton: token by token, and in chunks of matrix products."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from pdray.model.batch import Batch
from pdray.model.kernels.triton_softmax import dot_size
from pdray.model.upload import upload

_BLOCK_VALUES = 32  # a state's columns are independent, so even one row's spread over the whole GPU
_CHUNK = 64


class RecurrentRule:
    """For a step's first tokens. Those that continue each other are taken in order, so it can run a prompt too."""

    def __init__(self, num_tokens: int) -> None:
        self._tokens = num_tokens

    def __call__(self, inputs: tuple[Tensor, ...], results: Tensor, where: tuple[object, ...], sizes: dict[str, int]):
        grid = self._tokens, sizes["HEADS"] * sizes["GROUP"], triton.cdiv(sizes["VALUE_DIM"], _BLOCK_VALUES)
        blocks = {"BLOCK_KEYS": dot_size(sizes["KEY_DIM"]), "BLOCK_VALUES": _BLOCK_VALUES}
        _recur[grid](*inputs, results, self._tokens, *where, **sizes, **blocks, num_warps=2)


class ChunkedRule:
    """For the prefill rows. All chunks are solved at once, which leaves only a few products to do in order."""

    def __init__(self, batch: Batch) -> None:
        ends = batch.counts.cumsum()
        rows = np.stack([ends - batch.counts, ends], 1)[batch.num_decodes :]
        chunks = [(first, end) for begin, end in rows.tolist() for first in range(begin, end, _CHUNK)]
        self._rows, self._chunks = (upload(np.array(each), batch.positions.device) for each in (rows, chunks))

    def __call__(self, inputs: tuple[Tensor, ...], results: Tensor, where: tuple[object, ...], sizes: dict[str, int]):
        heads = sizes["HEADS"] * sizes["GROUP"]
        erased, written = results.new_empty(len(results), heads, sizes["KEY_DIM"]), results.new_empty(results.shape)
        tiling = {"CHUNK": _CHUNK, "BLOCK_KEYS": dot_size(sizes["KEY_DIM"]), "num_stages": 1}
        _solve_chunks[(len(self._chunks), heads)](
            *inputs,
            erased,
            written,
            self._chunks,
            **sizes,
            **tiling,
            BLOCK_VALUES=dot_size(sizes["VALUE_DIM"]),
            LEVELS=_CHUNK.bit_length() - 1,
            PRECISION="ieee" if results.itemsize == 4 else "tf32",
        )
        _scan_chunks[(len(self._rows), heads, triton.cdiv(sizes["VALUE_DIM"], _BLOCK_VALUES))](
            *inputs, erased, written, results, self._rows, *where, **sizes, **tiling, BLOCK_VALUES=_BLOCK_VALUES
        )


@triton.jit
def follows(positions, states, token, num_tokens, position, state):
    """Whether the step has that token, at that position of that state's sequence."""
    inside = (token >= 0) & (token < num_tokens)
    return inside & (tl.load(positions + token, inside, 0) == position) & (tl.load(states + token, inside, 0) == state)


@triton.jit
def _gates(ba, log_rates, dt_bias, tokens, real, VALUE_HEADS: tl.constexpr):
    """The log of each token's decay, and its beta. Both are 0 for a token that is not real."""
    head = tl.program_id(1)
    b = ba + tokens * (2 * VALUE_HEADS) + head
    a = tl.load(b + VALUE_HEADS, real, 0.0).to(tl.float32) + tl.load(dt_bias + head)
    softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
    log_decay = -tl.exp(tl.load(log_rates + head)) * softplus
    return tl.where(real, log_decay, 0.0), tl.where(real, tl.sigmoid(tl.load(b, real, 0.0).to(tl.float32)), 0.0)


@triton.jit
def _qkv(qkv, tokens, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr):
    """Where those of this program's value head begin."""
    head, start = tl.program_id(1), qkv + tokens * (HEADS * (2 * KEY_DIM + GROUP * VALUE_DIM))
    q = start + head // GROUP * KEY_DIM
    return q, q + HEADS * KEY_DIM, start + 2 * HEADS * KEY_DIM + head * VALUE_DIM


@triton.jit
def _matrix(state, head_stride, keys, values, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr):
    """This program's cells of a state, and which of them exist."""
    head = tl.program_id(1)
    cells = state + head // GROUP * head_stride + (head % GROUP * KEY_DIM + keys[:, None]) * VALUE_DIM + values[None, :]
    return cells, (keys < KEY_DIM)[:, None] & (values < VALUE_DIM)[None, :]


@triton.jit
def _decays_between(so_far, CHUNK: tl.constexpr):
    """From each token of a chunk (a column) to itself and to each later one (a row)."""
    order = tl.arange(0, CHUNK)
    return tl.exp(tl.where(order[:, None] >= order[None, :], so_far[:, None] - so_far[None, :], float("-inf")))


@triton.jit(do_not_specialize=["num_tokens", "positions", "states"])
def _recur(
    qkv,
    ba,
    log_rates,
    dt_bias,
    results,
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
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
):
    """The programs of a sequence's first token do the work of all its tokens."""
    token = tl.program_id(0).to(tl.int64)
    position, state = tl.load(positions + token), tl.load(states + token)
    if follows(positions, states, token - 1, num_tokens, position - 1, state):
        return
    keys, values = tl.arange(0, BLOCK_KEYS), tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    cells, real = _matrix(pool + state * state_stride, head_stride, keys, values, GROUP, KEY_DIM, VALUE_DIM)
    matrix = tl.where(position > 0, tl.load(cells, real, 0.0), 0.0)
    while follows(positions, states, token, num_tokens, position, state):
        q, k, v = _qkv(qkv, token, HEADS, GROUP, KEY_DIM, VALUE_DIM)
        query = tl.load(q + keys, keys < KEY_DIM, 0.0).to(tl.float32)[:, None]
        key = tl.load(k + keys, keys < KEY_DIM, 0.0).to(tl.float32)[:, None]
        value = tl.load(v + values, values < VALUE_DIM, 0.0).to(tl.float32)
        log_decay, beta = _gates(ba, log_rates, dt_bias, token, token >= 0, HEADS * GROUP)
        matrix *= tl.exp(log_decay)
        matrix += key * (beta * (value - tl.sum(key * matrix, 0)))[None, :]
        target = results + (token * (HEADS * GROUP) + tl.program_id(1)) * VALUE_DIM + values
        tl.store(target, tl.sum(query * matrix, 0), values < VALUE_DIM)
        token += 1
        position += 1
    tl.store(cells, matrix, real)


@triton.jit
def _solve_chunks(
    qkv,
    ba,
    log_rates,
    dt_bias,
    erased,
    written,
    chunks,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Given the state S before its chunk, a token adds the outer product of its key and `written - erased @ S`."""
    order, keys, values = tl.arange(0, CHUNK), tl.arange(0, BLOCK_KEYS)[None, :], tl.arange(0, BLOCK_VALUES)[None, :]
    tokens = tl.load(chunks + 2 * tl.program_id(0)) + order
    real = tokens < tl.load(chunks + 2 * tl.program_id(0) + 1)
    real_keys, real_values = real[:, None] & (keys < KEY_DIM), real[:, None] & (values < VALUE_DIM)
    _, k, v = _qkv(qkv, tokens[:, None], HEADS, GROUP, KEY_DIM, VALUE_DIM)
    key = tl.load(k + keys, real_keys, 0.0)
    log_decays, beta = _gates(ba, log_rates, dt_bias, tokens, real, HEADS * GROUP)
    so_far = tl.cumsum(log_decays, 0)
    system = beta[:, None] * _decays_between(so_far, CHUNK) * tl.dot(key, tl.trans(key), input_precision="ieee")

    # The inverse of a triangle with a unit diagonal, from those of its diagonal blocks, which double in size.
    apart = order[:, None] ^ order[None, :]
    inverse = (apart == 0).to(tl.float32)
    for level in range(LEVELS):
        corners = tl.dot(tl.where(apart >> level == 1, system, 0.0), inverse, input_precision=PRECISION)
        inverse -= tl.dot(inverse, corners, input_precision=PRECISION)

    rows = (tokens * (HEADS * GROUP) + tl.program_id(1))[:, None]
    of_keys = (inverse * (beta * tl.exp(so_far))[None, :]).to(key.dtype)
    tl.store(erased + rows * KEY_DIM + keys, tl.dot(of_keys, key, input_precision="ieee"), real_keys)
    of_values, value = (inverse * beta[None, :]).to(key.dtype), tl.load(v + values, real_values, 0.0)
    tl.store(written + rows * VALUE_DIM + values, tl.dot(of_values, value, input_precision="ieee"), real_values)


@triton.jit(do_not_specialize=["positions", "states"])
def _scan_chunks(
    qkv,
    ba,
    log_rates,
    dt_bias,
    erased,
    written,
    results,
    bounds,
    positions,
    states,
    pool,
    state_stride,
    head_stride,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
):
    """Carries some columns of one row's state through its chunks."""
    begin, end = tl.load(bounds + 2 * tl.program_id(0)), tl.load(bounds + 2 * tl.program_id(0) + 1)
    keys, values = tl.arange(0, BLOCK_KEYS), tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    state = pool + tl.load(states + begin) * state_stride
    cells, real_cells = _matrix(state, head_stride, keys, values, GROUP, KEY_DIM, VALUE_DIM)
    matrix = tl.where(tl.load(positions + begin) > 0, tl.load(cells, real_cells, 0.0), 0.0)
    for first in range(begin, end, CHUNK):
        tokens = first + tl.arange(0, CHUNK).to(tl.int64)
        real, rows = tokens < end, (tokens * (HEADS * GROUP) + tl.program_id(1))[:, None]
        real_keys, real_values = (
            real[:, None] & (keys < KEY_DIM)[None, :],
            real[:, None] & (values < VALUE_DIM)[None, :],
        )
        q, k, _ = _qkv(qkv, tokens[:, None], HEADS, GROUP, KEY_DIM, VALUE_DIM)
        query, key = tl.load(q + keys[None, :], real_keys, 0.0), tl.load(k + keys[None, :], real_keys, 0.0)
        log_decays, _beta = _gates(ba, log_rates, dt_bias, tokens, real, HEADS * GROUP)
        so_far, total, before = tl.cumsum(log_decays, 0), tl.sum(log_decays), matrix.to(key.dtype)

        added = tl.load(written + rows * VALUE_DIM + values[None, :], real_values, 0.0).to(tl.float32)
        added -= tl.dot(
            tl.load(erased + rows * KEY_DIM + keys[None, :], real_keys, 0.0), before, input_precision="ieee"
        )
        scores = _decays_between(so_far, CHUNK) * tl.dot(query, tl.trans(key), input_precision="ieee")
        result = tl.exp(so_far)[:, None] * tl.dot(query, before, input_precision="ieee")
        result = tl.dot(scores.to(key.dtype), added.to(key.dtype), result, input_precision="ieee")
        tl.store(results + rows * VALUE_DIM + values[None, :], result, real_values)
        remaining = (added * tl.exp(total - so_far)[:, None]).to(key.dtype)
        matrix = tl.dot(tl.trans(key), remaining, matrix * tl.exp(total), input_precision="ieee")
    tl.store(cells, matrix, real_cells)
