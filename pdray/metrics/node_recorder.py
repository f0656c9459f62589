"""Turns what passes through a node's driver into readings and log lines."""

import logging
import threading
import time
from collections import Counter, deque

from pdray.metrics import catalogue
from pdray.metrics.tally import Tally
from pdray.protocol.cluster import Counters, Readings
from pdray.protocol.errors import quote
from pdray.protocol.events import (
    Connect,
    Connected,
    Disconnect,
    Effect,
    Event,
    Mishap,
    Note,
    Send,
    Step,
    StepEnded,
    WriteEnded,
    WritePages,
)
from pdray.protocol.handoff import Stalled
from pdray.protocol.plan import RowKind

logger = logging.getLogger(__name__)


class _Stopwatch:
    """Times work that is done in order, leaving out its wait behind earlier work."""

    def __init__(self) -> None:
        self._started: deque[tuple[float, str]] = deque()
        self._stopped_at = 0.0

    def start(self, label: str = "") -> None:
        self._started.append((time.monotonic(), label))

    def stop(self) -> tuple[float, str]:
        started_at, label = self._started.popleft()
        began, self._stopped_at = max(started_at, self._stopped_at), time.monotonic()
        return self._stopped_at - began, label


class NodeRecorder:
    """Any thread may call it. An effect is shown to it just before it is performed, and an event as it is posted."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._lock = threading.Lock()
        self._tally = Tally()
        self._steps = _Stopwatch()
        self._links: dict[str, _Stopwatch] = {}

    def on_effect(self, effect: Effect) -> None:
        match effect:
            case Step(plans):
                counts = [count for plan in plans for count in plan.counts]
                prefills = any(RowKind.PREFILL in plan.kinds for plan in plans)
                self._steps.start("" if not counts else "prefill" if prefills else "decode")
                if counts:  # or it only copies pages
                    self._observe(catalogue.BATCH_SEQUENCES, sum(len(set(plan.slots)) for plan in plans))
                    self._observe(catalogue.BATCH_TOKENS, sum(counts))
            case Connect(endpoint):
                self._links[endpoint.agent] = _Stopwatch()
            case WritePages(agent=agent):
                self._links[agent].start()
            case Disconnect(agent):
                del self._links[agent]
            case Send(message=Stalled()):
                self._count_error("stall")

    def on_event(self, event: Event) -> None:
        match event:
            case StepEnded():
                seconds, kind = self._steps.stop()
                if kind:
                    self._observe(catalogue.STEP_TIME, seconds, kind)
            case WriteEnded(write, ok) if link := self._links.get(write.agent):
                seconds, _ = link.stop()
                if ok:
                    self._observe(catalogue.TRANSFER_TIME, seconds)
                else:
                    self._count_error("write")
            case Connected(ok=False):
                self._count_error("connect")

    def on_notes(self, notes: list[Note]) -> None:
        for note in notes:
            if isinstance(note, Mishap):
                logger.warning("node=%s rid=%s: %s", self._node, quote(note.rid), note.what)
                continue
            for metric, waits in (
                (catalogue.QUEUEING, note.admission),
                (catalogue.FIRST_TOKEN, note.first_token),
                (catalogue.TOKEN_GAP, note.next_token),
            ):
                for seconds, times in Counter(waits).items() if waits else ():  # a batch's rows mostly share one
                    self._observe(metric, seconds, times=times)

    def read(self, counters: Counters) -> Readings:
        tally, now = Tally(), time.monotonic()
        with self._lock:
            tally.merge(self._tally.readings)
        for metric, label, value in (
            (catalogue.CADENCE_HOLDS, "", counters.cadence_holds),
            (catalogue.DRAFTS, "accepted", counters.drafts_accepted),
            (catalogue.DRAFTS, "rejected", counters.drafts_rejected),
            (catalogue.PREEMPTIONS, "", counters.preemptions),
            (catalogue.REFUSALS, "", counters.refusals),
            (catalogue.HANDOFF_RETRIES, "", counters.failed_handoffs),
            (catalogue.TRANSFER_BYTES, "", counters.kv_bytes_sent + counters.kv_bytes_received),
            (catalogue.PAGES, "free", counters.pages_total - counters.pages_in_use - counters.pages_cached),
            (catalogue.PAGES, "cached", counters.pages_cached),
            (catalogue.PAGES, "in_use", counters.pages_in_use - counters.pages_quarantined),
            (catalogue.PAGES, "quarantined", counters.pages_quarantined),
            (catalogue.STATES, "free", counters.states_total - counters.states_in_use - counters.states_cached),
            (catalogue.STATES, "cached", counters.states_cached),
            (catalogue.STATES, "in_use", counters.states_in_use),
            (catalogue.STATES, "host", counters.host_states_cached),
            (catalogue.HOST_PAGES, "", counters.host_pages_cached),
            (catalogue.HOST_COPIES, "saved", counters.host_pages_saved),
            (catalogue.HOST_COPIES, "loaded", counters.host_pages_loaded),
            *((catalogue.QUEUE_DEPTH, queue, depth) for queue, depth in counters.queues.items()),
            *((catalogue.QUEUE_AGE, queue, now - since) for queue, since in counters.oldest_since.items()),
        ):
            tally.add(metric, value, node=self._node, label=label)
        return tally.readings

    def _observe(self, metric: catalogue.Metric, value: float, label: str = "", times: int = 1) -> None:
        with self._lock:
            self._tally.observe(metric, value, node=self._node, label=label, times=times)

    def _count_error(self, cause: str) -> None:
        with self._lock:
            self._tally.add(catalogue.TRANSFER_ERRORS, node=self._node, label=cause)
