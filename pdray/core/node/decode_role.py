"""The life of a request on its decode node."""

from msgspec.structs import replace

from pdray.core.node.admission import Admitter
from pdray.core.node.constraints import START_TIMEOUT
from pdray.core.node.context import Context
from pdray.core.node.generation import Generation, Stage
from pdray.core.node.handoff_receiver import HandoffReceiver
from pdray.core.node.load_reporter import LoadReporter
from pdray.core.node.output_batcher import OutputBatcher
from pdray.core.node.queue_limit import QueueLimit
from pdray.core.node.queue_order import QueueOrder
from pdray.core.node.releases import Releases
from pdray.core.node.remote_prefill import RemotePrefill
from pdray.core.node.role import Activity, NodeRole, Paused
from pdray.core.node.stages import Stages
from pdray.core.node.stop_check import check_stop, find_overflow
from pdray.core.node.unsent import UnsentCounts
from pdray.core.scheduling.prompt import PromptTable
from pdray.core.scheduling.rank_step import Progress
from pdray.core.scheduling.scheduler import Scheduler
from pdray.protocol.aborts import AT_A_STOP_STRING, BY_A_PAUSE, CUT_BY_AN_UPDATE, ON_REQUEST
from pdray.protocol.cluster import ClusterState, Counters, PauseMode
from pdray.protocol.events import Event, Fenced, MatcherFailed, MatcherReady, Step, StepEnded
from pdray.protocol.handoff import Settled, Stalled
from pdray.protocol.moves import MOVED, Reinstate, Release
from pdray.protocol.requests import Abort, AbortMatching, FinishReason, Refused, RequestKey, StartAfresh, Submit, Unsent


class DecodeRole(NodeRole):
    """Passes each event to the part whose job it is. Every request that was not refused ends in `_end`."""

    def __init__(self, context: Context, scheduler: Scheduler[Generation]) -> None:
        self._context, self._scheduler = context, scheduler
        self._receiver = HandoffReceiver[Generation](context, [rank.cache for rank in scheduler.ranks])
        self._stages = Stages(context, scheduler, self._receiver)
        self._remote = RemotePrefill(context, scheduler, self._receiver, self._stages)
        self._admitter = Admitter(context, scheduler, self._stages, self._remote)
        self._queue_limit = QueueLimit(context, scheduler, self._stages)
        self._order = QueueOrder(context, self._stages)
        self._outputs = OutputBatcher(context)
        self._releases = Releases(context, scheduler, self._stages, self._remote, self._order, self._outputs)
        self._load_reporter = LoadReporter(context, scheduler, self._stages, self._order)
        self._unsent = UnsentCounts()
        self._prompts = PromptTable()
        self._last_submitted: dict[str, int] = {}  # by client, whose mail is in order but may come twice
        self._num_arrivals = self._num_preemptions = self._num_refusals = 0

    def handle(self, event: Event | Paused) -> None:
        live = self._stages.live
        match event:
            case StepEnded():
                for progress in self._scheduler.finish_step(event):
                    self._on_progress(progress)
                self._outputs.end_step()
            case Submit(key) if self._is_new(*key):
                self._accept(event)
            case Release(client, number) if self._is_new(client, number):
                self._releases.add(event)
            case Reinstate(client, number, sample) if self._is_new(client, number):
                if (generation := live.get(RequestKey(client, sample))) and generation.stage is Stage.MOVING:
                    self._stages.move(generation, Stage.WAITING)
            case StartAfresh(client, number) if self._is_new(client, number):
                self._load_reporter.forget(client)
                for generation in [generation for key, generation in live.items() if key.client == client]:
                    self._abort(generation, MOVED)
            case Unsent(client, number) if self._is_new(client, number):
                self._unsent.add(event, self._context.now)
            case Abort(key, message) if key in live:
                self._abort(live[key], message)
            case AbortMatching(rid, client):
                if client is not None and rid is None:  # it has gone
                    self._last_submitted.pop(client, None)
                    self._load_reporter.forget(client)
                for generation in self._stages.with_rid(rid):
                    if client in (None, generation.key.client):
                        self._abort(generation, ON_REQUEST)
            case ClusterState(gate="open" | "draining" as gate):
                for generation in list(live.values()):
                    if generation.stage is not Stage.HELD:
                        self._abort_if_unfit(generation)
                for generation in self._stages.queues[Stage.HELD] if gate == "open" else ():
                    self._let_in(generation)
            case Paused(mode):
                self._on_pause(mode)
            case MatcherReady():
                self._stages.constraints.on_ready(event)
            case MatcherFailed(number, problem) if owner := self._stages.constraints.owner_of(number):
                self._fail_grammar(owner, problem)
            case Settled():
                self._on_settled(event)
            case Stalled(attempt):
                self._receiver.mark_stalled(attempt)
            case Fenced():
                self._receiver.after_fence()

    def supervise(self) -> None:
        self._unsent.expire(self._context.now)
        for generation in self._receiver.supervise():
            self._remote.retry(generation)
        while overdue := self._stages.constraints.first_overdue():
            self._fail_grammar(overdue, f"it was not compiled within {START_TIMEOUT:g} s")
        if not self._context.gate_is_open:
            self._refuse_overflow()
            self._releases.answer()

    def advance_queues(self) -> None:
        self._admitter.advance()
        self._refuse_overflow()
        self._releases.answer()
        self._load_reporter.report(self._last_submitted)

    def plan_step(self) -> Step | None:
        return self._scheduler.plan_step(self._preempt)

    def activity(self) -> Activity:
        queues, receiver = self._stages.queues, self._receiver
        open_handoffs, awaits_grammar = len(queues[Stage.TRANSFER]), self._stages.constraints.is_awaited
        awaits_writer = receiver.num_quarantined or receiver.is_fencing
        return Activity(
            num_admitted=len(self._stages.live) - len(queues[Stage.HELD]),
            waits_for_peer=bool(open_handoffs or queues[Stage.MOVING] or awaits_writer or awaits_grammar),
            has_writes=receiver.num_quarantined > 0,  # the writer answers for the transfers that are still wanted
            open_handoffs=open_handoffs,
            stuck_writers=receiver.stuck_writers,
        )

    def counters(self) -> Counters:
        depths = {"unsent": self._unsent.num_samples}
        depths |= {stage.value: len(queue) for stage, queue in self._stages.queues.items()}
        return Counters(
            load=len(self._stages.live),
            tokens_waiting=self._stages.num_waiting_tokens + self._unsent.num_tokens,
            oldest_since=self._unsent.oldest_since,
            queues=depths | {"running": len(self._scheduler.running), "quarantine": self._receiver.num_quarantined},
            kv_bytes_received=self._receiver.bytes_received,
            pages_quarantined=self._receiver.num_quarantined_pages,
            preemptions=self._num_preemptions,
            refusals=self._num_refusals,
            failed_handoffs=self._remote.num_failures,
        )

    def _is_new(self, client: str, number: int) -> bool:
        """Notes that this message has come."""
        last = self._last_submitted.get(client, -1)
        self._last_submitted[client] = max(last, number)
        return number > last

    def _accept(self, submit: Submit) -> None:
        if submit.passage and self._context.cluster_state.gate != "open":
            self._context.effects.append(Refused(submit.key))  # this node may have told a drain that it is empty
            return
        prompt = self._prompts.intern(submit.request.prompt, submit.request.cache_salt)
        request = replace(submit.request, prompt=prompt.tokens)
        self._num_arrivals += 1
        generation = Generation(
            key=submit.key,
            request=request,
            arrival=self._num_arrivals,
            priority=request.priority,
            prompt=prompt,
            output=list(submit.resumed),
            resumed_epoch=submit.resumed_epoch,
            scoring=None if submit.resumed else request.scoring,
        )
        if submit.passage:
            generation.num_moves = submit.passage.num_moves
            generation.num_cached_tokens = submit.passage.num_cached_tokens
            generation.num_retractions = submit.passage.num_retractions
            self._context.journal.adopt(generation, submit.passage.waited, self._context.now)
        self._order.add(generation, submit.passage)
        self._stages.add(generation)
        if not submit.moved:
            self._queue_limit.add(generation)
        if finish := check_stop(generation):
            self._end(generation, finish)
        elif self._context.cluster_state.gate == "open":
            self._let_in(generation)

    def _let_in(self, generation: Generation) -> None:
        if generation.output and generation.resumed_epoch < self._context.cluster_state.unspanned_epoch:
            self._abort(generation, CUT_BY_AN_UPDATE)
        elif not self._abort_if_unfit(generation):
            self._stages.move(generation, Stage.WAITING)

    def _abort_if_unfit(self, generation: Generation) -> bool:
        """Only an open gate decides it, so an adapter can be unloaded and loaded again within one pause."""
        if reason := self._context.cluster_state.version.why_unfit_for(generation.request.adapter):
            self._abort(generation, f"aborted, as {reason}")
        return reason is not None

    def _refuse_overflow(self) -> None:
        for generation, may_stay in self._queue_limit.judge():
            if may_stay:
                self._outputs.acknowledge(generation)
            else:
                self._num_refusals += not generation.num_moves
                self._outputs.refuse(generation)
                self._order.remove(generation, is_complete=False)
                self._stages.move(generation, Stage.ENDED)

    def _on_progress(self, progress: Progress[Generation]) -> None:
        generation = progress.sequence
        if progress.restored:
            self._admitter.on_restored(generation, progress.num_written)
        if progress.sampled is None:
            return
        if where := find_overflow(generation, progress.sampled[1]):
            problem = f"the model's logits were not finite {where}"
            self._context.journal.warn(generation.request.rid, problem)
            generation.output.pop()
            self._abort(generation, f"{problem}; check its weights, and whether it overflows the dtype (float16 may)")
            return
        self._context.journal.sample(generation, self._context.now)
        self._outputs.add(progress, finish := check_stop(generation))
        if finish:
            self._end(generation, finish)

    def _on_pause(self, mode: PauseMode) -> None:
        for generation in list(self._stages.live.values()):
            if generation.stage is Stage.HELD:
                continue
            if mode == "abort":
                self._abort(generation, BY_A_PAUSE)
            elif mode == "retract" and generation.slot is not None:
                self._retract(generation)
            else:
                self._outputs.flush(generation)

    def _on_settled(self, message: Settled) -> None:
        if (generation := self._receiver.settle(message)) is None:
            return
        if message.done:
            self._remote.complete(generation, message)
        elif self._context.cluster_state.gate in ("retract", "abort"):
            self._retract(generation)
        else:
            self._remote.retry(generation)

    def _preempt(self, generation: Generation) -> None:
        self._num_preemptions += 1
        self._retract(generation)

    def _retract(self, generation: Generation) -> None:
        self._outputs.flush(generation)
        generation.num_retractions += 1
        generation.is_kv_reported = False
        self._stages.move(generation, Stage.WAITING)

    def _fail_grammar(self, generation: Generation, problem: str) -> None:
        assert generation.request.sampling.grammar is not None
        field = generation.request.sampling.grammar.field
        self._abort(generation, f"its {field} failed after {generation.num_output_tokens} tokens: {problem}")

    def _abort(self, generation: Generation, message: str) -> None:
        self._end(generation, FinishReason("abort", message=message))

    def _end(self, generation: Generation, finish: FinishReason) -> None:
        self._remote.remember_output_of(generation)
        self._outputs.finish(generation, finish)
        self._order.remove(generation, is_complete=finish.type != "abort" or finish.message == AT_A_STOP_STRING)
        self._stages.move(generation, Stage.ENDED)
