"""A decode node's side of its handoffs."""

from collections import Counter
from dataclasses import dataclass
from typing import Generic

from pdray.core.cache.holdings import Holdings
from pdray.core.cache.kv_cache_manager import KVCacheManager
from pdray.core.node.context import Context
from pdray.core.scheduling.request_queue import S
from pdray.policies.routing import PrefixRouter
from pdray.protocol.cluster import PAUSE_MODES, Member, NodeId
from pdray.protocol.events import Fence, Send
from pdray.protocol.geometry import PAGE_TOKENS, pages_for
from pdray.protocol.handoff import Attempt, Cancel, Job, Settled


@dataclass
class _Transfer(Generic[S]):
    sequence: S | None  # None once it has been given up: the pages are then in quarantine
    dp_rank: int
    held: Holdings
    direct: bool  # the writer may copy without the network
    generation: int  # of the endpoint that the writer was given
    fence_at: float = float("inf")


class HandoffReceiver(Generic[S]):
    """Holds each job's destination pages and state until no write can land in them.

    A UCX write cannot be cancelled, so a timeout ends a request but never a quarantine. Only three things do:
    the writer settles; the writer is dead; or the writer needs the network and this node has closed its agent.
    """

    def __init__(self, context: Context, caches: list[KVCacheManager]) -> None:
        self.bytes_received = self.num_quarantined_pages = 0
        self._context, self._caches, self._policy = context, caches, context.config.handoff
        self._router = PrefixRouter(affinity=4)
        self._transfers: dict[Attempt, _Transfer[S]] = {}  # oldest first
        self._attempt_of: dict[S, Attempt] = {}
        self._num_open: Counter[NodeId] = Counter()
        self._heard_at: dict[NodeId, float] = {}  # of each prefill node with open jobs
        self._num_attempts = 0
        self.is_fencing = False

    @property
    def num_quarantined(self) -> int:
        return len(self._transfers) - len(self._attempt_of)

    @property
    def stuck_writers(self) -> frozenset[NodeId]:
        return frozenset(attempt.prefill for attempt, transfer in self._overdue() if transfer.direct)

    def nodes_with_credit(self) -> dict[NodeId, Member]:
        members = [] if self.is_fencing else self._context.members("prefill")
        return {member.id: member for member in members if self._num_open[member.id] < self._policy.credits}

    def request(self, sequence: S) -> None:
        """Asks for the KV that an admitted sequence lacks."""
        context, members = self._context, self.nodes_with_credit()
        tokens = sequence.tokens(0, sequence.num_reusable)
        writer = self._router.choose(tokens, {node: self._num_open[node] for node in members})
        attempt = Attempt(context.config.id, writer, self._num_attempts)
        pages = sequence.pages[sequence.num_computed // PAGE_TOKENS : pages_for(sequence.num_reusable)]
        direct = members[writer].endpoint.can_copy_directly(context.endpoint)
        held = self._caches[sequence.dp_rank].hold(pages, sequence.state)
        self._transfers[attempt] = _Transfer(sequence, sequence.dp_rank, held, direct, context.endpoint.generation)
        self._attempt_of[sequence] = attempt
        self._num_attempts += 1
        self._num_open[writer] += 1
        self._heard_at.setdefault(writer, context.unpaused_time)
        job = Job(
            attempt=attempt,
            settled_below=next(iter(self._transfers)).number,
            token_ids=tokens,
            cache_salt=sequence.prompt.cache_salt,
            pages=pages,
            endpoint=context.endpoint,
            scoring=sequence.scoring,
            dp_rank=sequence.dp_rank,
            state=sequence.state,
            num_output_tokens=len(sequence.output),
            priority=sequence.priority,
        )
        context.effects.append(Send(writer, job))

    def give_up(self, sequence: S) -> None:
        if attempt := self._attempt_of.pop(sequence, None):
            transfer = self._transfers[attempt]
            transfer.sequence = None
            self.num_quarantined_pages += len(transfer.held.pages)
            self._context.journal.move(attempt, "quarantine", self._context.now)
            transfer.fence_at = min(transfer.fence_at, self._context.now + self._policy.fence_timeout)
            self._context.effects.append(Send(attempt.prefill, Cancel(attempt)))

    def settle(self, message: Settled) -> S | None:
        """Returns the sequence that was waiting, if one still is."""
        if message.attempt not in self._transfers:
            return None
        self._heard_at[message.attempt.prefill] = self._context.unpaused_time
        if message.done:
            held = self._transfers[message.attempt].held
            self.bytes_received += self._context.config.geometry.bytes_of(len(held.pages), len(held.states))
        return self._close(message.attempt)

    def mark_stalled(self, attempt: Attempt) -> None:
        if attempt in self._transfers:
            self._transfers[attempt].fence_at = self._context.now

    def after_fence(self) -> None:
        self.is_fencing = False

    def supervise(self) -> list[S]:
        """Frees what is safe to free, and returns the sequences whose handoffs will not end well."""
        context, cluster_state = self._context, self._context.cluster_state
        failed = []
        for attempt, transfer in list(self._transfers.items()):
            writer = attempt.prefill
            fenced = transfer.generation < context.endpoint.generation
            silent = context.unpaused_time - self._heard_at[writer] > self._policy.silence_timeout
            if cluster_state.is_evicted(writer) and not transfer.direct:
                transfer.fence_at = context.now
            frozen = writer.name in cluster_state.leaving and cluster_state.gate in PAUSE_MODES  # it could not leave
            hopeless = (
                fenced or silent or frozen or cluster_state.is_evicted(writer) or transfer.fence_at <= context.now
            )
            if hopeless and (sequence := transfer.sequence):
                failed.append(sequence)
                self.give_up(sequence)
            # Even a dead writer's bytes may still be on the network, so only a fence clears that path.
            if cluster_state.is_dead(writer) if transfer.direct else fenced:
                self._close(attempt)
        if not self.is_fencing and any(not transfer.direct for _, transfer in self._overdue()):
            self.is_fencing = True
            context.effects.append(Fence())
        return failed

    def _overdue(self) -> list[tuple[Attempt, _Transfer[S]]]:
        return [item for item in self._transfers.items() if item[1].fence_at <= self._context.now]

    def _close(self, attempt: Attempt) -> S | None:
        transfer = self._transfers.pop(attempt)
        self._caches[transfer.dp_rank].give_back(transfer.held)
        self._num_open[attempt.prefill] -= 1
        if not self._num_open[attempt.prefill]:
            del self._num_open[attempt.prefill], self._heard_at[attempt.prefill]
        if transfer.sequence:
            del self._attempt_of[transfer.sequence]
        else:
            self.num_quarantined_pages -= len(transfer.held.pages)
            self._context.journal.move(attempt, None, self._context.now)
        return transfer.sequence
