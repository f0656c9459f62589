"""Runs a node's state machine against a real device and network, on a thread of its own."""

import gc
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from pdray.actors.node_weights import NodeWeights
from pdray.core.context import NodeConfig
from pdray.core.node import Node
from pdray.model.runner import Runner, RunnerConfig
from pdray.policies.handoff import HandoffPolicy
from pdray.protocol.cluster import Counters, NodeId, Status
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import PdrayError
from pdray.protocol.events import CommitWeights, Effect, Event, Send
from pdray.protocol.plan import StepPlan
from pdray.protocol.requests import Output
from pdray.transfer.addressing import memory_of
from pdray.transfer.page_transport import PageTransport

logger = logging.getLogger(__name__)

_IDLE_TURN_SECONDS = 0.5  # deadlines are checked this often when nothing happens


class Snapshot(NamedTuple):
    status: Status
    counters: Counters


class Driver:
    """Other threads only `post` events and read `snapshot`. `publish` is called with what must go out."""

    def __init__(self, node_id: NodeId, publish: Callable[[list[Output | Send]], None]) -> None:
        self.snapshot = Snapshot(Status(), Counters())
        self._id, self._publish = node_id, publish
        self._inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._arrived = threading.Event()
        self._took_events = False
        self._steps_in_flight = 0

    def start(self, deployment: Deployment) -> None:
        threading.Thread(target=self._run, args=(deployment,), name="loop", daemon=True).start()

    def post(self, event: Event) -> None:
        self._inbox.put(event)
        self._arrived.set()

    def _run(self, deployment: Deployment) -> None:
        try:
            self._build(deployment)
            while True:
                self._turn()
        except Exception as error:
            if not isinstance(error, PdrayError):
                logger.exception("%s failed", self._id.name)
            reason = str(error) if isinstance(error, PdrayError) else f"{type(error).__name__}: {error}"
            self.snapshot = Snapshot(Status(state="failed", error=reason), self.snapshot.counters)
            self._publish([])

    def _turn(self) -> None:
        self._arrived.clear()
        self._took_events = False
        effects = self._node.turn(self._take_events, time.monotonic())
        # Mail leaves before the step is launched, because on a CPU launching is computing.
        self._send([effect for effect in effects if isinstance(effect, Output | Send)])
        for effect in effects:
            self._perform(effect)

        launched = any(isinstance(effect, StepPlan) for effect in effects)
        if self._steps_in_flight == self._max_steps_in_flight or (self._steps_in_flight and not launched):
            self._steps_in_flight -= 1
            self.post(self._runner.collect())
        elif not (effects or self._took_events):
            self._arrived.wait(_IDLE_TURN_SECONDS)

    def _take_events(self) -> list[Event]:
        events = [self._inbox.get() for _ in range(self._inbox.qsize())]
        self._took_events |= bool(events)
        return events

    def _send(self, mail: list[Output | Send]) -> None:
        previous, self.snapshot = self.snapshot, Snapshot(self._node.status(), self._node.counters())
        if mail or self.snapshot.status != previous.status:
            self._publish(mail)

    def _perform(self, effect: Effect) -> None:
        match effect:
            case StepPlan():
                self._runner.launch(effect)
                self._steps_in_flight += 1
            case CommitWeights(version):
                self.weights.commit(version)
            case Output() | Send():
                pass
            case _:
                self._transport.perform(effect)

    def _build(self, deployment: Deployment) -> None:
        settings, share = deployment.settings, deployment.shares[self._id.name]
        self._max_steps_in_flight = 2 if deployment.overlap else 1
        self._runner = runner = Runner(
            RunnerConfig(
                spec=deployment.spec,
                device=deployment.device,
                dtype=deployment.dtype,
                max_sequences=settings.max_running_requests,
                max_step_tokens=deployment.chunk_tokens + settings.max_running_requests,
                context_length=deployment.spec.context_length,
                memory_bytes=share.memory_bytes,
                kv_tokens=settings.kv_tokens,
                threads=share.threads,
                decodes=share.role == "decode",
            )
        )
        agent_name = f"{self._id.name}.{self._id.incarnation}"
        self.weights = NodeWeights(runner.weights, deployment, agent_name, self.post)
        self._transport = PageTransport(
            agent_name, memory_of(runner.kv), runner.geometry, self.post, loopback=deployment.loopback
        )
        config = NodeConfig(
            id=self._id,
            role=share.role,
            geometry=runner.geometry,
            max_sequences=settings.max_running_requests,
            chunk_tokens=deployment.chunk_tokens,
            max_steps_in_flight=self._max_steps_in_flight,
            handoff=HandoffPolicy(min_tokens=settings.min_handoff_tokens),
        )
        self._node = Node(config, self._transport.endpoint, time.monotonic())
        gc.freeze()  # or each full collection walks all that torch imported, in the middle of a stream
