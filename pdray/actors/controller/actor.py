"""The Ray face of the controller, which is on no request's path."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable
from functools import cached_property
from typing import Any

from pdray.actors.controller.driver import ControllerDriver
from pdray.actors.weights.groups import Groups
from pdray.core.controller.controller import Controller
from pdray.protocol.aborts import AbortInquiry, AbortNews
from pdray.protocol.adapter import BaseSums
from pdray.protocol.cluster import HEARTBEAT_SECONDS, Counters, NodeResources, PauseMode, Readings, Role, View
from pdray.protocol.deployment import Deployment, EngineInfo
from pdray.protocol.errors import LaunchError, PdrayError
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.sleep import Dropping, Tags
from pdray.protocol.updates import Broadcast, Bucket, Commit, Grant, GrantId, JointCall, TrainerGroup, Writer, Written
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
    def _driver(self) -> ControllerDriver:
        return ControllerDriver(self._deployment)

    @cached_property
    def _groups(self) -> Groups:
        return Groups(self._deployment)

    async def launch_progress(self, names: list[str]) -> float | None:
        """How much of the weights these new nodes have loaded, or None once they all serve."""
        controller, reports = self._driver.controller, self._driver.reports

        def all_serve() -> bool:
            records = controller.membership.records
            return controller.state.launched and not any(controller.problem(records[name]) for name in names)

        await self._driver.until(lambda: controller.recovered)
        await self._briefly_until(all_serve, 0.2)
        for name in names:
            record = controller.membership.records[name]
            if reason := record.join_error or controller.membership.fault(record):
                raise LaunchError(f"{name} could not start: {reason}")
        return (
            None if all_serve() else sum(reports[name].load_progress for name in names if name in reports) / len(names)
        )

    async def ping(self) -> None:
        """Shows that this controller has started."""

    async def info(self) -> EngineInfo:
        driver = self._driver
        await driver.until(lambda: driver.controller.state.launched and self._pool_sizes())
        return EngineInfo(self._deployment, min(self._pool_sizes()) * PAGE_TOKENS)

    async def view(self, seen: View | None = None) -> View:
        """Waits a heartbeat for something other than loads to differ from `seen`."""
        controller = self._driver.controller
        await self._driver.until(lambda: controller.recovered)
        if seen:
            await self._briefly_until(lambda: controller.view(seen.loads) != seen, HEARTBEAT_SECONDS)
        return controller.view({name: report.counters.load for name, report in self._driver.reports.items()})

    async def nodes(self) -> list[dict[str, Any]]:
        await self._driver.refresh(_REPORT_PATIENCE)
        controller = self._driver.controller
        return [
            {
                "name": name,
                "role": report.role,
                "state": "sleeping"
                if report.status.state == "serving" and report.status.released
                else report.status.state,
                "host": report.host,
                "pid": report.pid,
                "weight_version": report.status.version.name if report.status.version else None,
                **{field: getattr(report.counters, field) for field in _SHOWN_COUNTERS},
            }
            for name, record in controller.membership.records.items()
            if (report := self._driver.reports.get(name))
            and not (record.gone or controller.state.is_evicted(report.id))
        ]

    async def record(self, client: str, number: int, readings: Readings, wait: bool) -> None:
        """Takes a client's counts. With `wait`, it returns once the next controller would have them too."""
        metrics_publisher = self._driver.metrics_publisher
        metrics_publisher.on_batch(client, number, readings)
        if wait:
            await metrics_publisher.until_stored()

    async def abort(self, rid: str | None) -> None:
        await self._driver.run(lambda controller: controller.abort(rid))

    async def read_aborts(self, inquiry: AbortInquiry) -> AbortNews:
        return await self._driver.run(lambda controller: controller.read_aborts(inquiry))

    async def pause(self, mode: PauseMode, drain_timeout: float) -> None:
        await self._driver.run(lambda controller: controller.pause(mode, drain_timeout))

    async def resume(self, owners: list[str]) -> None:
        await self._driver.run(lambda controller: controller.resume(owners))

    async def flush_cache(self, retract: bool = False) -> None:
        await self._driver.run(lambda controller: controller.flush_cache(retract))

    async def sleep(self, tags: Tags, dropping: Dropping, mode: PauseMode) -> None:
        with self._driver.metrics_publisher.timing("sleep"):
            await self._driver.run(lambda controller: controller.sleep(tags, dropping, mode))

    async def wake(self, tags: Tags) -> None:
        with self._driver.metrics_publisher.timing("wake"):
            await self._driver.run(lambda controller: controller.wake(tags))

    async def rename(self, weight_version: str, owner: str | None) -> None:
        await self._driver.run(lambda controller: controller.rename(weight_version, owner))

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
        await self._driver.run(lambda controller: controller.resize(node_resources))

    async def drain_nodes(self, node_resources: dict[str, NodeResources], leaving: frozenset[str]) -> None:
        await self._driver.run(lambda controller: controller.drain_nodes(node_resources, leaving))

    async def begin_update(self, owner: str) -> None:
        await self._driver.run(lambda controller: controller.begin_update(owner))

    async def read_checkpoint(self, bucket: Bucket, folder: str) -> None:
        await self._driver.run(lambda controller: controller.read_checkpoint(bucket, folder))

    async def open_write(self, bucket: Bucket, writer: Writer) -> Grant:
        return await self._driver.run(lambda controller: controller.open_write(bucket, writer))

    async def compare_base(self, grant: GrantId, joint: JointCall | None, sums: BaseSums) -> list[str]:
        return await self._driver.run(lambda controller: controller.compare_base(grant, joint, sums))

    async def renew_write(self, grant: GrantId, num_sent: int) -> None:
        self._driver.controller.renew_write(grant, num_sent)

    async def finish_write(self, bucket: Bucket, grant: GrantId, written: Written) -> None:
        await self._driver.run(lambda controller: controller.finish_write(bucket, grant, written))

    async def abandon_write(self, owner: str, grant: GrantId, unfinished: list[str], lost_trainer: str | None) -> None:
        await self._driver.run(lambda controller: controller.abandon_write(owner, grant, unfinished, lost_trainer))

    async def commit_update(self, owners: list[str], commit: Commit) -> None:
        await self._driver.run(lambda controller: controller.commit_update(owners, commit))

    async def discard_update(self, owner: str) -> None:
        await self._driver.run(lambda controller: controller.discard_update(owner))

    async def commit_joint_call(self, call: JointCall, commit: Commit | None) -> None:
        await self._driver.run(lambda controller: controller.joint_calls.commit(call, commit))

    async def unload_adapter(self, owner: str, commit: Commit) -> None:
        await self._driver.run(lambda controller: controller.transaction.unload_adapter(owner, commit))

    async def fail_joint_call(self, call: JointCall, reason: str) -> PdrayError:
        return await self._driver.run(lambda controller: controller.joint_calls.fail(call, reason))

    async def checksums(self) -> dict[str, str]:
        return await self._driver.run(Controller.checksums)

    async def join_group(self, group: TrainerGroup) -> None:
        await self._groups.join(group)

    async def receive_broadcast(self, group_name: str, broadcast: Broadcast) -> None:
        await self._groups.receive(group_name, broadcast)

    async def leave_group(self, group_name: str) -> None:
        await self._groups.leave(group_name)

    async def _briefly_until(self, condition: Callable[[], object], seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._driver.until(condition), seconds)

    def _pool_sizes(self) -> list[int]:
        """In pages. Under data-parallel attention a node has a pool for each rank, and a request lives in one."""
        totals = (report.counters.pages_total for report in self._driver.reports.values())
        return [pages // self._deployment.settings.dp_attention for pages in totals if pages]


_IMPLEMENTS: type[ControllerApi] = ControllerActor  # so that mypy holds the two together
