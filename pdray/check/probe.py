"""The actor that tries one host's hardware, in a process of its own, as a bad kernel may crash it."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from pdray.actors.node.survey import survey
from pdray.check import versions
from pdray.check.findings import Finding
from pdray.check.graphs import compare_graphs
from pdray.check.kernels import COMPARISONS, compare_kernel
from pdray.check.links import LinkEnd, LinkSpeed
from pdray.model.backend import backend_for
from pdray.model.config import RunnerConfig
from pdray.protocol.cluster import Endpoint
from pdray.protocol.deployment import Survey
from pdray.protocol.geometry import Device, DType, default_logits_dtype
from pdray.protocol.model_spec import ModelSpec


class HostFacts(Struct, frozen=True):
    versions: dict[str, str | None]
    devices: dict[str, Any]
    survey: Survey


def ucx_logging(folder: Path) -> dict[str, str]:
    """The variables that a probe must start with."""
    return {"UCX_PROTO_INFO": "y", "UCX_LOG_FILE": str(folder / "ucx-%p.log")}


class ProbeActor:
    def __init__(self, device: Device, folder: Path, loopback: bool) -> None:
        self._device, self._folder, self._loopback = device, folder, loopback

    def facts(self) -> HostFacts:
        torch.ones(1, device=self._device).sum().item()  # raises if torch cannot use the device
        return HostFacts(versions.versions(), versions.devices(), survey(self._device))

    def endpoint(self) -> Endpoint:
        return self._link_end.endpoint

    def write_to(self, peer: Endpoint) -> LinkSpeed:
        return self._link_end.write_to(peer)

    def compare_kernel(self, name: str, spec: ModelSpec, dtype: DType) -> Finding:
        config = small_runner_config(few_blocks(spec), self._device, dtype)
        return compare_kernel(COMPARISONS[self._device][name], config, backend_for(self._device).kernels)

    def compare_graphs(self, checkpoint: Path, spec: ModelSpec, dtype: DType) -> Finding:
        return compare_graphs(checkpoint, small_runner_config(spec, self._device, dtype), backend_for(self._device))

    @cached_property
    def _link_end(self) -> LinkEnd:
        return LinkEnd(self._device, self._folder / f"ucx-{os.getpid()}.log", loopback=self._loopback)


def few_blocks(spec: ModelSpec) -> ModelSpec:
    """Two of each kind that the model has."""
    return replace(spec, blocks=2 * tuple(dict.fromkeys(spec.blocks)))


def small_runner_config(spec: ModelSpec, device: Device, dtype: DType) -> RunnerConfig:
    return RunnerConfig(
        spec=spec,
        device=device,
        dtype=dtype,
        logits_dtype=default_logits_dtype(device, dtype),
        max_sequences=8,
        max_step_tokens=64,
        context_length=2048,
        memory_bytes=8 << 30,
        kv_tokens=256,
        threads=1,
        decodes=True,
    )
