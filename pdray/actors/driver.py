"""Runs a node's state machine against a real device and network, on a thread of its own."""

import gc
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from msgspec.structs import replace

from pdray.actors.node_weights import NodeWeights
from pdray.core.context import NodeConfig
from pdray.core.node import Node
from pdray.metrics.node_recorder import NodeRecorder
from pdray.model.runner import Runner, RunnerConfig
from pdray.policies.handoff import HandoffPolicy
from pdray.policies.health import StallDetector
from pdray.protocol.cluster import Counters, NodeId, Share, Status
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import PdrayError
from pdray.protocol.events import CommitWeights, Effect, Event, Send
from pdray.protocol.plan import StepPlan
from pdray.protocol.requests import Output, Refused
from pdray.transfer.addressing import memory_of
from pdray.transfer.page_transport import PageTransport

logger = logging.getLogger(__name__)

_IDLE_TURN_SECONDS = 0.5  # deadlines are checked this often when nothing happens


class Snapshot(NamedTuple):
    status: Status
    counters: Counters


class Driver:
    """Other threads only `post` events and `inspect` it. `publish` is called with what must go out."""

    def __init__(self, node_id: NodeId, publish: Callable[[list[Output | Refused | Send]], None]) -> None:
        self._snapshot = Snapshot(Status(), Counters())
        self._id, self._publish = node_id, publish
        self.recorder = NodeRecorder(node_id.name)
        self._inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._arrived = threading.Event()
        self._took_events = False
        self._steps_in_flight = self._num_turns = 0
        self._in_step = False
        self._inspected_at = time.monotonic()
        self._thread: threading.Thread | None = None

    def run_with(self, deployment: Deployment, share: Share) -> None:
        """Starts the loop, or tells it of a new share of the cores."""
        self._share = share
        if self._thread is None:
            self._stall = StallDetector(deployment.settings.node_timeout)
            self._thread = threading.Thread(target=self._run, args=(deployment,), name="loop", daemon=True)
            self._thread.start()

    def inspect(self) -> Snapshot:
        """The latest snapshot, marked if the loop has stalled since."""
        status, counters = self._snapshot
        now = time.monotonic()
        elapsed, self._inspected_at = now - self._inspected_at, now
        if status.state not in ("starting", "failed") and self._stall.is_stalled(
            elapsed=elapsed, turns=self._num_turns, in_step=self._in_step, cpu_time=time.clock_gettime(self._cpu_clock)
        ):
            status = replace(status, error=f"its loop has not moved for over {self._stall.limit:g} s")
        return Snapshot(status, counters)

    def post(self, event: Event) -> None:
        self.recorder.on_event(event)
        self._inbox.put(event)
        self._arrived.set()

    def _run(self, deployment: Deployment) -> None:
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        try:
            self._build(deployment)
            while True:
                self._turn()
        except Exception as error:
            if not isinstance(error, PdrayError):
                logger.exception("%s failed", self._id.name)
            reason = str(error) if isinstance(error, PdrayError) else f"{type(error).__name__}: {error}"
            self._snapshot = Snapshot(Status(state="failed", error=reason), self._snapshot.counters)
            self._publish([])
            threading.Event().wait()  # its clock must stay readable until the controller ends the process

    def _turn(self) -> None:
        self._arrived.clear()
        self._took_events = self._in_step = False
        self._num_turns += 1
        effects = self._node.turn(self._take_events, time.monotonic())
        # Mail leaves before the step is launched, because on a CPU launching is computing.
        self._send([effect for effect in effects if isinstance(effect, Output | Refused | Send)])
        self.recorder.on_notes(self._node.take_notes())
        self._in_step = any(isinstance(effect, StepPlan | CommitWeights) for effect in effects)
        for effect in effects:
            self.recorder.on_effect(effect)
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

    def _send(self, mail: list[Output | Refused | Send]) -> None:
        previous, self._snapshot = self._snapshot, Snapshot(self._node.status(), self._node.counters())
        if mail or self._snapshot.status != previous.status:
            self._publish(mail)

    def _perform(self, effect: Effect) -> None:
        match effect:
            case StepPlan():
                if torch.get_num_threads() != self._share.threads:
                    torch.set_num_threads(self._share.threads)
                self._runner.launch(effect)
                self._steps_in_flight += 1
            case CommitWeights(version):
                self.weights.commit(version)
            case Output() | Refused() | Send():
                pass
            case _:
                self._transport.perform(effect)

    def _build(self, deployment: Deployment) -> None:
        settings, share = deployment.settings, self._share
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
                kv_tokens=share.kv_tokens or settings.kv_tokens,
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
            handoff=HandoffPolicy(
                min_tokens=settings.min_handoff_tokens,
                credits=settings.handoff_credits,
                write_timeout=settings.node_timeout + 2,  # a silent peer is evicted first
            ),
            max_queued_requests=settings.max_queued_requests,
            prefill_decode_interval=settings.prefill_decode_interval,
            interval_chunked_only=settings.interval_chunked_only,
            stall_timeout=settings.node_timeout,
        )
        self._node = Node(config, self._transport.endpoint, time.monotonic())
        gc.freeze()  # or each full collection walks all that torch imported, in the middle of a stream
