"""Makes a node's ranks look like one device to its loop."""

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace
from ray.exceptions import RayTaskError

from pdray.actors.node.follower import Follower
from pdray.actors.node.rank import Rank
from pdray.actors.node.threads import on_new_thread
from pdray.protocol.cluster import Endpoint, NodeId, NodeResources
from pdray.protocol.deployment import Deployment
from pdray.protocol.events import (
    CommitWeights,
    Connect,
    Connected,
    Disconnect,
    Event,
    Fence,
    Fenced,
    Staged,
    Step,
    StepEnded,
    WeightsInstalled,
    WriteEnded,
    WritePages,
)


class Ranks:
    """An effect has happened, and its event is posted, only when it has happened on every rank."""

    def __init__(
        self,
        node: NodeId,
        deployment: Deployment,
        resources: NodeResources,
        followers: Sequence[Follower],
        post: Callable[[Event], None],
    ) -> None:
        self._followers, self._post = followers, post
        self._shard = deployment.settings.shards(resources.role)[0]
        rendezvous = f"/proc/{os.getpid()}/fd/{os.memfd_create('pdray-ranks')}"  # a file that ends with this process
        for follower in followers:
            follower.start(node, deployment, resources, rendezvous, post)
        self.leader = Rank(node, deployment, resources, self._shard, rendezvous, post)
        geometries, endpoints = zip(*self._on_all("pool"), strict=True)
        self.endpoint = _joined(endpoints)
        self.num_lanes = len(geometries) if self._shard.data_parallel else 1
        page_bytes = sum(geometry.page_bytes for geometry in geometries) // self.num_lanes
        self.geometry = replace(min(geometries, key=lambda geometry: geometry.num_pages), page_bytes=page_bytes)

    def launch(self, step: Step, threads: int) -> None:
        # The others first: on a CPU launching is computing, which needs them.
        for follower in self._followers:
            follower.tell("launch", step.plans[follower.shard.rank % self.num_lanes], threads)
        self.leader.launch(step.plans[0], threads)

    def collect(self) -> None:
        self._post(StepEnded(self._on_all("collect")[: self.num_lanes]))

    def perform(self, effect: CommitWeights | Connect | WritePages | Disconnect | Fence) -> None:
        match effect:
            case CommitWeights(version):
                self._on_all("commit")
                self._post(WeightsInstalled(version))
            case Connect(peer):
                self._post_when_done("connect", effect, lambda ok: Connected(peer.agent, ok))
            case WritePages():
                self._post_when_done("write", effect, lambda ok: WriteEnded(effect, ok))
            case Disconnect():
                self._on_all("disconnect", effect)
            case Fence():
                self._post(Fenced(_joined(self._on_all("fence"))))

    async def run_weights_task(self, task: str, *arguments: Any) -> Any:
        """Runs a method of `RankWeights` on every rank, and tells the loop what that changed."""
        match task, arguments:
            case "load_checkpoint" | "install_from_peer", (version,):
                await self._beside_loop(task)
                self._post(WeightsInstalled(version))
            case "discard", _:
                self._post(Staged(None))
                await self._beside_loop(task, *arguments)
            case "seal", (update_id,):
                await self._beside_loop(task, update_id)
                self._post(Staged(update_id))
            case "open_to", _:
                return _joined(await self._beside_loop(task, *arguments))
            case "checksum", _:
                return f"{sum(int(part, 16) for part in await self._beside_loop(task)) % 2**64:016x}"
            case _:
                return (await self._beside_loop(task, *arguments))[0]
        return None

    async def _beside_loop(self, task: str, *arguments: Any) -> list[Any]:
        calls = [follower.actor.run_weights_task.remote(task, *arguments) for follower in self._followers]
        own = on_new_thread(getattr(self.leader.weights, task), *arguments)
        results: list[Any] = await asyncio.gather(own, *calls, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result.cause if isinstance(result, RayTaskError) else result
        return results

    def _on_all(self, method: str, *arguments: Any) -> list[Any]:
        replies = [follower.ask(method, *arguments) for follower in self._followers]
        return [getattr(self.leader, method)(*arguments), *(reply.result() for reply in replies)]

    def _post_when_done(self, method: str, effect: Connect | WritePages, event: Callable[[bool], Event]) -> None:
        parts = [getattr(self.leader, method)(effect), *(follower.ask(method, effect) for follower in self._followers)]
        others = threading.Semaphore(len(parts) - 1)

        def on_done(_: Future[bool]) -> None:
            if not others.acquire(blocking=False):  # this is the last
                self._post(event(all(part.result() for part in parts)))

        for part in parts:
            part.add_done_callback(on_done)


def _joined(ranks: Sequence[Endpoint]) -> Endpoint:
    return replace(ranks[0], followers=tuple(ranks[1:]))
