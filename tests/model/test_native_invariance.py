"""The C++ kernels of `deterministic`: as exact as the others, and the same for a token in any company."""

import pytest
import torch
import torch.nn.functional as F

from pdray.model.backend import invariant_native_kernels
from pdray.model.batch import Batch
from pdray.model.kernels import native_library
from pdray.model.runner import Runner
from pdray.protocol.errors import LaunchError
from pdray.protocol.layers import DeltaNet
from tests.model import fp8_matrices
from tests.model.delta import against_twin
from tests.model.driver import model_spec, runner_config
from tests.model.test_native_kernels import GROUPS, ON_X86, assert_attention_is_exact, randn, scene, two_threads

KERNELS = invariant_native_kernels()
_HALVES = (f"Floats(Words(a) {half}) * Floats(Words(b) {half})" for half in ("<< 16", "& 0xffff0000"))
OTHER_BUILDS = {
    "4 lanes": ["-mfma", "-U__AVX__"],
    # With a macro in place of the one instruction that this CPU may lack.
    "pairs of bfloat16": [
        "-march=haswell",
        "-mno-f16c",
        "-D__AVX512BF16__",
        f"-Dasm(...)=sum += {' + '.join(_HALVES)}",
    ],
}


@pytest.fixture(
    scope="module",
    params=["this CPU", *(pytest.param(name, marks=[ON_X86, pytest.mark.long]) for name in OTHER_BUILDS)],
)
def build(request):
    with pytest.MonkeyPatch.context() as patch:
        if flags := OTHER_BUILDS.get(request.param):
            for dtype, table in native_library.load(native_library.build(["c++", *flags], invariant=True)).items():
                patch.setitem(native_library.invariant_tables(), dtype, table)
        yield request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def dtype(request, build):
    torch.manual_seed(0)
    return request.param


def assert_same_in_any_company(product, inputs):
    one_by_one = torch.cat([product(token) for token in inputs.split(1)])
    with two_threads():
        for count in 2, 3, 4, 5, 16, 17, 49, len(inputs):
            assert torch.equal(product(inputs[-count:]), one_by_one[-count:]), count
    return one_by_one


@pytest.mark.parametrize(("features", "size"), [(192, 576), (501, 120), (3, 6), (40, 33), (32, 5000)])
def test_product(build, dtype, features, size):
    error = 4e-4 if build == "4 lanes" else 2e-4  # each lane then adds up twice as many terms
    inputs, weight, bias = randn(dtype, 110, size), randn(dtype, features, size), randn(dtype, features)
    exact = F.linear(inputs.double(), weight.double())
    rounded = assert_same_in_any_company(lambda some: KERNELS.linear(some, weight, bias), inputs)
    torch.testing.assert_close(rounded.double(), exact + bias, rtol=torch.finfo(dtype).eps / 2, atol=error)
    unrounded = assert_same_in_any_company(lambda some: KERNELS.linear_to_float32(some, weight), inputs)
    torch.testing.assert_close(unrounded, exact.float(), rtol=0, atol=error)


@pytest.mark.parametrize("window", [*fp8_matrices.WINDOWS, (range(70), range(64, 299))], ids=str)
def test_product_in_fp8(dtype, window, monkeypatch):
    monkeypatch.setattr("pdray.model.linear._EXPANDED_AT_ONCE", 1)
    matrix, floats = fp8_matrices.random_matrix(*window)
    inputs, bias = randn(dtype, 60, floats.shape[1]), randn(dtype, len(floats))
    outputs = assert_same_in_any_company(lambda some: KERNELS.linear(some, matrix, bias), inputs)
    exact = F.linear(inputs.double(), floats.double(), bias.double())
    torch.testing.assert_close(outputs.double(), exact, atol=1e-5, rtol=torch.finfo(dtype).eps)


MIXED = [(130, 1), (0, 1), (63, 1), (64, 1), (0, 70), (127, 45), (63, 2), (5, 200)]
each_scene = pytest.mark.parametrize("rows", [MIXED, [*GROUPS, (1120, 9, 0, 70)]], ids=["mixed", "groups"])
each_shape = pytest.mark.parametrize("shape", [(3, 1, 64), (6, 2, 22), (20, 1, 8)], ids=str)


@each_scene
@each_shape
def test_attention_is_exact(dtype, shape, rows):
    assert_attention_is_exact(dtype, *shape, rows, KERNELS)


def test_attention_over_a_long_context_is_exact(dtype):
    assert_attention_is_exact(dtype, 4, 1, 32, [(31_980, 20)], KERNELS)


@each_scene
@each_shape
def test_attention_is_that_of_each_token_alone(dtype, shape, rows):
    batch, cache = scene(dtype, *shape, rows)
    cache.pool.normal_()
    table = torch.stack([batch.token_ids, batch.positions, batch.slots])
    queries = 2 * randn(dtype, table.shape[1], shape[0], shape[2])
    tokens = zip(table.split(1, 1), queries.split(1), strict=True)
    alone = torch.cat([KERNELS.plan_attention(Batch.of_decodes(own), cache)(query, 1) for own, query in tokens])
    with two_threads():
        for form in batch, Batch.of_decodes(table):
            assert torch.equal(KERNELS.plan_attention(form, cache)(queries, 1), alone)


@pytest.mark.parametrize(("group", "key_dim", "value_dim", "width"), [(1, 128, 128, 4), (3, 10, 70, 2)])
def test_delta_rule(dtype, group, key_dim, value_dim, width):
    spec = DeltaNet(num_key_heads=2, num_value_heads=2 * group, key_dim=key_dim, value_dim=value_dim, conv_width=width)
    (outputs, states), expected = against_twin(KERNELS, spec, [(9, 1), (0, 70)], str(dtype).removeprefix("torch."))
    torch.testing.assert_close(outputs, expected[0], atol=1e-4, rtol=max(1e-4, torch.finfo(dtype).eps))
    torch.testing.assert_close(states, expected[1], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("asleep", [False, True])
def test_a_node_with_no_compiler_is_refused(asleep, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    native_library.invariant_tables.cache_clear()
    with pytest.raises(LaunchError, match=r"deterministic=True .* need a compiler .*no-such-compiler"):
        Runner(runner_config(model_spec(), deterministic=True), asleep=asleep)


def test_weights_are_never_packed(monkeypatch):
    monkeypatch.setattr("pdray.model.weights.can_pack", lambda dtype, device: True)
    tensors = Runner(runner_config(model_spec(), deterministic=True)).weights.tensors
    assert not any(tensor.is_mkldnn for tensor in tensors.values())
