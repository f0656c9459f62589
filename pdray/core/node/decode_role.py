"""The life of a request on its decode node."""

import math

from pdray.core.node.context import Context
from pdray.core.node.generated_pages import GeneratedPages
from pdray.core.node.generation import Generation, Stage
from pdray.core.node.handoff_receiver import HandoffReceiver
from pdray.core.scheduling.rank_scheduler import Progress
from pdray.core.scheduling.request_queue import RequestQueue
from pdray.core.scheduling.scheduler import Scheduler
from pdray.policies.backpressure import queue_share
from pdray.protocol.cluster import NodeId
from pdray.protocol.events import Event, Fenced
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.handoff import Settled, Stalled
from pdray.protocol.requests import Abort, AbortMatching, FinishReason, Refused, RequestKey, Submit

_TOKENS_PER_OUTPUT = 32  # for requests that do not stream; also the most that a node's death costs them
_QUEUED = (Stage.HELD, Stage.WAITING, Stage.PREALLOC)


class DecodeRole:
    """Every change of stage goes through `_move`, and every request ends in `_end`."""

    def __init__(self, context: Context, scheduler: Scheduler[Generation]) -> None:
        self.num_preemptions = self.num_failed_handoffs = self.num_refusals = 0
        self._context, self._scheduler = context, scheduler
        self._receiver = HandoffReceiver[Generation](context, [lane.cache.pool for lane in scheduler.lanes])
        geometry = context.config.geometry
        self._generated = GeneratedPages(len(scheduler.lanes) * (geometry.num_pages + geometry.num_host_pages))
        self._live: dict[RequestKey, Generation] = {}
        self._lines: dict[Stage, RequestQueue[Generation]] = {
            stage: RequestQueue() for stage in Stage if stage not in (Stage.RUNNING, Stage.ENDED)
        }
        self._restored: dict[Generation, None] = {}  # in PREALLOC, holding pages that came from the host tier
        self._newcomers: list[Generation] = []  # not yet counted against the queue's limit
        self._last_submitted: dict[str, int] = {}  # by client, whose mail is in order but may come twice
        self._num_arrivals = 0

    @property
    def queues(self) -> dict[str, int]:
        lines = {stage.value: len(line) for stage, line in self._lines.items()}
        return lines | {"running": len(self._scheduler.running), "quarantine": self._receiver.num_quarantined}

    @property
    def load(self) -> int:
        return len(self._live)

    @property
    def num_admitted(self) -> int:
        return len(self._live) - len(self._lines[Stage.HELD])

    @property
    def waits_for_peer(self) -> bool:
        return self.open_handoffs > 0 or self.has_writes or self._receiver.is_fencing

    @property
    def has_writes(self) -> bool:
        # The writer answers for the transfers that are still wanted.
        return self._receiver.num_quarantined > 0

    @property
    def open_handoffs(self) -> int:
        return len(self._lines[Stage.TRANSFER])

    @property
    def stuck_writers(self) -> frozenset[NodeId]:
        return self._receiver.stuck_writers

    @property
    def kv_bytes(self) -> int:
        return self._receiver.bytes_received

    @property
    def num_quarantined_pages(self) -> int:
        return self._receiver.num_quarantined_pages

    def handle(self, event: Event) -> None:
        match event:
            case Submit(key) if key.number > self._last_submitted.get(key.client, -1):
                self._accept(event)
            case Abort(key, message) if key in self._live:
                self._abort(self._live[key], message)
            case AbortMatching(rid, client):
                if client is not None and rid is None:  # it has gone
                    self._last_submitted.pop(client, None)
                for generation in list(self._live.values()):
                    if rid in (None, generation.request.rid) and client in (None, generation.key.client):
                        self._abort(generation, "aborted on request")
            case Settled():
                self._settle(event)
            case Stalled(attempt):
                self._receiver.mark_stalled(attempt)
            case Fenced():
                self._receiver.after_fence()

    def supervise(self) -> None:
        for generation in self._receiver.supervise():
            self._retry_handoff(generation)

    def advance_queues(self) -> None:
        while generation := next(iter(self._restored), None):
            remote = self._is_remote(generation, generation.num_computed)
            if remote and not self._receiver.nodes_with_credit():
                break
            self._move(generation, Stage.TRANSFER if remote else Stage.RUNNING)
        for stage in (Stage.PREALLOC, Stage.WAITING):
            line = self._lines[stage]
            line.wake(self._scheduler.is_claimed)
            while (generation := line.head) and self._place(generation):
                pass
            # Short prompts may pass one that lacks only a credit, but not one that lacks pages.
            if generation and self._receiver.nodes_with_credit():
                return

    def limit_queue(self) -> None:
        """Refuses the newcomers that overfill the queue. Nothing older is ever refused."""
        newcomers = [generation for generation in self._newcomers if generation.stage is not Stage.ENDED]
        self._newcomers = []
        if not newcomers:
            return
        lines = [self._lines[stage] for stage in _QUEUED]
        # One that waits only for a sibling's prefix, with a slot free for it, is as good as running.
        sharing = min(sum(line.num_parked for line in lines), self._scheduler.num_free_slots)
        limit = self._queue_limit()
        excess = sum(map(len, lines)) - (sharing if self._context.cluster_state.gate == "open" else 0) - limit
        for generation in reversed(newcomers):
            # One that did start may have taken a slot that was counted as a sibling's.
            overfull = self.load > limit + self._scheduler.num_slots
            if overfull or (excess > 0 and generation.stage in _QUEUED):
                excess -= 1
                self._end(generation, None)
            elif generation.request.stream:
                self._emit(generation)

    def on_progress(self, progress: Progress[Generation]) -> None:
        generation, num_written, version, restored, sampled, score, routes = progress
        if restored:
            generation.count_cached(num_written)
            if self._is_remote(generation, num_written):
                self._move(generation, Stage.PREALLOC)
                self._restored[generation] = None
        if sampled is None:
            return
        token, logprob = sampled
        if not math.isfinite(logprob):
            generation.tokens.pop()
            self._context.journal.warn(generation.request.rid, "the model's logits were not finite")
            self._abort(generation, "the model's logits were not finite; check its weights and the dtype")
            return
        self._context.journal.sample(generation, self._context.now)
        generation.unsent_logprobs.append(logprob)
        generation.unsent_scores += [score] if score else []
        generation.unsent_routes += [routes] if routes else []
        generation.unsent_version = version
        if token in generation.request.sampling.stop_token_ids:
            self._end(generation, FinishReason("stop", matched=token))
        elif generation.num_output_tokens == generation.request.max_new_tokens:
            self._end(generation, FinishReason("length", length=generation.num_output_tokens))
        elif generation.request.stream or len(generation.unsent_logprobs) == _TOKENS_PER_OUTPUT:
            self._emit(generation)

    def preempt(self, generation: Generation) -> None:
        self.num_preemptions += 1
        self._retract(generation)

    def on_pause(self) -> None:
        """Applies the pause's mode. No step is in flight."""
        mode = self._context.cluster_state.gate
        for generation in list(self._live.values()):
            if generation.stage is Stage.HELD:
                continue
            if mode == "abort":
                self._abort(generation, "aborted by a pause")
                continue
            self._flush(generation)
            if mode == "retract" and generation.slot is not None:
                self._retract(generation)

    def on_cluster_state(self) -> None:
        if self._context.cluster_state.gate == "open":
            for generation in self._lines[Stage.HELD]:
                self._move(generation, Stage.WAITING)

    def _accept(self, submit: Submit) -> None:
        request = submit.request
        self._last_submitted[submit.key.client] = submit.key.number
        self._num_arrivals += 1
        generation = self._live[submit.key] = Generation(
            key=submit.key,
            request=request,
            arrival=self._num_arrivals,
            tokens=[*request.prompt, *submit.resumed],
            cache_salt=request.cache_salt,
            scoring=None if submit.resumed else request.scoring,
        )
        self._lines[Stage.HELD].add(generation)
        self._context.journal.move(generation, generation.stage.value, self._context.now)
        if not submit.moved:
            self._newcomers.append(generation)
        if generation.num_output_tokens == request.max_new_tokens:
            self._end(generation, FinishReason("length", length=request.max_new_tokens))
        elif self._context.cluster_state.gate == "open":
            self._move(generation, Stage.WAITING)

    def _queue_limit(self) -> int:
        config, peers = self._context.config, [member.id for member in self._context.members("decode")]
        peers = peers if config.id in peers else [*peers, config.id]
        return queue_share(config.max_queued_requests, rank=peers.index(config.id), num_nodes=len(peers))

    def _place(self, generation: Generation) -> bool:
        """Moves the head of a line on, unless it lacks room or a credit."""
        context = self._context
        if generation.stage is Stage.PREALLOC and context.members("prefill") and not self._receiver.nodes_with_credit():
            return False
        if (place := self._scheduler.find_place(generation)) is None:
            return False
        _, match, has_room = place
        if match.wait_for:
            self._lines[generation.stage].park(generation, match.wait_for)
            return True
        remote = self._is_remote(generation, match.num_tokens + match.num_on_host * PAGE_TOKENS)
        has_turn = generation.stage is Stage.PREALLOC or not self._lines[Stage.PREALLOC].head
        if remote and not (has_room and has_turn and self._receiver.nodes_with_credit()):
            if generation.stage is Stage.PREALLOC or not has_room:
                return False
            self._move(generation, Stage.PREALLOC)
            return True
        if not has_room:
            return False
        self._scheduler.admit(generation, place)
        self._context.journal.admit(generation, self._context.now)
        generation.count_cached(match.num_tokens)
        self._move(generation, Stage.TRANSFER if remote and not match.num_on_host else Stage.RUNNING)
        return True

    def _is_remote(self, generation: Generation, num_cached: int) -> bool:
        return self._context.config.handoff.is_remote(
            tokens_missing=generation.num_reusable - num_cached,
            tokens_only_here=self._generated.count_tokens(generation, num_cached),
            failed_attempts=generation.failed_handoffs,
            num_prefill_nodes=len(self._context.members("prefill")),
        )

    def _settle(self, message: Settled) -> None:
        generation = self._receiver.settle(message)
        if generation and message.done:
            generation.count_cached(max(generation.num_computed, message.num_cached_tokens))
            generation.scores = list(message.scores)
            fits = self._scheduler.lanes[generation.lane].cache.receive(generation, message.spans)
            self._move(generation, Stage.RUNNING if fits else Stage.WAITING)
        elif generation and self._context.cluster_state.gate in ("retract", "abort"):
            self._retract(generation)
        elif generation:
            self._retry_handoff(generation)

    def _retry_handoff(self, generation: Generation) -> None:
        generation.failed_handoffs += 1
        self.num_failed_handoffs += 1
        self._context.journal.warn(generation.request.rid, "its handoff failed, and will be retried")
        self._move(generation, Stage.WAITING)

    def _retract(self, generation: Generation) -> None:
        self._flush(generation)
        generation.num_retractions += 1
        self._move(generation, Stage.WAITING)

    def _abort(self, generation: Generation, message: str) -> None:
        self._end(generation, FinishReason("abort", message=message))

    def _end(self, generation: Generation, finish: FinishReason | None) -> None:
        if finish:
            self._generated.add_output_of(generation)
            self._emit(generation, finish)
        else:
            self.num_refusals += 1
            self._context.effects.append(Refused(generation.key))
        self._move(generation, Stage.ENDED)
        del self._live[generation.key]

    def _move(self, generation: Generation, stage: Stage) -> None:
        if generation.stage is Stage.RUNNING:
            self._scheduler.stop(generation)
        else:
            self._lines[generation.stage].remove(generation)
        self._restored.pop(generation, None)
        generation.stage = stage
        self._context.journal.move(generation, None if stage is Stage.ENDED else stage.value, self._context.now)
        if stage in (Stage.WAITING, Stage.ENDED):
            self._receiver.give_up(generation)
            self._scheduler.release(generation)
        if stage is Stage.TRANSFER:
            self._generated.forget_prefix_of(generation)
            self._receiver.request(generation)
        if stage is Stage.RUNNING:
            self._scheduler.run(generation)
        elif stage is not Stage.ENDED:
            self._lines[stage].add(generation)

    def _flush(self, generation: Generation) -> None:
        if generation.unsent_logprobs:
            self._emit(generation)

    def _emit(self, generation: Generation, finish: FinishReason | None = None) -> None:
        version = self._scheduler.lanes[generation.lane].cache.version
        self._context.effects.append(generation.take_output(version, finish))
