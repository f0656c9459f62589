"""Every kernel that a node launches fits each GPU that it may meet."""

import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from pdray.model import kernels
from pdray.model.kernels import triton_experts
from pdray.protocol.geometry import DTYPE_BYTES
from tests.model.compiling import SHARED_BYTES, TENSOR_MEMORY_COLUMNS
from tests.model.driver import model_spec
from tests.model.real_shapes import QWEN3_5_35B_A3B, QWEN3_8B, QWEN3_30B_A3B, MetaRunner, in_fp8

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
each_dtype = pytest.mark.parametrize("dtype", DTYPE_BYTES)


def variants(spec, dtype, max_sequences=8, deterministic=False):
    """All that a node's start compiles, which is all that it ever launches."""
    sizes = {"max_sequences": max_sequences, "max_step_tokens": 1024}
    return MetaRunner(spec, dtype=dtype, deterministic=deterministic, **sizes).gpu.variants.values()


def of_every_kind(dtype):
    specs = QWEN3_30B_A3B, in_fp8(QWEN3_30B_A3B), in_fp8(QWEN3_5_35B_A3B)
    launched = [each for spec in specs for each in variants(spec, dtype)]
    launched += [each for spec in specs[::2] for each in variants(spec, dtype, 1, deterministic=True)]
    return [*{each.key: each for each in launched}.values()]


def misfits(variants) -> list[tuple]:
    return [
        (variant.name, target, needs)
        for variant in variants
        for target, limit in SHARED_BYTES.items()
        if (needs := variant.needs(target)).shared_bytes > limit or needs.tensor_memory_columns > TENSOR_MEMORY_COLUMNS
    ]


@each_dtype
def test_every_kernel_fits_every_target(dtype):
    """In each size of tile. Of variants that differ otherwise, the first to be launched is for the longest step."""
    launched = {
        (each.name, each.arguments.get("BLOCK_ROWS"), each.arguments.get("scales") is None): each
        for each in reversed(of_every_kind(dtype))
    }.values()
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("triton_*.py"))
    assert {variant.name for variant in launched} == set(re.findall(r"\b(_\w+)\[(?:\(|grid)", source))
    assert misfits(launched) == []


def test_float32_tiles_as_deep_as_bfloat16s_are_found_too_large(monkeypatch):
    monkeypatch.setitem(triton_experts._WIDE_TILES, "BLOCK_DEPTH", 128)
    runner = MetaRunner(QWEN3_30B_A3B, dtype="float32", decodes=False, max_step_tokens=200)
    gated = next(variant for variant in runner.gpu.variants.values() if variant.name == "_project_by_expert")
    assert misfits([gated]) == [("_project_by_expert", 89, (163_840, 0))]


@pytest.mark.long
@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"),
    [(32, 8, 128), (32, 32, 128), (28, 4, 128), (16, 1, 128), (64, 1, 128), (9, 3, 64), (32, 4, 80), (16, 2, 256)],
)
def test_other_shapes_of_attention_fit_every_target(dtype, heads, kv_heads, head_dim):
    shape = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": head_dim}
    spec = model_spec(**shape, vocab_size=151_936, context_length=40_960, num_layers=1, hidden_size=16_384)
    assert misfits([*variants(spec, dtype), *variants(spec, dtype, deterministic=True)]) == []


@pytest.mark.long
def test_search_for_shared_prefixes_fits_with_the_most_sequences():
    assert misfits(variants(replace(QWEN3_8B, vocab_size=32_000), "bfloat16", max_sequences=4096)) == []


@pytest.mark.long
@each_dtype
@pytest.mark.parametrize("target", SHARED_BYTES)
def test_every_variant_compiles_to_machine_code_with_the_memory_that_was_foreseen(dtype, target):
    launched = of_every_kind(dtype)
    assert misfits(launched) == []
    for variant in launched:
        assert variant.needs_when_compiled_whole(target) == variant.needs(target), variant.key
