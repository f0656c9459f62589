"""The transaction that stages and checks new weights on every node before any of them changes."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from pdray.actors.cluster import Cluster
from pdray.protocol.cluster import NodeId
from pdray.protocol.errors import EngineUnavailableError, PdrayError, WeightUpdateError
from pdray.protocol.updates import Bucket, Commit, Grant, Writer
from pdray.protocol.weight_layout import WeightLayout

GRANT_SECONDS = 10.0
_TURN_TIMEOUT = 1800.0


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


class Updates:
    """One update is open at a time, and one caller works on it at a time. Any failure discards it."""

    def __init__(self, cluster: Cluster, layout: WeightLayout) -> None:
        self._cluster, self._layout = cluster, layout
        self._open: _Update | None = None
        self._lock = asyncio.Lock()
        self._grant: str | None = None  # while set, the lock is held on behalf of a remote writer
        self._renewed_at = 0.0

    async def begin(self, owner: str) -> None:
        async with self._turn():
            await self._discard()
            (await self._update_for(Bucket(owner))).announced = True

    async def stage_from_disk(self, bucket: Bucket, folder: str) -> None:
        async with self._turn():
            update = await self._update_for(bucket)
            staged = await self._on_nodes(update, "read_checkpoint", folder)
            await self._add(update, bucket, set.intersection(*map(set, staged)))

    async def grant(self, bucket: Bucket, writer: Writer) -> Grant:
        async with self._turn():
            update = await self._update_for(bucket)
            grant = Grant(uuid.uuid4().hex, await self._on_nodes(update, "open_to", writer))
            self._grant, self._renewed_at = grant.id, time.monotonic()
        self._cluster.spawn(self._revoke_if_lapsed(grant.id, update))
        return grant

    async def renew(self, grant: str) -> None:
        if grant == self._grant:
            self._renewed_at = time.monotonic()

    async def finish_grant(self, grant: str, bucket: Bucket, names: list[str]) -> None:
        async with self._turn(grant):
            assert self._open is not None
            await self._on_nodes(self._open, "accept", names)
            await self._add(self._open, bucket, set(names))

    async def abandon_grant(self, grant: str, writes_ended: bool) -> None:
        async with self._turn(grant):
            if writes_ended and self._open:
                await self._on_nodes(self._open, "accept", [])
            await self._discard()

    async def commit(self, owner: str, commit: Commit) -> None:
        async with self._turn():
            if update := self._owned_by(owner):
                await self._commit(update, commit)
                return
        raise WeightUpdateError("this caller has nothing staged: it failed, was committed, or another replaced it")

    async def commit_pending(self) -> None:
        """What a continue does first."""
        if self._open and not self._open.whole:
            async with self._turn():
                if self._open:
                    await self._commit(self._open, Commit())

    async def discard(self, owner: str) -> None:
        async with self._turn():
            if self._owned_by(owner):
                await self._discard()

    def name_pending(self, weight_version: str) -> bool:
        """Names the update that is being staged, if there is one."""
        if self._open is None or self._open.whole:
            return False
        self._open.weight_version = weight_version
        return True

    async def checksums(self) -> dict[str, str]:
        await self._take_lock()
        try:
            nodes = [member.id for member in self._cluster.coordinator.orders.members]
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
                self._open = None if update.whole else _Update(update.owner, update.nodes, lapsed=True)

    def _owned_by(self, owner: str) -> _Update | None:
        return self._open if self._open and self._open.owner == owner else None

    async def _update_for(self, bucket: Bucket) -> _Update:
        update = None if bucket.commit else self._owned_by(bucket.owner)
        if update and update.lapsed:
            update = None
        if update and bucket.weight_version and update.weight_version not in (None, bucket.weight_version):
            update = None  # what was staged is left over from an earlier version
        if update is None:
            update = self._open = _Update(bucket.owner, await self._targets(), whole=bucket.commit is not None)
            await self._on_nodes(update, "discard", update.id)
        update.weight_version = bucket.weight_version or update.weight_version
        return update

    async def _targets(self) -> list[NodeId]:
        """The nodes that serve, or if none is left, those that wait for weights."""
        coordinator = self._cluster.coordinator
        await self._cluster.run(coordinator.settle())
        membership, orders = coordinator.membership, coordinator.orders
        seats = membership.holders(orders) or [s for s in membership.active(orders) if not membership.fault(s)]
        if not seats:
            raise EngineUnavailableError("no node is ready to take weights")
        return [seat.id for seat in seats]

    async def _add(self, update: _Update, bucket: Bucket, names: set[str]) -> None:
        update.names |= names
        if bucket.commit:
            await self._commit(update, bucket.commit)
        elif update.announced:
            return
        elif not update.names:  # only tensors that the model ignores
            self._open = None
        elif bucket.commit_when_complete and not (
            self._cluster.coordinator.orders.caller_paused or self._layout.missing(update.names)
        ):
            await self._commit(update, Commit())

    async def _commit(self, update: _Update, commit: Commit) -> None:
        coordinator = self._cluster.coordinator
        missing = self._layout.missing(update.names)
        if missing and not (commit.partial and update.names and coordinator.orders.members):
            listed = ", ".join(missing[:20]) + (", ..." if len(missing) > 20 else "")
            raise WeightUpdateError(f"the update was discarded, as it lacks {len(missing)} tensors: {listed}")
        update.nodes = [node for node in update.nodes if not coordinator.orders.is_evicted(node)]
        await self._on_nodes(update, "seal", update.id)
        name = update.weight_version if commit.weight_version is None else commit.weight_version
        try:
            await self._cluster.run(coordinator.commit(update.id, name, commit.mode, commit.keep_pause))
        finally:
            if coordinator.orders.update_id == update.id:  # past the commit point, nothing is discarded
                self._open = None

    async def _discard(self) -> None:
        update, self._open = self._open, None
        if update:
            with contextlib.suppress(WeightUpdateError):
                await self._on_nodes(update, "discard")

    async def _on_nodes(self, update: _Update, task: str, *arguments: object) -> list[Any]:
        calls = [self._cluster.weights_task(node, task, *arguments) for node in update.nodes]
        results = await asyncio.gather(*calls, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results
