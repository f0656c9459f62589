"""The C++ kernels against their PyTorch twins in float64: as built for this CPU, and for plainer ones."""

import contextlib
import itertools
import math
import platform

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pdray.model.backend import native_kernels, torch_kernels
from pdray.model.batch import Batch, token_table
from pdray.model.kernels import native_fp8, native_library
from pdray.model.kernels.interface import HeadNorm, TokenPlacement
from pdray.model.kernels.native_attention import cut
from pdray.model.kv_cache import KVCache
from pdray.model.linear import linear, linear_to_float32
from pdray.protocol.geometry import PoolGeometry, pages_for
from pdray.protocol.layers import DeltaNet
from pdray.protocol.plan import PageGrant, StepPlan
from tests.model import fp8_matrices
from tests.model.delta import against_twin
from tests.model.driver import leading_ones, model_spec, runner_config

NATIVE, TWINS = native_kernels(), torch_kernels()
ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="builds for x86")
BUILDS = [
    pytest.param(None, id="this CPU"),
    pytest.param(["c++", "-march=haswell"], id="8 lanes", marks=ON_X86),
    # Like ARM, this has fused multiply-adds. So do the twins, whose rounding is the standard.
    pytest.param(["c++", "-mfma", "-U__AVX__"], id="4 lanes", marks=[ON_X86, pytest.mark.long]),
]


@pytest.fixture(scope="module", params=BUILDS)
def build(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param:
            for dtype, table in native_library.load(native_library.build(request.param)).items():
                patch.setitem(native_library.tables(), dtype, table)
        yield


@contextlib.contextmanager
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def dtype(request, build):
    torch.manual_seed(0)
    return request.param


def randn(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape).to(dtype)


def assert_as_exact(actual, twin, exact) -> None:
    """Two equally good orders of rounding differ by a few percent on samples of this size."""
    assert (actual.shape, actual.dtype) == (twin.shape, twin.dtype)
    assert (actual - exact).norm() <= 1.1 * (twin - exact).norm()


@pytest.mark.parametrize(("size", "offset"), [(7, 0), (576, 0), (577, 1), (4100, 0)])
def test_add_rms_norm(dtype, size, offset):
    update, residual, weight = randn(dtype, 200, size), randn(dtype, 200, size), randn(dtype, size)
    residual[::2, 3] *= 10_000
    normed, total = NATIVE.add_rms_norm(update, residual, weight, 0.1, offset)
    twin, twin_total = TWINS.add_rms_norm(update, residual, weight, 0.1, offset)
    assert torch.equal(total, twin_total)
    assert_as_exact(normed, twin, F.rms_norm(total.double(), [size], weight.double() + offset, 0.1))


def every_value(dtype: torch.dtype) -> torch.Tensor:
    return torch.arange(1 << 16).to(torch.int16).view(dtype).view(-1, 64)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_every_half_precision_value_is_read_and_rounded_as_torch_does(build, half):
    values = every_value(half)
    for others in torch.zeros_like(values), values.roll(1), values.roll(5000), values.roll(32769):
        _, total = NATIVE.add_rms_norm(values, others, values[0], 0.1)
        torch.testing.assert_close(total, values + others, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [5, 2500])
def test_silu_mul(dtype, size):
    gate_up = 4 * randn(dtype, 200, 2 * size)
    assert_as_exact(NATIVE.silu_mul(gate_up), TWINS.silu_mul(gate_up), TWINS.silu_mul(gate_up.double()))


def test_silu_mul_of_extremes(dtype):
    gates = torch.tensor([0, 87, 88.5, 200, 60_000, math.inf, math.nan], dtype=dtype)
    gate_up = F.pad(torch.stack([gates, -gates]), (0, len(gates)), value=1)
    torch.testing.assert_close(NATIVE.silu_mul(gate_up), TWINS.silu_mul(gate_up), equal_nan=True)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "rotary"), [(4, 4, 128, 128), (9, 3, 20, 20), (4, 2, 64, 6)])
def test_rotate_and_store(dtype, heads, kv_heads, head_dim, rotary, normed):
    qkv, norms = randn(dtype, 40, heads + 2 * kv_heads, head_dim), randn(dtype, 2, head_dim)
    angles, cells = randn(dtype, 40, 1, rotary), torch.randperm(64)[:40]
    pool = randn(dtype, 4, kv_heads, 3, 2, 16, head_dim)

    def run(kernels, precision):
        own_pool = pool.to(precision, copy=True)
        norm = HeadNorm(*norms.to(precision), 0.1) if normed else None
        placement = TokenPlacement(angles.cos().to(precision), angles.sin().to(precision), cells // 16, cells % 16)
        return kernels.rotate_and_store(qkv.to(precision, copy=True), norm, placement, own_pool[:, :, 1]), own_pool

    for results in zip(run(NATIVE, dtype), run(TWINS, dtype), run(TWINS, torch.float64), strict=True):
        assert_as_exact(*results)


@pytest.mark.parametrize(("group", "key_dim", "value_dim", "width"), [(1, 128, 128, 4), (3, 10, 70, 2)])
def test_delta_rule(dtype, group, key_dim, value_dim, width):
    spec = DeltaNet(num_key_heads=2, num_value_heads=2 * group, key_dim=key_dim, value_dim=value_dim, conv_width=width)
    rows = [(9, 1), (0, 1), (1, 1), (1, 2), (0, 150), (40, 17)]
    with two_threads():
        (outputs, states), expected = against_twin(NATIVE, spec, rows, str(dtype).removeprefix("torch."))
    torch.testing.assert_close(outputs, expected[0], atol=1e-4, rtol=max(1e-4, torch.finfo(dtype).eps))
    torch.testing.assert_close(states, expected[1], atol=1e-5, rtol=1e-4)


def test_tensors_with_gaps_are_refused():
    with pytest.raises(ValueError, match="contiguous"):
        NATIVE.silu_mul(torch.zeros(4, 16)[:, :8])


def scene(dtype, heads, kv_heads, head_dim, rows) -> tuple[Batch, KVCache]:
    """A row is (start, count), and then perhaps an earlier row and how many leading pages it takes from that."""
    spec = model_spec(num_heads=heads, num_kv_heads=kv_heads, head_dim=head_dim, context_length=32_768)
    config = runner_config(spec, dtype=str(dtype).removeprefix("torch."), max_sequences=len(rows))
    starts, counts = [row[0] for row in rows], [row[1] for row in rows]
    num_pages = sum(pages_for(start + count) for start, count, *_ in rows)
    cache = KVCache(config, PoolGeometry(num_pages, 0, 0))
    slots = list(reversed(range(len(rows))))
    free, pages = iter(torch.randperm(num_pages).tolist()), []
    for start, count, *sharing in rows:
        shared = pages[sharing[0]][: sharing[1]] if sharing else []
        pages.append([*shared, *itertools.islice(free, pages_for(start + count) - len(shared))])
    cache.grant([PageGrant(slot, 0, own) for slot, own in zip(slots, pages, strict=True)])
    table = token_table(StepPlan(slots=slots, starts=starts, counts=counts, token_ids=[0] * sum(counts)))
    return Batch.from_table(torch.from_numpy(table), np.array(counts), leading_ones(counts)), cache


def assert_attention_is_exact(dtype, heads, kv_heads, head_dim, rows, kernels=NATIVE):
    """The native kernel finds NaN in every cell outside the rows' contexts."""
    batch, cache = scene(dtype, heads, kv_heads, head_dim, rows)
    plan_twin = TWINS.plan_attention(batch, cache)
    cache.pool.normal_()
    queries = 2 * randn(dtype, len(batch.positions), heads, head_dim)
    twin = plan_twin(queries, 1)

    exact, unused = [], torch.ones(len(cache.pool), 16, dtype=torch.bool)
    for tokens in torch.arange(len(queries)).split(batch.counts.tolist()):
        context = torch.arange(batch.positions[tokens[-1]] + 1)
        cells = cache.page_table[batch.slots[tokens[0]], context // 16], context % 16
        unused[cells] = False
        keys, values = cache.layers[1][cells[0], :, :, cells[1]].double().permute(2, 1, 0, 3)
        own, seen = queries[tokens].double().transpose(0, 1), context <= batch.positions[tokens, None]
        exact.append(F.scaled_dot_product_attention(own, keys, values, seen, enable_gqa=True).transpose(0, 1))
    cache.pool.masked_fill_(unused[:, None, None, None, :, None], math.nan)
    with two_threads():
        actual = kernels.plan_attention(batch, cache)(queries, 1)
    assert_as_exact(actual, twin, torch.cat(exact))


SHAPES = [(3, 1, 64), (6, 2, 22), (20, 1, 8)]
SHAPES += [pytest.param(shape, marks=pytest.mark.long) for shape in [(9, 3, 64), (4, 1, 128), (2, 2, 80)]]
GROUPS = [
    (1200, 1),
    *[(1200 + row, 1, 0, 70) for row in range(11)],
    (1300, 1, 1, 75),  # a fork within the group
    (90, 1, 0, 5),
    (40, 1, 0, 2),
    (96, 1),
    (96, 1, 15, 6),
    (70, 1, 15, 5),  # its last page is one that the others have filled
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    "rows",
    [
        [(0, 1), (14, 1), (15, 1), (16, 1), (63, 1), (500, 1), (1024, 1)],
        [(130, 1), (0, 70), (127, 45), (63, 2), (0, 3), (5, 200)],
        [*GROUPS, (1120, 9, 0, 70)],
    ],
    ids=["decode", "mixed", "groups"],
)
def test_attention(dtype, shape, rows):
    assert_attention_is_exact(dtype, *shape, rows)


@pytest.mark.parametrize("rows", [[(32_000, 1)], [(31_980, 20)]], ids=["decode", "prefill"])
def test_attention_over_a_long_context(dtype, rows):
    assert_attention_is_exact(dtype, 4, 1, 32, rows)


def test_a_groups_common_pages_are_read_once():
    pieces = cut(*scene(torch.float32, 9, 3, 64, [(520, 1), *[(520, 1, 0, 32)] * 7, (99, 1)]))
    assert sum(piece.end_key - piece.first_key for piece in pieces) == 512 + 8 * 9 + 100


def test_a_query_that_overflows_spoils_no_other_in_its_group(dtype):
    batch, cache = scene(dtype, 3, 1, 16, GROUPS)
    cache.pool.normal_()
    attention, queries = NATIVE.plan_attention(batch, cache), randn(dtype, len(GROUPS), 3, 16)
    healthy = attention(queries, 0)
    queries[0] = math.inf
    outputs = attention(queries, 0)
    assert outputs[0].isnan().all()
    assert torch.equal(outputs[1:], healthy[1:])


@pytest.mark.parametrize("tokens", [0, 1, 5, 9, 16, 35, 48, 400])
@pytest.mark.parametrize(("features", "size"), [(192, 576), (501, 120), (3, 6), (40, 33), (32, 5000)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_product_is_the_exact_one_rounded(tokens, features, size, dtype):
    if not native_library.tables()[dtype].linear:
        pytest.skip("torch multiplies on this CPU")
    torch.manual_seed(0)
    inputs, bias = randn(dtype, tokens, size + 1)[:, 1:], randn(dtype, features)
    weight = randn(dtype, 3, features, size)[1]
    for extra in None, bias:
        exact = F.linear(inputs.double(), weight.double(), None if extra is None else extra.double())
        with two_threads():
            actual = linear(inputs, weight, extra)
        torch.testing.assert_close(actual.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=2e-4)


def assert_sums_are_unrounded(dtype):
    for tokens, (features, size) in itertools.product([0, 1, 5, 16, 35], [(192, 576), (501, 120), (3, 6), (40, 33)]):
        inputs, weight = randn(dtype, tokens, size + 1)[:, 1:], randn(dtype, 3, features, size)[1]
        with two_threads():
            actual = linear_to_float32(inputs, weight)
        torch.testing.assert_close(actual, F.linear(inputs.double(), weight.double()).float(), rtol=0, atol=2e-4)


def test_product_to_float32_is_not_rounded(dtype):
    assert_sums_are_unrounded(dtype)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_nor_is_it_without_a_compiler(half, monkeypatch):
    monkeypatch.setattr("pdray.model.linear.tables", dict)
    monkeypatch.setattr("pdray.model.linear._EXPANDED_AT_ONCE", 1)
    torch.manual_seed(0)
    assert_sums_are_unrounded(half)


@ON_X86
@pytest.mark.long
@pytest.mark.parametrize("amx", [False, True])
def test_nor_is_it_where_pairs_of_bfloat16_are_multiplied(amx, monkeypatch):
    """The code for such CPUs runs on any other, with a macro in place of its one instruction."""
    halves = (f"Floats(Words(a) {half}) * Floats(Words(b) {half})" for half in ("<< 16", "& 0xffff0000"))
    flags = ["-march=haswell", "-mno-f16c", "-D__AVX512BF16__", f"-Dasm(...)=sum += {' + '.join(halves)}"]
    table = native_library.load(native_library.build(["c++", *flags, *["-D__AMX_BF16__"] * amx]))[torch.bfloat16]
    monkeypatch.setitem(native_library.tables(), torch.bfloat16, table)
    assert bool(table.linear) != amx
    torch.manual_seed(0)
    assert_sums_are_unrounded(torch.bfloat16)
    if not amx:
        test_product_is_the_exact_one_rounded(35, 501, 120, torch.bfloat16)


def test_every_fp8_value_is_read_exactly(dtype):
    matrix, expected = fp8_matrices.every_value()
    assert torch.equal(native_fp8.dequantize(matrix, dtype).float(), expected)
    assert torch.equal(native_fp8.linear(torch.eye(127, dtype=dtype), matrix, None).float(), expected.T)


@pytest.mark.parametrize("window", fp8_matrices.WINDOWS, ids=str)
def test_linear_in_fp8(dtype, window, monkeypatch):
    monkeypatch.setattr("pdray.model.linear._EXPANDED_AT_ONCE", 1)
    matrix, floats = fp8_matrices.random_matrix(*window)
    assert torch.equal(matrix.dequantize(torch.float32), floats)
    assert torch.equal(native_fp8.dequantize(matrix, dtype), floats.to(dtype))
    tolerance = 8 * torch.finfo(dtype).eps
    for tokens, bias in itertools.product([1, 2, 7, 16, 17], [None, randn(dtype, len(floats))]):
        inputs = randn(dtype, tokens, floats.shape[1])
        exact = F.linear(inputs.double(), floats.double()) + (0 if bias is None else bias)
        with two_threads():
            torch.testing.assert_close(linear(inputs, matrix, bias).double(), exact, atol=tolerance, rtol=tolerance)
