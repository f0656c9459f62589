"""Runs the controller's state machine against real nodes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, get_args

import ray
from ray.exceptions import RayError, RayTaskError

from pdray.actors.controller.metrics_publisher import MetricsPublisher
from pdray.core.controller.coordinator import Coordinator, Join, Kill, Operation
from pdray.protocol.cluster import ClusterState, NodeId, Report, Role
from pdray.protocol.deployment import CONTROLLER, Deployment
from pdray.protocol.errors import EngineUnavailableError, PdrayError, WeightUpdateError
from pdray.protocol.updates import Writer
from pdray.runtime.directory import actor_names, find_actor, load, store

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
_RETRY_SECONDS = 0.25


class ControllerDriver:
    def __init__(self, deployment: Deployment) -> None:
        parts = [part for engine, part in actor_names() if engine == deployment.name]
        roles = {part: role for part in parts for role in get_args(Role) if part.startswith(f"{role}-")}
        timeout = deployment.settings.node_timeout
        self.coordinator = Coordinator(roles, deployment.node_resources, term=time.time_ns(), node_timeout=timeout)
        if stored := load(deployment.name, "orders", ClusterState):  # every node may have died with the last controller
            self.coordinator.recall(CONTROLLER, stored)
        self.reports: dict[str, Report] = {}
        self.metrics_publisher = MetricsPublisher(deployment, self.coordinator)
        self._deployment = deployment
        self._actors: dict[str, Any] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._announced = ClusterState()
        self._advanced_at = time.monotonic()
        self._advanced = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self.spawn(self._keep_time())
        self.spawn(self.metrics_publisher.run())
        self._follow_records()

    async def run(self, operation: Operation) -> None:
        self._advance()
        await self.until(lambda: operation.done)
        if operation.error:
            raise operation.error

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._advanced.wait()

    async def refresh(self, patience: float) -> None:
        """Asks every node for a report. The last one stands for any that is slow to answer."""

        async def ask(name: str) -> None:
            with contextlib.suppress(RayError, TimeoutError):
                self.reports[name] = await asyncio.wait_for(self._actors[name].report.remote(), patience)

        await asyncio.gather(*map(ask, self._actors))

    async def weights_task(self, node: NodeId, task: str, *arguments: object) -> Any:
        """Runs a method of a node's `RankWeights`, for as long as that node stays sound."""
        membership = self.coordinator.membership
        if node.name not in self._actors:
            raise WeightUpdateError(f"{node.name} was removed")
        call = self._actors[node.name].run_weights_task.remote(node.incarnation, task, *arguments)
        future = asyncio.wrap_future(call.future())
        while not (await asyncio.wait([future], timeout=_RETRY_SECONDS))[0]:
            record = membership.records.get(node.name)
            if fault := membership.fault(record) if record else "it was removed":
                future.add_done_callback(lambda done: done.exception())
                raise WeightUpdateError(f"{node.name} was lost: {fault}")
        try:
            return future.result()
        except RayTaskError as error:
            prefix = "" if isinstance(error.cause, PdrayError) else f"{node.name}: "
            raise WeightUpdateError(f"{prefix}{error.cause}") from None
        except RayError:
            raise WeightUpdateError(f"{node.name} was lost: its process has gone") from None

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _follow_records(self) -> None:
        records = self.coordinator.membership.records
        for name in self._watchers.keys() - records.keys():
            self._watchers.pop(name).cancel()
            self._actors.pop(name, None)
            self.reports.pop(name, None)
        for name in records.keys() - self._watchers.keys():
            try:
                self._actors[name] = find_actor(self._deployment.name, name)
                self._watchers[name] = self.spawn(self._watch(name))
            except EngineUnavailableError:  # it was killed for good, and its seat is about to go
                records[name].gone = True

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS / 2)
            self._advance()

    async def _watch(self, name: str) -> None:
        actor, coordinator = self._actors[name], self.coordinator
        while True:
            try:
                report, cluster_state = await actor.enlist.remote(coordinator.term, self._deployment)
                coordinator.recall(name, cluster_state)
                enlisted = report.id
                while report.id == enlisted:
                    self._on_report(report)
                    if coordinator.recovered and report.status.serial < coordinator.cluster_state.serial:
                        actor.obey.remote(coordinator.cluster_state)
                    wait = HEARTBEAT_SECONDS if coordinator.cluster_state.launched else _RETRY_SECONDS
                    report = await actor.report.remote(report.status, wait, report.counters.is_idle)
            except RayError:
                coordinator.membership.records[name].gone = True
                self._advance()
                await asyncio.sleep(_RETRY_SECONDS)

    def _on_report(self, report: Report) -> None:
        self.reports[report.id.name] = report
        self.coordinator.membership.on_report(report)
        self.metrics_publisher.on_report(report)
        self._advance()

    def _advance(self) -> None:
        coordinator, now = self.coordinator, time.monotonic()
        elapsed, self._advanced_at = now - self._advanced_at, now
        effects = coordinator.advance(elapsed)
        self._follow_records()
        self.metrics_publisher.on_advance()
        for effect in effects:
            match effect:
                case Kill(node) if node.name in self._actors:
                    reason = coordinator.problem(coordinator.membership.records[node.name]) or "evicted"
                    logger.warning("node=%s: replacing it: %s", node.name, reason)
                    ray.kill(self._actors[node.name], no_restart=False)
                case Join():
                    self.spawn(self._join(effect))
        if coordinator.recovered and coordinator.cluster_state is not self._announced:
            self._announced = coordinator.cluster_state
            store(self._deployment.name, "orders", coordinator.cluster_state)
            for actor in self._actors.values():
                actor.obey.remote(coordinator.cluster_state)
        self._advanced.set()
        self._advanced.clear()

    def _as_writer(self, node: NodeId) -> Writer:
        report = self.reports.get(node.name)
        if report is None or report.status.endpoint is None:
            raise WeightUpdateError(f"{node.name} was lost")
        return Writer(report.status.endpoint.machine, report.pid)

    async def _join(self, join: Join) -> None:
        node, source, version = join
        try:
            if source is None:
                await self.weights_task(node, "load_checkpoint", version)
            else:
                await self.weights_task(node, "discard")
                endpoint = await self.weights_task(node, "open_to", self._as_writer(source))
                await self.weights_task(source, "send_to", endpoint)
                await self.weights_task(node, "install_from_peer", version)
        except WeightUpdateError as error:
            if (record := self.coordinator.membership.records.get(node.name)) and record.id == node:
                record.join_error = str(error)
            self._advance()
