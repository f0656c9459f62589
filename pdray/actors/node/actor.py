"""The Ray face of a node. Its methods only enqueue, or read snapshots."""

import asyncio
import contextlib
import os
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import ClassVar, TypeVar

import ray
from msgspec.structs import replace

from pdray.actors.node.follower import Follower
from pdray.actors.node.outbox import Outbox
from pdray.actors.node.rank_actor import RankActor
from pdray.actors.node.threads import on_new_thread, tune_for_torch
from pdray.protocol.cluster import ClusterState, NodeId, Report, Role, Status
from pdray.protocol.deployment import Deployment, Survey
from pdray.protocol.events import Event, Send
from pdray.protocol.geometry import Device
from pdray.protocol.requests import AbortMatching, NodeReply
from pdray.protocol.shard import Shard
from pdray.protocol.weight_tasks import WeightTask
from pdray.runtime.node_api import DecodeNodeApi
from pdray.runtime.node_channel import NodeChannel

_MAX_SENDERS = 1 << 16

R = TypeVar("R")


class NodeActor:
    role: ClassVar[Role]

    def __init__(self, engine: str, name: str, shards: Sequence[Shard] = (), gpus: Sequence[str] | None = None) -> None:
        """`gpus` has each rank's CUDA_VISIBLE_DEVICES, unless Ray sets those."""
        self._followers = [Follower(shard, gpus[shard.rank] if gpus else None) for shard in shards[1:]]
        tune_for_torch(gpus[0] if gpus else None)
        # Whoever looks this actor up imports this module, and only the node itself needs torch.
        from pdray.actors.node.driver import NodeDriver

        self._engine, self._id = engine, NodeId(name, time.time_ns())
        self._host = ray.util.get_node_ip_address()
        self._driver = NodeDriver(self._id, self._followers, self._publish)
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._deployment: Deployment | None = None
        self._cluster_state, self._term = ClusterState(), 0
        self._changed = asyncio.Event()
        self._channels: dict[NodeId, NodeChannel] = {}
        self._last_batch: OrderedDict[str, int] = OrderedDict()
        self._outboxes: dict[str, Outbox] = {}
        self._weights_lock = asyncio.Lock()

    async def survey(self, device: Device) -> Survey:
        from pdray.actors.node.survey import survey

        others = [follower.remote.call(RankActor.survey, device) for follower in self._followers]
        own = await on_new_thread(survey, device)
        return replace(own, followers=tuple(await asyncio.gather(*others)))

    async def place(self) -> tuple[str, str | None]:
        """Ray's id of its host, and the GPU that it sees."""
        return ray.get_runtime_context().get_node_id(), os.environ.get("CUDA_VISIBLE_DEVICES")

    async def enlist(self, term: int, deployment: Deployment) -> tuple[Report, ClusterState]:
        """From now on, the controllers of earlier terms are ignored."""
        self._term, self._deployment = max(self._term, term), deployment
        return await self.report(), self._cluster_state

    async def obey(self, cluster_state: ClusterState) -> None:
        if (
            self._deployment is None
            or cluster_state.serial[0] < self._term
            or cluster_state.serial <= self._cluster_state.serial
        ):
            return
        self._cluster_state = cluster_state
        self._driver.post(cluster_state)
        if self._deployment and (resources := cluster_state.resources_of(self._id)):
            self._event_loop = asyncio.get_running_loop()
            self._driver.run_with(self._deployment, resources, cluster_state)
        for peer in [peer for peer in self._channels if cluster_state.is_evicted(peer)]:
            self._channels.pop(peer).close()

    async def report(self, seen: Status | None = None, wait: float = 0.0, was_idle: bool = True) -> Report:
        """Waits up to `wait` seconds for a status other than `seen`, or for the load to go, which gauges must show."""
        self._end_lapsed_leases()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait):
                while (now := self._driver.inspect()).status == seen and (was_idle or not now.counters.is_idle):
                    self._changed.clear()
                    await self._changed.wait()
        status, counters = self._driver.inspect()
        progress = 0.0 if status.state in ("starting", "failed") else self._driver.ranks.leader.weights.load_progress
        readings = self._driver.recorder.read(counters)
        return Report(self._id, self.role, status, counters, self._host, os.getpid(), progress, readings)

    async def deliver(self, incarnation: int, sender: str, number: int, messages: list[Event]) -> None:
        if incarnation != self._id.incarnation or number <= self._last_batch.get(sender, 0):
            return
        self._last_batch[sender] = number
        self._last_batch.move_to_end(sender)
        if len(self._last_batch) > _MAX_SENDERS:
            self._last_batch.popitem(last=False)
        for message in messages:
            self._driver.post(message)

    async def run_weight_task(self, incarnation: int, term: int, task: WeightTask[R]) -> list[R] | None:
        """Each rank's result. None means that the controller is about to hear that this incarnation was lost."""
        async with self._weights_lock:
            if incarnation != self._id.incarnation or term < self._term:
                return None
            return await self._driver.ranks.run_weight_task(task)

    def _publish(self, mail: list[NodeReply | Send]) -> None:
        assert self._event_loop is not None
        self._event_loop.call_soon_threadsafe(self._route, mail)

    def _route(self, mail: list[NodeReply | Send]) -> None:
        self._changed.set()
        for item in mail:
            if not isinstance(item, Send):
                if outbox := self._outboxes.get(item.client):
                    outbox.add(item)
            elif not self._cluster_state.is_evicted(item.to):
                if item.to not in self._channels:
                    self._channels[item.to] = NodeChannel(self._engine, item.to)
                self._channels[item.to].post(item.message)

    def _end_lapsed_leases(self) -> None:
        for client, outbox in list(self._outboxes.items()):
            if outbox.is_open and outbox.has_lapsed:
                outbox.is_open = False  # first, so that a client that returns never hears of these aborts
                self._driver.post(AbortMatching(client=client))
            if outbox.is_spent:
                del self._outboxes[client]


class PrefillActor(NodeActor):
    role = "prefill"


class DecodeActor(NodeActor, DecodeNodeApi):
    role = "decode"

    async def attach(self, client: str, cursor: int) -> int:
        if client not in self._outboxes or not self._outboxes[client].is_open:
            self._outboxes[client] = Outbox(cursor)
        return self._id.incarnation

    async def poll(self, client: str, cursor: int) -> tuple[int, list[NodeReply]] | None:
        outbox = self._outboxes.get(client)
        return await outbox.poll(cursor) if outbox else None
