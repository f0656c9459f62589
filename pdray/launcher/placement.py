"""Reserves hardware for nodes, as Ray placement groups."""

import logging
import threading
import time
from collections.abc import Mapping
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pdray.policies.placement import Host, Reservation, assign, describe_shortage, fewest_gpus, reserve
from pdray.protocol.errors import LaunchError
from pdray.protocol.geometry import Device
from pdray.protocol.settings import Demand

logger = logging.getLogger(__name__)

_NOTICE_SECONDS = 15.0  # the autoscaler looks at what is wanted every 5 s
_AUTOSCALER_TIMEOUT = 1800.0
_HOST_LABEL = "ray.io/node-id"


class PlacementGroups:
    """On a cluster that `may_grow`, a GPU is asked for each rank. On another, nodes share those that are free.

    With `only_host`, the id of a Ray node, no other host is used, not even one that joins later.
    """

    def __init__(self, closed: threading.Event, *, may_grow: bool, only_host: str | None = None) -> None:
        self._closed, self._may_grow, self._only_host = closed, may_grow, only_host
        self._groups: dict[Reservation, PlacementGroup] = {}
        self._nodes: dict[str, Reservation] = {}

    def add(self, demands: Mapping[str, Demand], device: Device, gpus: int | None, occupied: Mapping[str, int]) -> None:
        """Returns when every node has its hardware. If it raises, they must still be removed."""
        hosts = self._hosts()
        reservations = reserve(demands, (gpus or self._default_gpus(demands, hosts)) if device == "cuda" else None)
        chosen = assign(reservations, hosts, occupied)
        for reservation in dict.fromkeys([*chosen, *reservations]):
            labels, bundles = dict(reservation.demand.labels), reservation.bundles
            if self._only_host:
                labels[_HOST_LABEL] = self._only_host
            try:
                self._groups[reservation] = ray.util.placement_group(
                    bundles,
                    "STRICT_PACK",
                    bundle_label_selector=[labels] * len(bundles),
                    _soft_target_node_id=chosen.get(reservation),
                )
            except ValueError as error:
                raise LaunchError(f"cannot place {reservation.nodes[0]}: {error}") from None
            self._nodes |= dict.fromkeys(reservation.nodes, reservation)
        expected = self._may_grow or len(chosen) == len(reservations)
        self._wait(reservations, _NOTICE_SECONDS if expected else 2.0)  # what is free is reported a little late

    def options(self, node: str) -> dict[str, Any]:
        """Those of the node's actor, which is its rank 0."""
        reservation = self._nodes[node]
        return {
            "num_gpus": reservation.gpus_per_node,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._groups[reservation], 0),
        }

    def gpus(self, node: str) -> list[str] | None:
        """None, as Ray gives each rank its GPU."""
        return None

    def remove(self, node: str) -> None:
        reservation = self._nodes.pop(node, None)
        if reservation and reservation not in self._nodes.values():
            ray.util.remove_placement_group(self._groups.pop(reservation))

    def nodes(self) -> list[str]:
        return list(self._nodes)

    def _default_gpus(self, demands: Mapping[str, Demand], hosts: list[Host]) -> int:
        if self._may_grow:
            return sum(demand.num_ranks for demand in demands.values())
        return max(fewest_gpus(demands), sum(int(host.free.get("GPU", 0)) for host in hosts))

    def _wait(self, reservations: list[Reservation], patience: float) -> None:
        began = time.monotonic()
        deadline, announced = began + patience, False
        ready = {self._groups[reservation].ready(): reservation for reservation in reservations}
        while pending := ray.wait(list(ready), num_returns=len(ready), timeout=1)[1]:
            shortage = describe_shortage([ready[reference] for reference in pending], self._hosts())
            if self._may_grow and _hosts_are_coming():
                deadline = min(time.monotonic() + patience, began + _AUTOSCALER_TIMEOUT)
                if not announced:
                    logger.warning("waiting for Ray's autoscaler, as there is %s", shortage)
                announced = True
            if self._closed.is_set() or time.monotonic() > deadline:
                raise LaunchError(shortage)

    def _hosts(self) -> list[Host]:
        free = available_resources_per_node()
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        return [
            Host(ray_node, node["NodeManagerAddress"], node["Labels"], free.get(ray_node, node["Resources"]))
            for ray_node, node in nodes.items()
            if self._only_host in (None, ray_node)
        ]


def _hosts_are_coming() -> bool:
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    return bool(status.pending_launches or status.pending_nodes)
