"""The transaction that stages and checks new weights on every node before any of them changes."""

import asyncio
import contextlib
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from pdray.actors.controller.driver import ControllerDriver
from pdray.core.controller.coordinator import Operation
from pdray.metrics.catalogue import UPDATE_TIME, UPDATES
from pdray.protocol.cluster import NodeId
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import EngineUnavailableError, PdrayError, WeightUpdateError
from pdray.protocol.updates import BROADCAST_OWNER, Bucket, Commit, Grant, Writer
from pdray.protocol.weight_layout import WeightLayout
from pdray.runtime.directory import load, store

GRANT_SECONDS = 10.0
_TURN_TIMEOUT = 1800.0


class _NotStarted(Exception):
    """A refusal that leaves the open update, which may be another caller's, as it is."""


@dataclass
class _Update:
    owner: str
    nodes: list[NodeId]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    names: set[str] = field(default_factory=set)
    weight_version: str | None = None
    whole: bool = False  # one call stages and commits it, so it is no business of a continue
    lapsed: bool = False  # its writer was lost
    announced: bool = False  # only an explicit end or a continue commits it
    began_at: float = field(default_factory=time.monotonic)
    seconds: dict[str, float] = field(default_factory=dict)  # by phase


class Updates:
    """One update is open at a time, and one caller works on it at a time. Any failure discards it."""

    def __init__(self, cluster: ControllerDriver, deployment: Deployment) -> None:
        self._cluster, self._engine, self._layout = cluster, deployment.name, WeightLayout(deployment.spec)
        self._tally = cluster.metrics_publisher.metrics_store.tally
        self._open: _Update | None = None
        if lost := load(self._engine, "open_update", str):  # with the last controller, and a continue must say so
            self._open = _Update("", [], lost, lapsed=True)
        self._committed: deque[str] = deque(maxlen=1024)
        self._broadcast_failed = False
        self._lock = asyncio.Lock()
        self._grant: str | None = None  # while set, the lock is held on behalf of a remote writer
        self._renewed_at = 0.0

    async def begin(self, owner: str) -> None:
        async with self._turn():
            await self._discard()
            self._broadcast_failed = False
            (await self._update_for(Bucket(owner))).announced = True

    async def stage_from_disk(self, bucket: Bucket, folder: str) -> str:
        async with self._turn():
            update = await self._update_for(bucket)
            staged = await self._on_nodes(update, "read_checkpoint", folder)
            await self._add(update, bucket, set.intersection(*map(set, staged)))
        return update.id

    async def grant(self, bucket: Bucket, writer: Writer) -> Grant:
        async with self._turn():
            update = await self._update_for(bucket)
            try:
                grant = Grant(uuid.uuid4().hex, await self._on_nodes(update, "open_to", writer))
            except WeightUpdateError:
                await self._on_nodes(update, "writer_left", [])
                raise
            self._grant, self._renewed_at = grant.id, time.monotonic()
        self._cluster.spawn(self._revoke_if_lapsed(grant.id, update))
        return grant

    async def renew(self, grant: str) -> None:
        if grant == self._grant:
            self._renewed_at = time.monotonic()

    async def finish_grant(self, grant: str, bucket: Bucket, names: list[str]) -> str:
        async with self._turn(grant):
            update = self._open
            assert update is not None
            await self._on_nodes(update, "accept", names)
            await self._add(update, bucket, set(names))
        return update.id

    async def abandon_grant(self, grant: str, unfinished: list[str]) -> None:
        """`unfinished` names the agents in which a write may yet land."""
        async with self._turn(grant):
            if self._open:
                await self._on_nodes(self._open, "writer_left", unfinished)
            await self._discard()

    async def commit(self, owner: str, commit: Commit) -> None:
        async with self._turn():
            if update := self._owned_by(owner):
                await self._commit(update, commit)
                return
        raise WeightUpdateError("this caller has nothing staged: it failed, was committed, or another replaced it")

    async def commit_pending(self) -> None:
        """What a continue does first."""
        try:
            if self._open and not self._open.whole:
                await self._cluster.until(lambda: self._cluster.coordinator.recovered)
                async with self._turn():
                    if self._open and self._open.id == self._cluster.coordinator.cluster_state.update_id:
                        self._set_open(None)  # the last controller got past its commit point
                    elif self._open:
                        await self._commit(self._open, Commit())
        finally:
            self._broadcast_failed = False

    async def discard(self, owner: str) -> None:
        async with self._turn():
            if self._owned_by(owner):
                await self._discard()
            self._broadcast_failed &= owner != BROADCAST_OWNER

    def name_pending(self, weight_version: str) -> bool:
        """Names the update that is being staged, if there is one."""
        if self._open is None or self._open.whole:
            return False
        self._open.weight_version = weight_version
        return True

    async def checksums(self) -> dict[str, str]:
        await self._take_lock()
        try:
            nodes = [member.id for member in self._cluster.coordinator.cluster_state.members]
            sums = await asyncio.gather(*(self._cluster.weights_task(node, "checksum") for node in nodes))
            return {node.name: checksum for node, checksum in zip(nodes, sums, strict=True)}
        finally:
            self._lock.release()

    @contextlib.asynccontextmanager
    async def _turn(self, grant: str | None = None) -> AsyncIterator[None]:
        if grant is None:
            await self._take_lock()
        elif grant != self._grant:
            raise WeightUpdateError(f"the update was discarded: its writer was silent for {GRANT_SECONDS:g} s")
        self._grant = None
        try:
            yield
        except _NotStarted as error:
            raise WeightUpdateError(str(error)) from None
        except PdrayError:
            await self._discard()
            raise
        finally:
            if self._grant is None:
                self._lock.release()

    async def _take_lock(self) -> None:
        try:
            await asyncio.wait_for(self._lock.acquire(), _TURN_TIMEOUT)
        except TimeoutError:
            raise WeightUpdateError(f"another update has been under way for over {_TURN_TIMEOUT:g} s") from None

    async def _revoke_if_lapsed(self, grant: str, update: _Update) -> None:
        await self._cluster.until(lambda: self._grant != grant or time.monotonic() - self._renewed_at > GRANT_SECONDS)
        if self._grant == grant:
            async with self._turn(grant):
                await self._discard()
                # Nobody has been told, so it stays open, and empty, for the next continue to report.
                self._set_open(None if update.whole else _Update(update.owner, update.nodes, lapsed=True))

    def _owned_by(self, owner: str) -> _Update | None:
        return self._open if self._open and self._open.owner == owner else None

    async def _update_for(self, bucket: Bucket) -> _Update:
        update = None if bucket.commit else self._owned_by(bucket.owner)
        if update and update.lapsed:
            update = None
        if update and bucket.weight_version and update.weight_version not in (None, bucket.weight_version):
            update = None  # what was staged is left over from an earlier version
        self._require_whole_sequence(bucket, update)
        if update is None:
            update = _Update(bucket.owner, await self._targets(), whole=bucket.commit is not None)
            self._count_discard()
            self._set_open(update)
            await self._on_nodes(update, "discard", update.id)
        update.weight_version = bucket.weight_version or update.weight_version
        return update

    def _require_whole_sequence(self, bucket: Bucket, update: _Update | None) -> None:
        """Refuses a bucket that would silently begin an update in the middle of its owner's tensors."""
        cluster_state = self._cluster.coordinator.cluster_state
        if bucket.adds_to not in (None, update.id if update else None, cluster_state.update_id, *self._committed):
            raise _NotStarted("what this caller had staged was replaced or lost; stage all of it again")
        # With no pause and no version, nothing tells the rest of a failed round from the start of the next.
        unmarked = bucket.commit_when_complete and not (cluster_state.caller_paused or bucket.weight_version)
        if unmarked and self._broadcast_failed:
            raise _NotStarted("an earlier bucket failed; call continue_generation, then send every bucket again")

    def _set_open(self, update: _Update | None) -> None:
        self._open = update
        store(self._engine, "open_update", update.id if update and not update.whole else "")

    async def _targets(self) -> list[NodeId]:
        """The nodes that serve, or if none is left, those that wait for weights."""
        coordinator = self._cluster.coordinator
        await self._cluster.run(coordinator.settle())
        membership, cluster_state = coordinator.membership, coordinator.cluster_state
        records = membership.holders(cluster_state) or [
            s for s in membership.active(cluster_state) if not membership.fault(s)
        ]
        if not records:
            raise EngineUnavailableError("no node is ready to take weights")
        return [record.id for record in records]

    async def _add(self, update: _Update, bucket: Bucket, names: set[str]) -> None:
        update.names |= names
        update.seconds["stage"] = time.monotonic() - update.began_at
        if bucket.commit:
            await self._commit(update, bucket.commit)
        elif update.announced:
            return
        elif not update.names:  # only tensors that the model ignores
            self._set_open(None)
            self._committed.append(update.id)
        elif bucket.commit_when_complete and not (
            self._cluster.coordinator.cluster_state.caller_paused or self._layout.missing(update.names)
        ):
            await self._commit(update, Commit())

    async def _commit(self, update: _Update, commit: Commit) -> None:
        coordinator = self._cluster.coordinator
        missing = self._layout.missing(update.names)
        if missing and not (commit.partial and update.names and coordinator.cluster_state.members):
            listed = ", ".join(missing[:20]) + (", ..." if len(missing) > 20 else "")
            raise WeightUpdateError(f"the update was discarded, as it lacks {len(missing)} tensors: {listed}")
        update.nodes = [node for node in update.nodes if not coordinator.cluster_state.is_evicted(node)]
        began_at = time.monotonic()
        await self._on_nodes(update, "seal", update.id)
        update.seconds["check"] = time.monotonic() - began_at
        name = update.weight_version if commit.weight_version is None else commit.weight_version
        operation = coordinator.commit(update.id, name, commit.mode, commit.keep_pause)
        self._cluster.spawn(self._record_commit(update, operation, time.monotonic()))
        try:
            await self._cluster.run(operation)
        finally:
            if coordinator.cluster_state.update_id == update.id:  # past the commit point, nothing is discarded
                self._set_open(None)
                self._committed.append(update.id)
                self._broadcast_failed = False

    async def _record_commit(self, update: _Update, operation: Operation, began_at: float) -> None:
        coordinator, committed = self._cluster.coordinator, False
        ends = {
            "pause": lambda: operation.done or coordinator.cluster_state.update_id == update.id,
            "commit": lambda: operation.done or coordinator.cluster_state.gate == "open",
            "resume": lambda: operation.done,
        }
        for phase, has_ended in ends.items():
            await self._cluster.until(has_ended)
            committed |= coordinator.cluster_state.update_id == update.id
            update.seconds[phase], began_at = (now := time.monotonic()) - began_at, now
        if committed:
            self._tally.add(UPDATES, label="committed")
            for phase, seconds in update.seconds.items():
                self._tally.observe(UPDATE_TIME, seconds, label=phase)

    def _count_discard(self) -> None:
        if self._open and not self._open.lapsed:
            self._tally.add(UPDATES, label="discarded")

    async def _discard(self) -> None:
        self._count_discard()
        if update := self._open:
            self._set_open(None)
            self._broadcast_failed |= update.owner == BROADCAST_OWNER
            with contextlib.suppress(WeightUpdateError):
                await self._on_nodes(update, "discard")

    async def _on_nodes(self, update: _Update, task: str, *arguments: object) -> list[Any]:
        calls = [self._cluster.weights_task(node, task, *arguments) for node in update.nodes]
        results = await asyncio.gather(*calls, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results
