"""Chooses how a device runs the decoder."""

from dataclasses import dataclass, replace
from functools import partial

from pdray.model.graphs import Capture, CudaCapture
from pdray.model.kernels import (
    native_attention,
    native_delta,
    native_invariant,
    native_library,
    native_ops,
    torch_attention,
    torch_delta,
    torch_experts,
    torch_ops,
)
from pdray.model.kernels.interface import Kernels
from pdray.model.linear import linear, linear_to_float32
from pdray.protocol.geometry import Device


@dataclass(frozen=True)
class Backend:
    kernels: Kernels
    capture: Capture | None


def backend_for(device: Device, deterministic: bool = False) -> Backend:
    if device == "cuda":
        return Backend(invariant_triton_kernels() if deterministic else triton_kernels(), CudaCapture())
    if deterministic:
        return Backend(invariant_native_kernels(), None)
    return Backend(native_kernels() if native_library.tables() else torch_kernels(), None)


def native_kernels() -> Kernels:
    return Kernels(
        native_ops.add_rms_norm,
        native_ops.rotate_and_store,
        native_ops.silu_mul,
        native_attention.NativeAttention,
        native_delta.NativeDeltaRule,
        torch_experts.run_experts,
        linear,
        linear_to_float32,
    )


def invariant_native_kernels() -> Kernels:
    library = native_library.invariant_tables
    silu_mul = partial(native_ops.silu_mul, library=library)
    return Kernels(
        partial(native_ops.add_rms_norm, library=library),
        partial(native_ops.rotate_and_store, library=library),
        silu_mul,
        native_invariant.NativeInvariantAttention,
        partial(native_delta.NativeDeltaRule, library=library),
        partial(torch_experts.run_experts, product=native_invariant.linear, activate=silu_mul),
        native_invariant.linear,
        native_invariant.linear_to_float32,
    )


def torch_kernels() -> Kernels:
    return Kernels(
        torch_ops.add_rms_norm,
        torch_ops.rotate_and_store,
        torch_ops.silu_mul,
        torch_attention.TorchAttention,
        torch_delta.TorchDeltaRule,
        torch_experts.run_experts,
        linear,
        linear_to_float32,
    )


def triton_kernels() -> Kernels:
    # torch for CPUs comes without Triton.
    from pdray.model.kernels import triton_attention, triton_delta, triton_experts, triton_ops

    return Kernels(
        triton_ops.add_rms_norm,
        triton_ops.rotate_and_store,
        triton_ops.silu_mul,
        triton_attention.TritonAttention,
        triton_delta.TritonDeltaRule,
        triton_experts.run_experts,
        linear,
        linear_to_float32,
    )


def invariant_triton_kernels() -> Kernels:
    """The operations on single tokens are invariant as they are."""
    from pdray.model.kernels import triton_delta, triton_experts, triton_invariant_attention, triton_invariant_linear

    return replace(
        triton_kernels(),
        plan_attention=triton_invariant_attention.TritonInvariantAttention,
        plan_delta_rule=partial(triton_delta.TritonDeltaRule, invariant=True),
        run_experts=partial(triton_experts.run_experts, invariant=True),
        linear=triton_invariant_linear.linear,
        linear_to_float32=triton_invariant_linear.linear_to_float32,
    )
