"""Makes a node's ranks look like one device to its loop."""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

from msgspec.structs import replace
from ray.exceptions import RayActorError, RayTaskError

from pdray.actors.node.follower import Follower, RankMethod
from pdray.actors.node.matchers import Matchers
from pdray.actors.node.rank import Rank
from pdray.actors.node.rank_actor import RankActor
from pdray.actors.node.threads import on_new_thread
from pdray.policies.resources import useful_threads
from pdray.protocol.cluster import Endpoint, NodeId, NodeResources
from pdray.protocol.deployment import Deployment, TokenizerSpec
from pdray.protocol.errors import EngineUnavailableError
from pdray.protocol.events import (
    CommitWeights,
    Connect,
    Connected,
    Disconnect,
    DropMatcher,
    Event,
    Fence,
    Fenced,
    MemorySet,
    SetMemory,
    StartMatcher,
    Step,
    StepEnded,
    WeightsInstalled,
    WriteEnded,
    WritePages,
)
from pdray.protocol.sleep import MEMORY
from pdray.protocol.weight_layout import WeightLayout
from pdray.protocol.weight_tasks import WeightTask
from pdray.runtime.directory import load

P = ParamSpec("P")
R = TypeVar("R")
E = TypeVar("E")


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
        self._most_threads = useful_threads(WeightLayout(deployment.spec, self._shard).numel)
        rendezvous = f"/proc/{os.getpid()}/fd/{os.memfd_create('pdray-ranks')}"  # a file that ends with this process
        for follower in followers:
            follower.start(node, deployment, resources, rendezvous, post)
        self.leader = Rank(node, deployment, resources, self._shard, rendezvous, post)
        tokenizer = load(deployment.name, "tokenizer", TokenizerSpec) if resources.role == "decode" else None
        self._matchers = Matchers(tokenizer, deployment.spec, post)
        self._in_flight: deque[tuple[Step, int]] = deque()  # each with the threads that it may use
        self._launch_seconds: deque[float] = deque()  # of each of those
        self._weights_in_use = threading.Lock()
        self._released = MEMORY
        geometries = self._on_all(Rank.geometry)
        self.num_dp_ranks = len(geometries) if self._shard.data_parallel else 1
        page_bytes = sum(geometry.page_bytes for geometry in geometries) // self.num_dp_ranks
        self.geometry = replace(min(geometries, key=lambda geometry: geometry.num_pages), page_bytes=page_bytes)

    def launch(self, step: Step, threads: int, planned_at: float) -> None:
        self._in_flight.append((step, threads))
        threads = min(threads, self._most_threads)
        # The others first: on a CPU launching is computing, which needs them.
        for follower in self._followers:
            follower.tell(Rank.launch, step.plans[follower.shard.rank % self.num_dp_ranks], threads)
        self.leader.launch(step.plans[0], threads)
        if len(self._in_flight) == 1:
            self._give_masks(*self._in_flight[0])
        self._launch_seconds.append(time.monotonic() - planned_at)

    def collect(self) -> None:
        (step, _), began_at = self._in_flight.popleft(), time.monotonic()
        results = self._on_all(Rank.collect)[: self.num_dp_ranks]
        self._post(StepEnded(results, self._launch_seconds.popleft() + time.monotonic() - began_at))
        for plan, result in zip(step.plans, results, strict=True):
            self._matchers.accept(plan, result)
        if self._in_flight:
            self._give_masks(*self._in_flight[0])

    def _give_masks(self, step: Step, threads: int) -> None:
        """Once the step before has ended. A GPU is meanwhile busy with this one's layers."""
        for follower in self._followers:
            if (plan := step.plans[follower.shard.rank % self.num_dp_ranks]).matchers:
                # A tensor-parallel rank needs none, as it takes the leader's tokens.
                follower.tell(Rank.sample, self._matchers.masks(plan, threads) if self._shard.data_parallel else {})
        if step.plans[0].matchers:
            self.leader.sample(self._matchers.masks(step.plans[0], threads))

    def perform(
        self, effect: StartMatcher | DropMatcher | CommitWeights | Connect | WritePages | Disconnect | Fence
    ) -> None:
        match effect:
            case StartMatcher():
                self._matchers.start(effect)
            case DropMatcher(number):
                self._matchers.drop(number)
            case CommitWeights(version):
                self._on_all(Rank.commit)
                self._post(WeightsInstalled(version))
            case Connect(peer):
                self._post_when_done(Rank.connect, effect, lambda ok: Connected(peer.agent, ok))
            case WritePages():
                self._post_when_done(Rank.write, effect, lambda ok: WriteEnded(effect, ok))
            case Disconnect():
                self._on_all(Rank.disconnect, effect)
            case Fence():
                self._post(Fenced(_joined(self._on_all(Rank.fence))))

    def set_memory(self, effect: SetMemory) -> MemorySet | None:
        """None while a weight task runs, which the loop must not wait for. What fails on one rank is undone on all."""
        if not self._weights_in_use.acquire(blocking=False):
            return None
        try:
            results = self._on_all(Rank.set_memory, effect)
            if error := next((result.error for result in results if result.error), None):
                undo = replace(effect, released=self._released | (effect.released - {"weights"}))
                results = self._on_all(Rank.set_memory, undo)
                for result in results:
                    if result.error:
                        raise EngineUnavailableError(f"{error}; and then, as that was undone, {result.error}")
            self._released = results[0].released
            if not self._released:
                self._on_all(Rank.prepare)
        finally:
            self._weights_in_use.release()
        return replace(results[0], endpoint=_joined([result.endpoint for result in results]), error=error)

    async def run_weight_task(self, task: WeightTask[R]) -> list[R] | None:
        """Each rank's result, or None if a rank was lost. The node then reports that, and is replaced."""
        while not self._weights_in_use.acquire(blocking=False):
            await asyncio.sleep(0.01)
        try:
            return await self._run_weight_task(task)
        finally:
            self._weights_in_use.release()

    async def _run_weight_task(self, task: WeightTask[R]) -> list[R] | None:
        others = [follower.remote.call(RankActor.run_weight_task, task) for follower in self._followers]
        calls = [asyncio.ensure_future(on_new_thread(task.run, self.leader.weights)), *others]
        await asyncio.wait(calls)
        errors = [call.exception() for call in calls]
        for follower, error in zip(self._followers, errors[1:], strict=True):
            if isinstance(error, RayActorError):
                follower.failure = "its process has gone"
        if any(follower.failure for follower in self._followers):
            return None
        if error := next(filter(None, errors), None):
            raise error.cause if isinstance(error, RayTaskError) else error
        if task.outcome:
            self._post(task.outcome)
        return [call.result() for call in calls]

    def _on_all(self, method: RankMethod[P, R], *arguments: P.args, **keywords: P.kwargs) -> list[R]:
        replies = [follower.ask(method, *arguments, **keywords) for follower in self._followers]
        own: R = getattr(self.leader, method.__name__)(*arguments, **keywords)
        return [own, *(reply.result() for reply in replies)]

    def _post_when_done(
        self, method: Callable[[Rank, E], Future[bool]], effect: E, event: Callable[[bool], Event]
    ) -> None:
        parts = [method(self.leader, effect), *(follower.begin(method, effect) for follower in self._followers)]
        others = threading.Semaphore(len(parts) - 1)

        def on_done(_: Future[bool]) -> None:
            if not others.acquire(blocking=False):  # this is the last
                self._post(event(all(part.result() for part in parts)))

        for part in parts:
            part.add_done_callback(on_done)


def _joined(ranks: Sequence[Endpoint]) -> Endpoint:
    return replace(ranks[0], followers=tuple(ranks[1:]))
