"""Places nodes on hardware that a trainer holds, and reserves none of it."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import ray
from ray._private.state import state as ray_state
from ray._private.worker import global_worker
from ray.core.generated import gcs_pb2
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from pdray.policies.placement import Site, spread
from pdray.protocol.errors import LaunchError, SettingsError, quote
from pdray.protocol.geometry import Device
from pdray.protocol.settings import Demand, Settings

_TIMEOUT = 60.0
_POLL_SECONDS = 1.0


class Colocation:
    """The nodes ask Ray for no GPU, as the trainer may hold all of it, and each is told which one to use."""

    def __init__(self, sites: list[Site]) -> None:
        self._sites = sites
        self._nodes: dict[str, tuple[Site, ...]] = {}

    @property
    def has_gpus(self) -> bool:
        return any(site.gpu for site in self._sites)

    def add(self, demands: Mapping[str, Demand], device: Device, gpus: int | None, occupied: Mapping[str, int]) -> None:
        if device == "cuda":
            sites = [site for site in self._sites if site.gpu]
        else:
            sites = [Site(site.host, None) for site in self._sites]
        self._nodes |= spread(demands, sites, [site for own in self._nodes.values() for site in own])

    def options(self, node: str) -> dict[str, Any]:
        return {"scheduling_strategy": NodeAffinitySchedulingStrategy(self._nodes[node][0].host, soft=False)}

    def gpus(self, node: str) -> list[str] | None:
        """Each rank's CUDA_VISIBLE_DEVICES."""
        return [site.gpu or "" for site in self._nodes[node]]

    def remove(self, node: str) -> None:
        self._nodes.pop(node, None)

    def nodes(self) -> list[str]:
        return list(self._nodes)


def colocation_for(settings: Settings, group: object) -> Colocation | None:
    if group is None and settings.gpu_ids is None:
        return None
    given = "gpu_ids" if group is None else "placement_group"
    for name in "gpu_ids", "gpus", "prefill_labels", "decode_labels", "prefill_resources", "decode_resources":
        if name != given and getattr(settings, name) is not None:
            raise SettingsError(f"{given} says where the nodes run, so it cannot be combined with {name}")
    if settings.gpu_ids is not None:
        if settings.device == "cpu":
            raise SettingsError("gpu_ids cannot be combined with the device cpu")
        return Colocation(_listed_sites(settings.gpu_ids))
    if not isinstance(group, PlacementGroup):
        raise SettingsError(f"placement_group must be what ray.util.placement_group returned, not {quote(group)}")
    try:
        return Colocation(_sites_of(group))
    except RayError as error:
        raise LaunchError(f"cannot find the GPUs of placement_group: {error}") from None


def _listed_sites(gpu_ids: str) -> list[Site]:
    hosts = {node["NodeManagerAddress"]: node["NodeID"] for node in ray.nodes() if node["Alive"]}
    sites = []
    for address, _, gpu in (item.strip().rpartition(":") for item in gpu_ids.split(",")):
        if address and address not in hosts:
            raise SettingsError(f"gpu_ids names the host {quote(address)}, but Ray's are {', '.join(sorted(hosts))}")
        sites.append(Site(hosts[address] if address else ray.get_runtime_context().get_node_id(), gpu))
    return sites


def _sites_of(group: PlacementGroup) -> list[Site]:
    """Ray tells a bundle's GPUs only to what holds them: the trainer's actors, and a probe of ours for the rest.

    An actor that is starting may take a GPU that a probe waits for, so the probe is then replaced.
    """
    if not group.wait(_TIMEOUT):
        raise LaunchError(f"Ray has not placed placement_group within {_TIMEOUT:g} s; see `ray status`")
    hosts, deadline = ray.util.placement_group_table(group)["bundles_to_node_id"], time.monotonic() + _TIMEOUT
    held: dict[int, list[int]] = {}
    probes: dict[int, Any] = {}
    calls: dict[int, ray.ObjectRef[list[str]]] = {}
    try:
        while True:
            for index, places in _held_gpus(group).items():
                if held.get(index) != places:
                    if index in probes:
                        ray.kill(probes[index])
                    probe = probes[index] = _start_probe(group, index, hosts[index], len(places))
                    held[index], calls[index] = places, probe.find.remote(places)
                    probe.__ray_terminate__.remote()  # so that it holds no GPU while the others wait for theirs
            with contextlib.suppress(GetTimeoutError):
                found = dict(zip(calls, ray.get(list(calls.values()), timeout=_POLL_SECONDS), strict=True))
                return [Site(hosts[index], gpu) for index in sorted(hosts) for gpu in found.get(index, [None])]
            if time.monotonic() > deadline:
                raise LaunchError(
                    f"cannot find the GPUs of placement_group within {_TIMEOUT:g} s, as something other than an "
                    "actor holds some; launch when it has ended, or give gpu_ids"
                )
    finally:
        for probe in probes.values():
            ray.kill(probe)


def _held_gpus(group: PlacementGroup) -> dict[int, list[int]]:
    """By bundle that has GPUs: the places, among its host's, of those that actors hold, even in their constructors."""
    by_resource = defaultdict[str, set[int]](set)
    records: Any = gcs_pb2.ActorTableData  # type: ignore[attr-defined]
    for actor in map(records.FromString, ray_state._connect_and_get_accessor().get_actor_table(None, None)):
        is_trainers = actor.state != records.DEAD and actor.class_name != _GpuProbe.__name__
        for resource in actor.resource_mapping if is_trainers else ():
            by_resource[resource.name].update(each.index for each in resource.resource_ids)
    with_gpus = (index for index, bundle in enumerate(group.bundle_specs) if bundle.get("GPU"))
    return {index: sorted(by_resource[f"GPU_group_{index}_{group.id.hex()}"]) for index in with_gpus}


def _start_probe(group: PlacementGroup, index: int, host: str, num_held: int) -> Any:
    num_free = max(0, group.bundle_specs[index]["GPU"] - num_held)
    place = PlacementGroupSchedulingStrategy(group, index) if num_free else NodeAffinitySchedulingStrategy(host, False)
    probe: Any = ray.remote(_GpuProbe)
    return probe.options(num_cpus=0, num_gpus=num_free, scheduling_strategy=place).remote()


class _GpuProbe:
    """Not a task, since Ray aborts a process that cancels one just as it ends."""

    def find(self, held: list[int]) -> list[str]:
        visible = global_worker.original_visible_accelerator_ids.get("GPU")  # to Ray, as it started on this host
        return [*(str(visible[place] if visible else place) for place in held), *map(str, ray.get_gpu_ids())]
