"""Runs a node's state machine against a real device and network, on a thread of its own."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pdray.actors.node.follower import Follower
from pdray.actors.node.ranks import Ranks
from pdray.actors.node.threads import describe_failure
from pdray.core.node.context import NodeConfig
from pdray.core.node.node import Node
from pdray.core.node.residency import memory_at_start
from pdray.metrics.node_recorder import NodeRecorder
from pdray.policies.handoff import HandoffPolicy
from pdray.policies.health import StallDetector
from pdray.policies.speculation import FREE_ROWS
from pdray.protocol.cluster import ClusterState, Counters, NodeId, NodeResources, Status
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import LaunchError
from pdray.protocol.events import CommitWeights, Effect, Event, Send, SetMemory, Step
from pdray.protocol.requests import Abort, NodeReply

_IDLE_TURN_SECONDS = 0.5  # deadlines are checked this often when nothing happens


class Snapshot(NamedTuple):
    status: Status
    counters: Counters


class NodeDriver:
    """Other threads only `post` events and `inspect` it. `publish` is called with what must go out."""

    def __init__(
        self, node_id: NodeId, followers: Sequence[Follower], publish: Callable[[list[NodeReply | Send]], None]
    ) -> None:
        self._snapshot = Snapshot(Status(), Counters())
        self._id, self._followers, self._publish = node_id, followers, publish
        self.recorder = NodeRecorder(node_id.name)
        self._inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._arrived = threading.Event()
        self._took_events = False
        self._steps_in_flight = self._num_turns = 0
        self._in_step = False
        self._memory_change: SetMemory | None = None
        self._inspected_at = self._turn_began_at = time.monotonic()
        self._thread: threading.Thread | None = None

    def run_with(self, deployment: Deployment, resources: NodeResources, state: ClusterState) -> None:
        """Starts the loop, or tells it of a new share of the cores."""
        self._resources = resources
        if self._thread is None:
            self._stall = StallDetector(deployment.settings.node_timeout)
            self._thread = threading.Thread(target=self._run, args=(deployment, state), name="loop", daemon=True)
            self._thread.start()

    def inspect(self) -> Snapshot:
        """The latest snapshot, marked if the loop has stalled since, or a rank has been lost."""
        status, counters = self._snapshot
        now = time.monotonic()
        elapsed, self._inspected_at = now - self._inspected_at, now
        for follower in self._followers:
            if follower.failure:
                return Snapshot(Status("failed", error=f"rank {follower.shard.rank}: {follower.failure}"), counters)
        if status.state in ("starting", "failed"):
            return Snapshot(status, counters)
        work = self.ranks.leader.work_meter.read() + sum(follower.work for follower in self._followers)
        if self._stall.is_stalled(elapsed=elapsed, turns=self._num_turns, in_step=self._in_step, work=work):
            status = replace(status, error=f"its loop has not moved for over {self._stall.limit:g} s")
        for follower in self._followers:
            if follower.is_silent:
                status = replace(status, error=f"rank {follower.shard.rank}: silent for over {self._stall.limit:g} s")
        return Snapshot(status, counters)

    def post(self, event: Event) -> None:
        self.recorder.on_event(event)
        self._inbox.put(event)
        self._arrived.set()

    def _run(self, deployment: Deployment, state: ClusterState) -> None:
        try:
            self._build(deployment, state)
            while True:
                self._turn()
        except Exception as error:
            self._snapshot = Snapshot(
                Status("failed", error=describe_failure(self._id.name, error)), self._snapshot.counters
            )
            self._publish([])
            threading.Event().wait()  # its clock must stay readable until the controller ends the process

    def _turn(self) -> None:
        self._arrived.clear()
        self._took_events = self._in_step = False
        self._num_turns += 1
        self._turn_began_at = time.monotonic()
        effects = self._node.turn(self._take_events, self._turn_began_at)
        self.recorder.on_notes(self._node.take_notes())
        # Mail leaves before the step is launched, because on a CPU launching is computing.
        self._send([effect for effect in effects if isinstance(effect, NodeReply | Send)])
        self._in_step = any(isinstance(effect, Step | CommitWeights) for effect in effects)
        for effect in effects:
            self.recorder.on_effect(effect)
            self._perform(effect)
        if self._memory_change:
            self._set_memory(self._memory_change)

        launched = any(isinstance(effect, Step) for effect in effects)
        if self._steps_in_flight == self._max_steps_in_flight or (self._steps_in_flight and not launched):
            self._steps_in_flight -= 1
            self._in_step = True
            self.ranks.collect()
        elif not (effects or self._took_events or self._node.was_cut_short):
            self._arrived.wait(_IDLE_TURN_SECONDS)

    def _take_events(self) -> list[Event]:
        events = [self._inbox.get() for _ in range(self._inbox.qsize())]
        self._took_events |= bool(events)
        # Aborts go last, so that a request keeps the token of the step during which it was aborted.
        return sorted(events, key=lambda event: isinstance(event, Abort))

    def _send(self, mail: list[NodeReply | Send]) -> None:
        previous, self._snapshot = self._snapshot, Snapshot(self._node.status(), self._node.counters())
        status, counters = self._snapshot
        if mail or status != previous.status or counters.is_idle != previous.counters.is_idle:
            self._publish(mail)

    def _perform(self, effect: Effect) -> None:
        match effect:
            case Step():
                self.ranks.launch(effect, self._resources.threads, self._turn_began_at)
                self._steps_in_flight += 1
            case SetMemory():
                self._memory_change = effect
            case _ if not isinstance(effect, NodeReply | Send):
                self.ranks.perform(effect)

    def _set_memory(self, change: SetMemory) -> None:
        self._in_step = True
        if event := self.ranks.set_memory(change):
            self._memory_change = None
            self.post(event)

    def _build(self, deployment: Deployment, state: ClusterState) -> None:
        settings, resources = deployment.settings, self._resources
        self._max_steps_in_flight = 2 if deployment.overlap else 1
        self.ranks = ranks = Ranks(self._id, deployment, resources, self._followers, self.post)
        config = NodeConfig(
            id=self._id,
            role=resources.role,
            geometry=ranks.geometry,
            num_dp_ranks=ranks.num_dp_ranks,
            max_sequences=settings.max_running_requests,
            chunk_tokens=deployment.chunk_tokens(resources.role),
            max_steps_in_flight=self._max_steps_in_flight,
            handoff=HandoffPolicy(
                min_tokens=settings.min_handoff_tokens,
                max_local_tokens=deployment.chunk_tokens(resources.role),
                credits=settings.handoff_credits,
                write_timeout=settings.node_timeout + 2,  # a silent peer is evicted first
            ),
            max_queued_requests=settings.max_queued_requests,
            prefill_decode_interval=settings.prefill_decode_interval,
            interval_chunked_only=settings.interval_chunked_only,
            episode_kv_versions=settings.episode_kv_versions,
            speculation=settings.speculation,
            free_rows=FREE_ROWS[deployment.device],
            stall_timeout=settings.node_timeout,
        )
        memory = ranks.set_memory(memory_at_start(state))
        assert memory is not None
        if memory.error:
            raise LaunchError(memory.error)
        self._node = Node(config, memory.endpoint, time.monotonic(), memory.released)
