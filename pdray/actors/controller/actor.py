"""The Ray face of the controller, which is on no request's path."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable
from functools import cached_property
from typing import Any

from pdray.actors.controller.driver import HEARTBEAT_SECONDS, ControllerDriver
from pdray.actors.weights.groups import Groups
from pdray.actors.weights.updates import Updates
from pdray.core.controller.coordinator import DRAIN_TIMEOUT
from pdray.protocol.cluster import PAUSE_MODES, Counters, NodeResources, PauseMode, Readings, Report, Role, View
from pdray.protocol.deployment import Deployment, EngineInfo
from pdray.protocol.errors import EngineUnavailableError, LaunchError, PdrayError
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.updates import Broadcast, Bucket, Commit, Grant, TrainerGroup, Writer
from pdray.runtime.controller_api import ControllerApi

_REPORT_PATIENCE = 0.5
_SUPERVISOR_POLL_SECONDS = 5.0
_SHOWN_COUNTERS = [field for field in Counters.__struct_fields__ if field != "oldest_since"]  # a node's own clock


class ControllerActor:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._scales_wanted: asyncio.Queue[tuple[str, dict[Role, int | None]]] = asyncio.Queue()
        self._scales_done: dict[str, asyncio.Future[PdrayError | None]] = {}

    # Ray runs __init__ outside the actor's event loop, which these need.
    @cached_property
    def _cluster(self) -> ControllerDriver:
        return ControllerDriver(self._deployment)

    @cached_property
    def _updates(self) -> Updates:
        return Updates(self._cluster, self._deployment)

    @cached_property
    def _groups(self) -> Groups:
        return Groups(self._deployment)

    async def launch_progress(self, names: list[str]) -> float | None:
        """How much of the weights these new nodes have loaded, or None once they all serve."""
        coordinator, reports = self._cluster.coordinator, self._cluster.reports

        def all_serve() -> bool:
            records = coordinator.membership.records
            return coordinator.cluster_state.launched and not any(coordinator.problem(records[name]) for name in names)

        await self._cluster.until(lambda: coordinator.recovered)
        await self._briefly_until(all_serve, 0.2)
        for name in names:
            record = coordinator.membership.records[name]
            if reason := record.join_error or coordinator.membership.fault(record):
                raise LaunchError(f"{name} could not start: {reason}")
        return (
            None if all_serve() else sum(reports[name].load_progress for name in names if name in reports) / len(names)
        )

    async def ping(self) -> None:
        """Shows that this controller has started."""

    async def info(self) -> EngineInfo:
        cluster = self._cluster
        await cluster.until(lambda: cluster.coordinator.cluster_state.launched and self._pool_sizes())
        return EngineInfo(self._deployment, min(self._pool_sizes()) * PAGE_TOKENS)

    async def view(self, seen: View | None = None) -> View:
        """Waits a heartbeat for something other than loads to differ from `seen`."""
        coordinator = self._cluster.coordinator
        await self._cluster.until(lambda: coordinator.recovered)
        if seen:
            await self._briefly_until(lambda: coordinator.view(seen.loads) != seen, HEARTBEAT_SECONDS)
        return coordinator.view({name: report.counters.load for name, report in self._cluster.reports.items()})

    async def nodes(self) -> list[dict[str, Any]]:
        await self._cluster.refresh(_REPORT_PATIENCE)
        coordinator = self._cluster.coordinator
        return [
            {
                "name": name,
                "role": report.role,
                "state": report.status.state,
                "host": report.host,
                "pid": report.pid,
                "weight_version": report.status.version.name if report.status.version else None,
                **{field: getattr(report.counters, field) for field in _SHOWN_COUNTERS},
            }
            for name, record in coordinator.membership.records.items()
            if (report := self._cluster.reports.get(name))
            and not (record.gone or coordinator.cluster_state.is_evicted(report.id))
        ]

    async def record(self, client: str, number: int, readings: Readings, wait: bool) -> None:
        """Takes a client's counts. With `wait`, it returns once the next controller would have them too."""
        metrics_publisher = self._cluster.metrics_publisher
        metrics_publisher.on_batch(client, number, readings)
        if wait:
            await metrics_publisher.until_stored()

    async def pause(self, mode: PauseMode, drain_timeout: float) -> None:
        await self._cluster.run(self._cluster.coordinator.pause(mode, drain_timeout))

    async def resume(self) -> None:
        try:
            await self._updates.commit_pending()
        finally:
            await self._cluster.run(self._cluster.coordinator.resume())

    async def flush_cache(self) -> None:
        await self._cluster.run(self._cluster.coordinator.flush_cache())

    async def rename(self, weight_version: str) -> None:
        if not self._updates.name_pending(weight_version):
            await self._cluster.run(self._cluster.coordinator.rename(weight_version))

    async def scale(self, prefill: int | None, decode: int | None) -> None:
        """Passes the wish to the supervisor, which comes back with `drain_nodes` and `resize`."""
        wish = uuid.uuid4().hex
        done = self._scales_done[wish] = asyncio.get_running_loop().create_future()
        self._scales_wanted.put_nowait((wish, {"prefill": prefill, "decode": decode}))
        if error := await done:
            raise error

    async def next_scale(self) -> tuple[str, dict[Role, int | None]] | None:
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(self._scales_wanted.get(), _SUPERVISOR_POLL_SECONDS)
        return None

    async def finish_scale(self, wish: str, error: PdrayError | None) -> None:
        if done := self._scales_done.pop(wish, None):  # or it was made to this controller's predecessor
            done.set_result(error)

    async def resize(self, node_resources: dict[str, NodeResources]) -> None:
        await self._cluster.run(self._cluster.coordinator.resize(node_resources, frozenset()))

    async def drain_nodes(self, node_resources: dict[str, NodeResources], leaving: frozenset[str]) -> None:
        """Returns when they may be killed. A request that is still on one then goes on elsewhere."""
        cluster, coordinator = self._cluster, self._cluster.coordinator
        await cluster.run(coordinator.resize(node_resources, leaving))
        await asyncio.sleep(HEARTBEAT_SECONDS)  # for clients to hear of it
        await cluster.refresh(_REPORT_PATIENCE)

        def is_done(report: Report) -> bool:
            frozen = report.role == "decode" and coordinator.cluster_state.gate in PAUSE_MODES
            return frozen or report.counters.load == 0 or coordinator.cluster_state.is_evicted(report.id)

        def may_go() -> bool:
            return all(is_done(cluster.reports[name]) for name in leaving if name in cluster.reports)

        await self._briefly_until(may_go, DRAIN_TIMEOUT)
        if all(record.id.name in leaving for record in coordinator.membership.holders(coordinator.cluster_state)):
            await self.resize(node_resources)
            raise EngineUnavailableError("the nodes that would leave are the only ones that hold the weights")

    async def begin_update(self, owner: str) -> None:
        await self._updates.begin(owner)

    async def stage_from_disk(self, bucket: Bucket, folder: str) -> str:
        return await self._updates.stage_from_disk(bucket, folder)

    async def grant(self, bucket: Bucket, writer: Writer) -> Grant:
        return await self._updates.grant(bucket, writer)

    async def renew_grant(self, grant: str) -> None:
        await self._updates.renew(grant)

    async def finish_grant(self, grant: str, bucket: Bucket, names: list[str]) -> str:
        return await self._updates.finish_grant(grant, bucket, names)

    async def abandon_grant(self, grant: str, unfinished: list[str]) -> None:
        await self._updates.abandon_grant(grant, unfinished)

    async def commit_update(self, owner: str, commit: Commit) -> None:
        await self._updates.commit(owner, commit)

    async def discard_update(self, owner: str) -> None:
        await self._updates.discard(owner)

    async def checksums(self) -> dict[str, str]:
        return await self._updates.checksums()

    async def join_group(self, group: TrainerGroup) -> None:
        await self._groups.join(group)

    async def receive_broadcast(self, group_name: str, broadcast: Broadcast) -> None:
        await self._groups.receive(group_name, broadcast)

    async def leave_group(self, group_name: str) -> None:
        await self._groups.leave(group_name)

    async def _briefly_until(self, condition: Callable[[], object], seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._cluster.until(condition), seconds)

    def _pool_sizes(self) -> list[int]:
        """In pages. Under data-parallel attention a node has a pool for each rank, and a request lives in one."""
        totals = (report.counters.pages_total for report in self._cluster.reports.values())
        return [pages // self._deployment.settings.dp_attention for pages in totals if pages]


_IMPLEMENTS: type[ControllerApi] = ControllerActor  # so that mypy holds the two together
