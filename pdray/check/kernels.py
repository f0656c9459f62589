"""Compares each kernel with its PyTorch twin, on random inputs of one model's shapes."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pdray.check.findings import Finding, failed, passed, skipped
from pdray.model.backend import invariant_triton_kernels, torch_kernels
from pdray.model.batch import Batch, token_table
from pdray.model.config import RunnerConfig
from pdray.model.fp8 import Fp8Matrix, quantize
from pdray.model.kernels import torch_experts
from pdray.model.kernels.interface import DeltaWeights, HeadNorm, Kernels, TokenPlacement
from pdray.model.kv_cache import KVCache
from pdray.model.linear import can_pack, linear, linear_to_float32, pack
from pdray.model.sampling.truncation import lowest_kept
from pdray.protocol.geometry import PAGE_TOKENS, Device, PoolGeometry, pages_for
from pdray.protocol.layers import Attention, DeltaNet, Experts
from pdray.protocol.plan import PageGrant, StepPlan
from pdray.protocol.quantization import FP8_BLOCK

_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}  # of 1 plus the value's size
_TOKENS = 37
_SHARED_PAGES = 32
_SMALL_DELTA_NET = DeltaNet(num_key_heads=2, num_value_heads=4, key_dim=32, value_dim=64, conv_width=4)

Outputs = tuple[Tensor, ...]
Comparison = Callable[["Inputs", Kernels], tuple[Outputs, Outputs]]
"""Returns what a kernel gives, and what its twin does."""


class Inputs:
    def __init__(self, config: RunnerConfig) -> None:
        self.config, self.spec = config, config.spec
        self.dtype, self.device = getattr(torch, config.dtype), torch.device(config.device)
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def in_fp8(self, *shape: int) -> Fp8Matrix:
        """Its scales differ widely, so that a value that meets the wrong one shows."""
        *stack, rows, columns = shape
        pairs = [quantize(matrix) for matrix in self.normal(*shape).view(-1, rows, columns) / columns**0.5]
        values, scales = (torch.stack(parts).view(*stack, *parts[0].shape) for parts in zip(*pairs, strict=True))
        scales *= 0.2 + torch.rand(scales.shape, generator=self.generator).to(self.device)
        return Fp8Matrix(values, scales, torch.arange(rows, dtype=torch.int32, device=self.device) // FP8_BLOCK)


def _norm(inputs: Inputs, kernels: Kernels) -> tuple[Outputs, Outputs]:
    size = inputs.spec.hidden_size
    arguments = (
        inputs.normal(_TOKENS, size),
        inputs.normal(_TOKENS, size),
        inputs.normal(size),
        1e-6,
        inputs.spec.norm_offset,
    )
    expected = torch_kernels().add_rms_norm(*arguments)
    return kernels.add_rms_norm(*arguments), expected


def _activation(inputs: Inputs, kernels: Kernels) -> tuple[Outputs, Outputs]:
    gate_up = inputs.normal(_TOKENS, 2 * max(block.mlp.size for block in inputs.spec.blocks))
    expected = torch_kernels().silu_mul(gate_up)
    return (kernels.silu_mul(gate_up),), (expected,)


def _rotation(inputs: Inputs, kernels: Kernels) -> tuple[Outputs, Outputs]:
    spec, size, rotary = inputs.spec, inputs.spec.head_dim, 2 * len(inputs.spec.rope_frequencies)
    qkv, angles = (
        inputs.normal(_TOKENS, spec.num_heads + 2 * spec.num_kv_heads, size),
        inputs.normal(_TOKENS, 1, rotary),
    )
    has_norm = spec.layers(Attention)[0].qk_norm
    norm = (
        HeadNorm(1 + inputs.normal(size) / 4, 1 + inputs.normal(size) / 4, 1e-6, spec.norm_offset) if has_norm else None
    )
    cells = torch.randperm(4 * PAGE_TOKENS, generator=inputs.generator)[:_TOKENS].to(inputs.device)
    placement = TokenPlacement(angles.cos(), angles.sin(), cells // PAGE_TOKENS, cells % PAGE_TOKENS)
    pool = inputs.normal(4, spec.num_kv_heads, 2, 2, PAGE_TOKENS, size)

    def run(chosen: Kernels) -> Outputs:
        own = pool.clone()
        return chosen.rotate_and_store(qkv.clone(), norm, placement, own[:, :, 1]), own

    return run(kernels), run(torch_kernels())


def _attention(starts: list[int], counts: list[int], num_shared: int = 0) -> Comparison:
    """Rows of one token are decodes. The first `num_shared` have a prefix in common, as a group's samples do."""

    def compare(inputs: Inputs, kernels: Kernels) -> tuple[Outputs, Outputs]:
        sizes = [pages_for(start + count) for start, count in zip(starts, counts, strict=True)]
        tables = [part.tolist() for part in torch.randperm(sum(sizes), generator=inputs.generator).split(sizes)]  # type: ignore[no-untyped-call]
        for pages in tables[1:num_shared]:
            pages[:_SHARED_PAGES] = tables[0][:_SHARED_PAGES]
        cache = KVCache(inputs.config, PoolGeometry(sum(sizes), 0, 0))
        cache.grant([PageGrant(slot, 0, pages) for slot, pages in enumerate(tables)])
        positions = np.concatenate(
            [np.arange(start, start + count) for start, count in zip(starts, counts, strict=True)]
        )
        rows = np.stack([np.zeros_like(positions), positions, np.repeat(np.arange(len(counts)), counts)])
        table = torch.from_numpy(rows).to(inputs.device)
        batch = Batch.from_table(table, np.array(counts), counts.count(1), np.array(starts))
        # Planning clears new pages, so the pool is filled afterwards.
        own, twin = kernels.plan_attention(batch, cache), torch_kernels().plan_attention(batch, cache)
        cache.pool.copy_(inputs.normal(*cache.pool.shape))
        queries = 3 * inputs.normal(len(positions), inputs.spec.num_heads, inputs.spec.head_dim)  # so few keys count
        return (own(queries, 1),), (twin(queries, 1),)

    return compare


def delta_rule(rows: list[tuple[int, int]], as_decodes: bool = False) -> Comparison:
    """Each row is a start and a count. A graph takes all their tokens `as_decodes`."""

    def compare(inputs: Inputs, kernels: Kernels) -> tuple[Outputs, Outputs]:
        (spec, *_) = inputs.spec.layers(DeltaNet) or [_SMALL_DELTA_NET]
        starts, counts = map(list, zip(*rows, strict=True))
        order, tokens = list(range(len(rows), 0, -1)), sum(counts)
        plan = StepPlan(slots=order, states=order, starts=starts, counts=counts, token_ids=[0] * tokens)
        table = torch.from_numpy(token_table(plan)).to(inputs.device)
        batch = Batch.of_decodes(table) if as_decodes else Batch.from_table(table, np.array(counts), counts.count(1))
        heads, values = spec.num_value_heads, spec.num_value_heads * spec.value_dim
        channels = 2 * spec.num_key_heads * spec.key_dim + values
        log_rates, dt_bias = inputs.normal(2, heads).float()
        taps, norm = inputs.normal(channels, 1, spec.conv_width) / 2, 1 + inputs.normal(spec.value_dim) / 4
        weights = DeltaWeights(taps, log_rates - 3, dt_bias.clone(), norm, 1e-6)  # slow rates, so that states last
        qkvz, ba = inputs.normal(tokens, channels + values) / 2, inputs.normal(tokens, 2 * heads)
        pool = inputs.normal(len(rows) + 1, spec.num_key_heads, 2, spec.state_cells).float()
        pool[[state for state, start in zip(order, starts, strict=True) if start == 0]] = torch.nan

        def run(chosen: Kernels) -> Outputs:
            own = pool.clone()
            outputs = chosen.plan_delta_rule(batch, spec, own)(qkvz, ba, weights, 1)
            return outputs, own.nan_to_num(0)  # the convolution's inputs from before position 0 are undefined

        return run(kernels), run(torch_kernels())

    return compare


def _product(inputs: Inputs, _: Kernels) -> tuple[Outputs, Outputs]:
    size = inputs.spec.hidden_size
    weight, batches = inputs.normal(200, size) / size**0.5, [inputs.normal(count, size) for count in (1, 5, _TOKENS)]
    held = pack(weight) if can_pack(inputs.dtype, inputs.device) else weight
    expected = tuple(F.linear(batch.double(), weight.double()) for batch in batches)
    return tuple(linear(batch, held) for batch in batches), expected


def _float32_product(inputs: Inputs, _: Kernels) -> tuple[Outputs, Outputs]:
    size = inputs.spec.hidden_size
    weight, batches = inputs.normal(200, size) / size**0.5, [inputs.normal(count, size) for count in (1, 5, _TOKENS)]
    expected = tuple(F.linear(batch.double(), weight.double()) for batch in batches)
    return tuple(linear_to_float32(batch, weight) for batch in batches), expected


def _experts(inputs: Inputs, _: Kernels) -> tuple[Outputs, Outputs]:
    from pdray.model.kernels import triton_experts  # torch for CPUs comes without Triton

    size, inner = inputs.spec.hidden_size, max((layer.size for layer in inputs.spec.layers(Experts)), default=64)
    weights, expert_ids = inputs.normal(_TOKENS, 4).float().softmax(1).topk(2)
    matrices = inputs.normal(4, 2 * inner, size) / size**0.5, inputs.normal(4, size, inner) / inner**0.5
    arguments = inputs.normal(_TOKENS, size), expert_ids, weights, *matrices, 0
    return (triton_experts.run_experts(*arguments),), (torch_experts.run_experts(*arguments),)


def _fp8_product(inputs: Inputs, _: Kernels) -> tuple[Outputs, Outputs]:
    """Each number of tokens takes another kernel."""
    size = inputs.spec.hidden_size
    weight, batches = inputs.in_fp8(200, size), [inputs.normal(count, size) for count in (1, 7, _TOKENS, 800)]
    expected = tuple(F.linear(batch.double(), weight.dequantize(torch.float64)) for batch in batches)
    return tuple(linear(batch, weight) for batch in batches), expected


def _fp8_experts(inputs: Inputs, _: Kernels) -> tuple[Outputs, Outputs]:
    from pdray.model.kernels import triton_experts  # likewise

    size, inner = inputs.spec.hidden_size, 2 * FP8_BLOCK
    gate_up, down = inputs.in_fp8(4, 2 * inner, size), inputs.in_fp8(4, size, inner)
    twins = gate_up.dequantize(inputs.dtype), down.dequantize(inputs.dtype)
    outputs, expected = [], []
    for count in 5, 130:
        weights, expert_ids = inputs.normal(count, 4).float().softmax(1).topk(2)
        routed = inputs.normal(count, size), expert_ids, weights
        outputs.append(triton_experts.run_experts(*routed, gate_up, down, 0))
        expected.append(torch_experts.run_experts(*routed, *twins, 0))
    return tuple(outputs), tuple(expected)


def _truncation(inputs: Inputs, _: Kernels) -> tuple[Outputs, Outputs]:
    from pdray.model.kernels.triton_truncation import search_lowest_kept  # likewise

    size = inputs.spec.vocab_size
    scores = -torch.stack([torch.randperm(size, generator=inputs.generator) for _ in range(3)]) / 4
    limits = torch.tensor([[5], [size], [50]]), torch.tensor([[1.0], [0.9], [0.5]])
    found = search_lowest_kept(*(part.to(inputs.device) for part in (scores, *limits)))
    return (found,), (lowest_kept(scores, *limits),)


def _invariant_product(inputs: Inputs, _: Kernels) -> tuple[Outputs, Outputs]:
    size = inputs.spec.hidden_size
    weight, batch = inputs.normal(200, size) / size**0.5, inputs.normal(_TOKENS, size)
    return (invariant_triton_kernels().linear(batch, weight, None),), (F.linear(batch.double(), weight.double()),)


def _invariant_attention(inputs: Inputs, _: Kernels) -> tuple[Outputs, Outputs]:
    return _attention([1500, 0, 250], [1, 20, 9])(inputs, invariant_triton_kernels())


_EVERYWHERE: dict[str, Comparison] = {
    "add_rms_norm": _norm,
    "silu_mul": _activation,
    "rotate_and_store": _rotation,
    "prefill attention": _attention([40, 0, 127], [1, 70, 45]),
    "decode attention": _attention([0, 15, 16, 130, 1500], [1] * 5),
    # A GPU looks for shared prefixes only among eight rows or more.
    "shared-prefix attention": _attention([520, 530, 600, 513, 77, 3, 40, 16], [1] * 8, num_shared=4),
    "float32 head": _float32_product,
    "FP8 linear": _fp8_product,
    "chunked delta rule": delta_rule([(40, 1), (0, 150), (127, 2), (5, 64)]),
    "recurrent delta rule": delta_rule([(0, 1), (1, 1), (900, 1), (2, 20)], as_decodes=True),
}
COMPARISONS: dict[Device, dict[str, Comparison]] = {
    "cpu": _EVERYWHERE | {"linear": _product},
    "cuda": _EVERYWHERE
    | {
        "long-prompt attention": _attention([0], [2048]),
        "experts": _experts,
        "FP8 experts": _fp8_experts,
        "top-k and top-p": _truncation,
        "deterministic linear": _invariant_product,
        "deterministic attention": _invariant_attention,
    },
}

KERNEL_ADVICE: dict[Device, str] = {
    "cpu": "the C++ kernels were built wrongly for this processor: set CXX to another "
    "compiler, or to `false` to run PyTorch's own; then report it, with the output of `pdray check --json`",
    "cuda": "do not serve on this GPU yet: use the Triton that this torch pins, with a driver for its CUDA version and "
    "a C compiler, and clear ~/.triton/cache; if it stays, report it, with the output of `pdray check --json`",
}


@torch.inference_mode()
def compare_kernel(comparison: Comparison, config: RunnerConfig, kernels: Kernels) -> Finding:
    if kernels == torch_kernels():
        return skipped("PyTorch's own runs, more slowly, as the C++ kernels need a compiler (c++ or $CXX)")
    errors = []
    for actual, expected in zip(*comparison(Inputs(config), kernels), strict=True):
        actual, expected = actual.double().cpu(), expected.double().cpu()
        if actual.shape != expected.shape:
            return failed(f"it gives the shape {tuple(actual.shape)}, and its twin {tuple(expected.shape)}")
        errors.append(((actual - expected).abs() / (1 + expected.abs())).nan_to_num(torch.inf).max().item())
    why = f"it differs from its PyTorch twin by {max(errors):.2g} in {config.dtype}"
    limit = _TOLERANCES[config.dtype]
    return passed(why) if max(errors) <= limit else failed(f"{why}, and may by {limit:g}")
