"""The lines that try each host that could run a node, and the links between them."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pdray.check.findings import PATIENCE, REPORT_IT, Finding, Findings, in_background, passed, skipped
from pdray.check.kernels import COMPARISONS, KERNEL_ADVICE
from pdray.check.links import UNREACHABLE, judge_link
from pdray.check.probe import HostFacts, ProbeActor, ucx_logging
from pdray.protocol.geometry import Device, DType
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.settings import Settings
from pdray.runtime.environment import runtime_env
from pdray.runtime.remote import Remote, creator

P = ParamSpec("P")
R = TypeVar("R")

_COMPILE_PATIENCE = 180.0
_RELEASE_PATIENCE = 15.0
_MUST_MATCH = ("pdray", "torch", "nixl")
_INSTALL = "install pdray there as here, with a torch that suits the host's driver; `nvidia-smi` must work for GPUs"


class ProbeHandle:
    """After an error its actor is replaced, as CUDA's errors stay with a process."""

    def __init__(self, create: Callable[[], Remote[ProbeActor]]) -> None:
        self._create, self._actor = create, create()

    def ask(self, method: Callable[Concatenate[ProbeActor, P], R], /, *arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return ray.get(self._actor.send(method, *arguments, **keywords), timeout=_COMPILE_PATIENCE - 1)
        except Exception:
            self.close()
            self._actor = self._create()
            raise

    def close(self) -> None:
        ray.kill(self._actor.handle)


class CheckedHost:
    """Its two probes are the ends of a link within it, on two GPUs if two are free."""

    def __init__(self, node: dict[str, Any], name: str, probes: list[ProbeHandle]) -> None:
        self.id: str = node["NodeID"]
        self.name, self.probes = name, probes
        self.facts: HostFacts | None = None
        self.gpus: list[str] = []  # those that the probes were given


class HostChecks:
    def __init__(self, findings: Findings, settings: Settings, device: Device, folder: Path, *, loopback: bool) -> None:
        self._findings, self._settings, self._device = findings, settings, device
        self._folder, self._loopback = folder, loopback
        self.hosts: list[CheckedHost] = []

    @contextlib.contextmanager
    def probing(self, nodes: list[dict[str, Any]]) -> Iterator[None]:
        """Holds up to two GPUs of each of these Ray nodes, and has given them back when it ends."""
        before = available_resources_per_node()
        addresses = [node["NodeManagerAddress"] for node in nodes]
        try:
            for node, address in zip(nodes, addresses, strict=True):
                name = address if addresses.count(address) == 1 else f"{address} ({node['NodeID'][:6]})"
                free = before.get(node["NodeID"], {}).get("GPU", 0) if self._device == "cuda" else 0
                if self._device == "cuda" and free < 1:
                    self._findings.add(f"host {name}", skipped("all of its GPUs are taken"))
                elif self._is_wanted(node):
                    create = partial(self._start_probe, node["NodeID"], min(int(free) / 2, 1))
                    self.hosts.append(CheckedHost(node, name, [ProbeHandle(create), ProbeHandle(create)]))
            yield
        finally:
            for host in self.hosts:
                for probe in host.probes:
                    probe.close()
            if self._device == "cuda":
                _await_gpus({host.id: before[host.id]["GPU"] for host in self.hosts})

    def check_hosts(self) -> None:
        if not self.hosts:
            self._findings.add("hosts", skipped(f"no host suits these settings and has a free {self._device} device"))
        for host in self.hosts:
            self._findings.run(f"host {host.name}", partial(self._survey, host), _INSTALL, _COMPILE_PATIENCE)

    def check_links(self) -> None:
        pairs = [*((host, host) for host in self.hosts), *itertools.combinations(self.hosts, 2)]
        for source, target in pairs:
            name = f"link within {source.name}" if source is target else f"link {source.name} to {target.name}"
            if source.facts and target.facts:
                self._findings.run(name, partial(self._link, source, target), UNREACHABLE, PATIENCE)
            else:
                self._findings.add(name, skipped("a host at its end has failed"))

    def check_kernels(self, spec: ModelSpec, checkpoint: Path, own_spec: ModelSpec, dtype: DType) -> None:
        """Kernels are tried at the shapes of `spec`, and graphs on the random model. Hosts work side by side."""
        advice = KERNEL_ADVICE[self._device]
        lines: dict[str, tuple[Callable[[ProbeHandle], Finding], str]] = {
            f"kernel {name}": (partial(_compare_kernel, name, spec, dtype), advice)
            for name in COMPARISONS[self._device]
        }
        lines["graph replay"] = (
            lambda probe: probe.ask(ProbeActor.compare_graphs, checkpoint, own_spec, dtype),
            REPORT_IT,
        )
        for name, (line, advice) in lines.items():
            running = {host: in_background(partial(line, host.probes[0])) for host in self.hosts if host.facts}
            for host in self.hosts:
                title = name if len(self.hosts) == 1 else f"{name} on {host.name}"
                if host in running:
                    self._findings.run(title, running[host].result, advice, _COMPILE_PATIENCE)
                else:
                    self._findings.add(title, skipped("the host has failed"))

    def _is_wanted(self, node: dict[str, Any]) -> bool:
        demands = [self._settings.demand("decode"), *[self._settings.demand("prefill")] * bool(self._settings.prefill)]
        return any(
            set(demand.labels) <= node["Labels"].items()
            and all(name in node["Resources"] for name, _ in demand.resources)
            for demand in demands
        )

    def _start_probe(self, ray_node: str, num_gpus: float) -> Remote[ProbeActor]:
        environment = runtime_env(loopback=self._loopback)
        environment["env_vars"] |= ucx_logging(self._folder)
        there = NodeAffinitySchedulingStrategy(ray_node, soft=False)
        create = creator(ProbeActor, num_cpus=0, num_gpus=num_gpus, scheduling_strategy=there, runtime_env=environment)
        return create(self._device, self._folder, self._loopback)

    def _survey(self, host: CheckedHost) -> Finding:
        facts, second = (probe.ask(ProbeActor.facts) for probe in host.probes)
        host.gpus = sorted({each.survey.gpu for each in (facts, second) if each.survey.gpu})
        host.facts, devices = facts, facts.devices
        hardware = [f"{devices['cores']} cores of {devices['processor']}", *(gpu["name"] for gpu in devices["gpus"])]
        why = f"{', '.join(hardware)}; torch {facts.versions['torch']}"
        first = next(other for other in self.hosts if other.facts)
        assert first.facts
        if differing := [name for name in _MUST_MATCH if facts.versions[name] != first.facts.versions[name]]:
            return Finding("passed", why, f"install the same {' and '.join(differing)} as on {first.name}")
        return passed(why)

    def _link(self, source: CheckedHost, target: CheckedHost) -> Finding:
        speed = source.probes[0].ask(ProbeActor.write_to, target.probes[1].ask(ProbeActor.endpoint))
        return judge_link(speed, self._device, same_host=source is target)


def _compare_kernel(name: str, spec: ModelSpec, dtype: DType, probe: ProbeHandle) -> Finding:
    return probe.ask(ProbeActor.compare_kernel, name, spec, dtype)


def _await_gpus(wanted: dict[str, float]) -> None:
    """Ray reports late that they are free, and a launch takes only those that it sees."""
    deadline = time.monotonic() + _RELEASE_PATIENCE
    while time.monotonic() < deadline:
        free = available_resources_per_node()
        if all(free.get(host, {}).get("GPU", 0) >= count for host, count in wanted.items()):
            return
        time.sleep(0.2)
