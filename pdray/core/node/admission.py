"""Starts a decode node's waiting generations, here or at a prefill node."""

from pdray.core.node.context import Context
from pdray.core.node.generation import Generation, Stage
from pdray.core.node.remote_prefill import RemotePrefill
from pdray.core.node.stages import Stages
from pdray.core.scheduling.request_queue import position_of
from pdray.core.scheduling.scheduler import Scheduler
from pdray.protocol.geometry import PAGE_TOKENS


class Admitter:
    def __init__(
        self, context: Context, scheduler: Scheduler[Generation], stages: Stages, remote: RemotePrefill
    ) -> None:
        self._context, self._scheduler, self._stages, self._remote = context, scheduler, stages, remote
        self._queues = stages.queues[Stage.PREALLOC], stages.queues[Stage.WAITING]

    def advance(self) -> None:
        while generation := next(iter(self._stages.restored), None):
            is_remote = self._remote.is_worthwhile(generation, generation.num_computed)
            if is_remote and not self._remote.has_credit:
                break
            self._start(generation, is_remote=is_remote)
        for queue in self._queues:
            queue.wake(self._scheduler.is_claimed)
        while (generation := self._next()) and self._place(generation):
            pass

    def on_restored(self, generation: Generation, num_written: int) -> None:
        """The host tier has given what it had, and the rest may be worth a handoff."""
        generation.count_cached(num_written)
        is_current = self._scheduler.ranks[generation.dp_rank].cache.is_current(generation)
        if is_current and self._remote.is_worthwhile(generation, num_written):
            self._stages.move(generation, Stage.PREALLOC)
            self._stages.restored[generation] = None

    def _next(self) -> Generation | None:
        """Short prompts may pass one that lacks only a credit, but not one that lacks pages."""
        prealloc, waiting = (queue.head for queue in self._queues)
        if prealloc is None or (self._context.members("prefill") and not self._remote.has_credit):
            return waiting
        return min(prealloc, waiting or prealloc, key=position_of)

    def _place(self, generation: Generation) -> bool:
        """Moves the head of a queue on, unless it lacks room."""
        context, remote, queues = self._context, self._remote, self._stages.queues
        if context.config.geometry.num_states and self._would_displace_parked(generation):
            return False
        if (place := self._scheduler.find_place(generation)) is None:
            return False
        _, match, has_room = place
        if match.wait_for:
            queue = queues[generation.stage]
            queue.park(generation, match.wait_for)
            while (sibling := queue.head) and sibling.is_twin_of(generation):
                queue.park(sibling, match.wait_for)
            return True
        num_cached = match.num_tokens + match.num_on_host * PAGE_TOKENS
        is_remote = not match.kept and remote.is_worthwhile(generation, num_cached)  # no prefill node has that KV
        if not has_room:
            return False
        if is_remote and not remote.has_credit:
            self._stages.move(generation, Stage.PREALLOC)
            return True
        self._scheduler.admit(generation, place, is_remote=is_remote)
        context.journal.admit(generation, context.now)
        generation.count_cached(match.num_tokens)
        self._start(generation, is_remote=is_remote and not match.num_on_host)
        for queue in self._queues:
            queue.note_start(generation)
        return True

    def _would_displace_parked(self, generation: Generation) -> bool:
        """Those that wait for a snapshot keep their places, or later prompts would evict it before they had one."""
        num_parked = sum(queue.count_parked_before(generation) for queue in self._stages.queues.values())
        return num_parked > 0 and num_parked >= sum(rank.num_places for rank in self._scheduler.ranks)

    def _start(self, generation: Generation, *, is_remote: bool) -> None:
        if is_remote:
            self._remote.start(generation)
        else:
            self._stages.move(generation, Stage.RUNNING)
