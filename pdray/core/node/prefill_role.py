"""The life of a job on its prefill node."""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import StrEnum, auto

from pdray.core.node.context import Context
from pdray.core.node.handoff_sender import HandoffSender
from pdray.core.node.role import Activity, NodeRole, Paused
from pdray.core.scheduling.prompt import PromptTable
from pdray.core.scheduling.rank_step import Progress
from pdray.core.scheduling.request_queue import RequestQueue
from pdray.core.scheduling.scheduler import Scheduler
from pdray.core.scheduling.sequence import Sequence
from pdray.protocol.cluster import ClusterState, Counters, NodeId
from pdray.protocol.events import Connected, Event, LinkMoved, Send, Step, StepEnded, WriteEnded, WritePages
from pdray.protocol.geometry import PAGE_TOKENS, pages_for
from pdray.protocol.handoff import Attempt, Cancel, Job, Settled


class JobStage(StrEnum):
    BOOTSTRAP = auto()  # waits for a link to the decode node, and for source pages
    RUNNING = auto()
    INFLIGHT = auto()  # computed or failed; waits for its writes


@dataclass(eq=False, slots=True, kw_only=True)
class Prefill(Sequence):
    job: Job
    unsent: list[int]  # destination pages, the last of the prompt's
    stage: JobStage = JobStage.BOOTSTRAP
    num_written: int = 0
    num_cached_tokens: int = 0
    failed: bool = False

    @property
    def prompt_end(self) -> int:
        return self.num_tokens - self.job.num_output_tokens


@dataclass
class _ClosedAttempts:
    """One decode node's attempts that must never start: a late job would write into reused pages."""

    below: int = 0
    numbers: set[int] = field(default_factory=set)

    def __contains__(self, number: int) -> bool:
        return number < self.below or number in self.numbers

    def close_below(self, number: int) -> None:
        if number > self.below:
            self.below, self.numbers = number, {kept for kept in self.numbers if kept >= number}


class PrefillRole(NodeRole):
    """Each chunk is written while the next computes. Every job ends in `_settle_if_idle`.

    The decode nodes' credits bound its queue, and they cancel their jobs when a pause calls for that.
    """

    def __init__(self, context: Context, scheduler: Scheduler[Prefill]) -> None:
        self._context, self._scheduler = context, scheduler
        self._sender = HandoffSender(context, [rank.cache for rank in scheduler.ranks])
        self._live: dict[Attempt, Prefill] = {}
        self._bootstrap = RequestQueue[Prefill]()
        self._prompts = PromptTable()
        self._inflight: list[Prefill] = []
        self._closed: defaultdict[NodeId, _ClosedAttempts] = defaultdict(_ClosedAttempts)
        self._num_arrivals = 0

    def handle(self, event: Event | Paused) -> None:
        match event:
            case StepEnded():
                for progress in self._scheduler.finish_step(event):
                    self._on_progress(progress)
            case ClusterState():
                self._on_cluster_state()
            case Job():
                self._accept(event)
            case Cancel(attempt) if attempt in self._live:
                self._fail(self._live[attempt])
            case Cancel(attempt):
                self._close(Settled(attempt, done=False))
            case Connected():
                self._sender.on_connected(event)
            case LinkMoved():
                self._sender.on_link_moved(event)
            case WriteEnded(write, ok):
                self._sender.on_write_ended(event)
                if prefill := self._live.get(write.attempt):
                    (self._settle_if_idle if ok else self._fail)(prefill)

    def supervise(self) -> None:
        if failing := self._sender.supervise():
            for prefill in list(self._live.values()):
                if prefill.job.endpoint.agent in failing:
                    self._fail(prefill)

    def advance_queues(self) -> None:
        self._bootstrap.wake(self._is_pending)
        while (prefill := self._bootstrap.head) and self._place(prefill):
            pass
        for prefill in [*self._inflight, *self._scheduler.running]:
            self._write_finished_pages(prefill)

    def plan_step(self) -> Step | None:
        return self._scheduler.plan_step()

    def activity(self) -> Activity:
        return Activity(
            num_admitted=len(self._live),
            waits_for_peer=self._sender.has_writes or self._sender.is_connecting,
            has_writes=self._sender.has_writes,
            open_handoffs=len(self._live),
            has_links=self._sender.has_links,
        )

    def counters(self) -> Counters:
        running = self._scheduler.running
        return Counters(
            load=len(self._live),
            queues={"bootstrap": len(self._bootstrap), "running": len(running), "inflight": len(self._inflight)},
            kv_bytes_sent=self._sender.bytes_sent,
        )

    def _on_progress(self, progress: Progress[Prefill]) -> None:
        prefill = progress.sequence
        prefill.num_written = progress.num_written
        if progress.restored:
            prefill.num_cached_tokens = progress.num_written
        if prefill.num_written == prefill.num_tokens:
            self._move(prefill, JobStage.INFLIGHT)

    def _on_cluster_state(self) -> None:
        cluster_state = self._context.cluster_state
        self._sender.on_cluster_state()
        for prefill in list(self._live.values()):
            if self._sender.is_retired(prefill.job.attempt.decode, prefill.job.endpoint):
                self._fail(prefill)
        for node in [node for node in self._closed if cluster_state.is_evicted(node)]:
            del self._closed[node]

    def _accept(self, job: Job) -> None:
        closed = self._closed[job.attempt.decode]
        closed.close_below(job.settled_below)
        if job.attempt in self._live or job.attempt.number in closed:
            return
        self._num_arrivals += 1
        prefill = self._live[job.attempt] = Prefill(
            job=job,
            unsent=job.pages,
            arrival=self._num_arrivals,
            priority=job.priority,
            prompt=self._prompts.intern(job.token_ids, job.cache_salt),
            scoring=job.scoring,
        )
        self._bootstrap.add(prefill)
        self._context.journal.move(prefill, prefill.stage.value, self._context.now)
        if self._sender.is_retired(job.attempt.decode, job.endpoint):
            self._fail(prefill)

    def _is_pending(self, key: bytes | str) -> bool:
        return self._sender.is_pending(key) if isinstance(key, str) else self._scheduler.is_claimed(key)

    def _place(self, prefill: Prefill) -> bool:
        """Moves the head of the bootstrap queue on, unless it lacks room."""
        endpoint = prefill.job.endpoint
        self._sender.connect(prefill.job.attempt.decode, endpoint)
        if not self._sender.is_up(endpoint.agent):
            self._bootstrap.park(prefill, endpoint.agent)
            return True
        place = self._scheduler.find_place(prefill)
        if place and place.match.wait_for:
            self._bootstrap.park(prefill, place.match.wait_for)
            return True
        if not (place and place.has_room):
            return False
        self._scheduler.admit(prefill, place)
        self._context.journal.admit(prefill, self._context.now)
        prefill.num_written, prefill.num_cached_tokens = len(place.match.pages) * PAGE_TOKENS, place.match.num_tokens
        self._move(prefill, JobStage.RUNNING if prefill.num_to_compute or prefill.restoring else JobStage.INFLIGHT)
        self._bootstrap.note_start(prefill)
        return True

    def _write_finished_pages(self, prefill: Prefill) -> None:
        job, total = prefill.job, pages_for(prefill.num_tokens)
        start = total - len(prefill.unsent)
        end = total if prefill.stage is JobStage.INFLIGHT else min(total - 1, prefill.num_written // PAGE_TOKENS)
        if end > start and self._sender.is_up(job.endpoint.agent):
            destination, prefill.unsent = prefill.unsent[: end - start], prefill.unsent[end - start :]
            source = prefill.pages[start:end]
            # The state goes with the last page, when it has taken in every token.
            state = None if prefill.unsent or prefill.state is None or job.state is None else (prefill.state, job.state)
            self._sender.write(
                WritePages(job.attempt, job.endpoint.agent, source, destination, prefill.dp_rank, job.dp_rank, state)
            )

    def _fail(self, prefill: Prefill) -> None:
        prefill.failed, prefill.unsent = True, []
        self._move(prefill, JobStage.INFLIGHT)
        self._scheduler.release(prefill)
        self._settle_if_idle(prefill)

    def _settle_if_idle(self, prefill: Prefill) -> None:
        job = prefill.job
        if prefill.unsent or self._sender.is_writing(job.attempt, job.endpoint.agent):
            return
        self._close(Settled(job.attempt, not prefill.failed, prefill.spans, prefill.num_cached_tokens, prefill.scores))
        self._inflight.remove(prefill)
        self._context.journal.move(prefill, None, self._context.now)
        self._scheduler.release(prefill)
        del self._live[job.attempt]

    def _close(self, message: Settled) -> None:
        decode = message.attempt.decode
        if not self._context.cluster_state.is_evicted(decode):
            self._closed[decode].numbers.add(message.attempt.number)
            self._context.effects.append(Send(decode, message))

    def _move(self, prefill: Prefill, stage: JobStage) -> None:
        if prefill.stage is stage:
            return
        if prefill.stage is JobStage.BOOTSTRAP:
            self._bootstrap.remove(prefill)
        else:
            self._scheduler.stop(prefill)
        prefill.stage = stage
        self._context.journal.move(prefill, stage.value, self._context.now)
        if stage is JobStage.RUNNING:
            self._scheduler.run(prefill)
        else:
            self._inflight.append(prefill)
