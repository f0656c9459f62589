"""Runs the controller's state machine against real nodes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, get_args

import ray
from ray.exceptions import RayError, RayTaskError

from pdray.actors.controller.metrics_publisher import MetricsPublisher
from pdray.actors.node.actor import NodeActor
from pdray.core.controller.context import ControllerEffect, Kill, RunTask, UpdateEnded
from pdray.core.controller.controller import Controller
from pdray.core.controller.operation import Steps
from pdray.protocol.cluster import HEARTBEAT_SECONDS, ClusterState, Report, Role, state_at_launch
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import EngineUnavailableError, PdrayError, WeightUpdateError
from pdray.protocol.requests import Version
from pdray.protocol.weight_layout import WeightLayout
from pdray.runtime.directory import load, parts_of, store
from pdray.runtime.remote import Remote

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_STATE_KEY = "cluster_state"

T = TypeVar("T")


class ControllerDriver:
    def __init__(self, deployment: Deployment) -> None:
        settings, layout = deployment.settings, WeightLayout(deployment.spec)
        at_launch = state_at_launch(
            deployment.node_resources,
            Version(0, settings.weight_version),
            start_asleep=settings.start_asleep,
            load_weights=settings.load_weights,
        )
        # Every node may have died with the last controller, so Ray's head keeps the state too.
        self._announced = load(deployment.name, _STATE_KEY, ClusterState) or at_launch
        self.controller = Controller(
            {part: role for part in parts_of(deployment.name) for role in get_args(Role) if part.startswith(role)},
            self._announced,
            {name: layout.whole(name) for name in layout.shapes},
            term=time.time_ns(),
            node_timeout=settings.node_timeout,
        )
        self.reports: dict[str, Report] = {}
        self.metrics_publisher = MetricsPublisher(deployment, self.controller)
        self._deployment = deployment
        self._nodes: dict[str, Remote[NodeActor]] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._advanced_at = time.monotonic()
        self._advanced = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawn(self._keep_time())
        self._spawn(self.metrics_publisher.run())
        self._follow_records()

    async def run(self, call: Callable[[Controller], Steps[T]]) -> T:
        operation = self.controller.start(call(self.controller))
        self._advance()
        await self.until(lambda: operation.done)
        return operation.result()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._advanced.wait()

    async def refresh(self, patience: float) -> None:
        """Asks every node for a report. The last one stands for any that is slow to answer."""

        async def ask(name: str, node: Remote[NodeActor]) -> None:
            with contextlib.suppress(RayError, TimeoutError):
                self.reports[name] = await asyncio.wait_for(node.call(NodeActor.report), patience)

        await asyncio.gather(*(ask(name, node) for name, node in self._nodes.items()))

    def _advance(self) -> None:
        controller, now = self.controller, time.monotonic()
        elapsed, self._advanced_at = now - self._advanced_at, now
        effects = controller.advance(elapsed)
        self._follow_records()
        if controller.state is not self._announced and controller.recovered:
            self._announced = controller.state
            store(self._deployment.name, _STATE_KEY, controller.state)
            for node in self._nodes.values():
                node.send(NodeActor.obey, controller.state)
        for effect in effects:
            self._perform(effect)
        self.metrics_publisher.on_advance()
        self._advanced.set()
        self._advanced.clear()

    def _perform(self, effect: ControllerEffect) -> None:
        match effect:
            case Kill(node, reason) if node.name in self._nodes:
                logger.warning("node=%s: replacing it: %s", node.name, reason)
                ray.kill(self._nodes[node.name].handle, no_restart=False)
            case RunTask(node=node) if node.name in self._nodes:
                self._spawn(self._run_task(self._nodes[node.name], effect))
            case UpdateEnded():
                self.metrics_publisher.on_update_ended(effect)

    async def _run_task(self, actor: Remote[NodeActor], call: RunTask) -> None:
        controller, (number, node, task) = self.controller, call
        try:
            reply = await actor.call(NodeActor.run_weight_task, node.incarnation, controller.term, task)
            if reply is not None:
                controller.on_reply(number, reply)
        except RayTaskError as error:
            prefix = "" if isinstance(error.cause, PdrayError) else f"{node.name}: "
            controller.on_reply(number, WeightUpdateError(f"{prefix}{error.cause}"))
        except RayError:
            if not controller.membership.loss(node):  # or its successor would be taken for gone
                controller.on_gone(node.name)
        self._advance()

    def _follow_records(self) -> None:
        records = self.controller.membership.records
        for name in self._watchers.keys() - records.keys():
            self._watchers.pop(name).cancel()
            self._nodes.pop(name, None)
            self.reports.pop(name, None)
        for name in records.keys() - self._watchers.keys():
            try:
                self._nodes[name] = Remote.find(self._deployment.name, name)
                self._watchers[name] = self._spawn(self._watch(name))
            except EngineUnavailableError:  # it was killed for good, and its record is about to go
                self.controller.on_gone(name)

    async def _watch(self, name: str) -> None:
        node, controller = self._nodes[name], self.controller
        while True:
            try:
                report, state = await node.call(NodeActor.enlist, controller.term, self._deployment)
                controller.recall(name, state)
                enlisted = report.id
                while report.id == enlisted:
                    self._on_report(report)
                    if controller.recovered and report.status.serial < controller.state.serial:
                        node.send(NodeActor.obey, controller.state)
                    wait = HEARTBEAT_SECONDS if controller.state.launched else _RETRY_SECONDS
                    report = await node.call(NodeActor.report, report.status, wait, report.counters.is_idle)
            except RayError:
                controller.on_gone(name)
                self._advance()
                await asyncio.sleep(_RETRY_SECONDS)

    def _on_report(self, report: Report) -> None:
        self.reports[report.id.name] = report
        self.controller.on_report(report)
        self.metrics_publisher.on_report(report)
        self._advance()

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS / 2)
            self._advance()

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
