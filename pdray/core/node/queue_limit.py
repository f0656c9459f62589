"""Keeps a decode node's queue within its share of the cluster's limit."""

from collections.abc import Iterator

from pdray.core.node.context import Context
from pdray.core.node.generation import Generation, Stage
from pdray.core.node.stages import Stages
from pdray.core.scheduling.scheduler import Scheduler
from pdray.policies.backpressure import queue_share

_QUEUED = (Stage.HELD, Stage.WAITING, Stage.PREALLOC)


class QueueLimit:
    """A newcomer counts once it has had its chance to start. Nothing older is ever refused."""

    def __init__(self, context: Context, scheduler: Scheduler[Generation], stages: Stages) -> None:
        self._context, self._scheduler, self._stages = context, scheduler, stages
        self._newcomers: list[Generation] = []

    def add(self, newcomer: Generation) -> None:
        self._newcomers.append(newcomer)

    def judge(self) -> Iterator[tuple[Generation, bool]]:
        """Each newcomer, newest first, and whether it may stay. The caller ends one that may not before it goes on."""
        newcomers = [generation for generation in self._newcomers if generation.stage is not Stage.ENDED]
        self._newcomers = []
        if not newcomers:
            return
        queues = [self._stages.queues[stage] for stage in _QUEUED]
        # With a slot free for it, one that waits only for a sibling's prefix or the next turn is as good as running.
        ran_out = self._scheduler.look_ups.ran_out
        soon = min(sum(len(queue) if ran_out else queue.num_parked for queue in queues), self._scheduler.num_free_slots)
        limit = self._share()
        excess = sum(map(len, queues)) - (soon if self._context.cluster_state.gate == "open" else 0) - limit
        for generation in reversed(newcomers):
            # One that did start may have taken a slot that was counted as a sibling's.
            overfull = len(self._stages.live) > limit + self._scheduler.num_slots
            refused = overfull or (excess > 0 and generation.stage in _QUEUED)
            excess -= refused
            yield generation, not refused

    def _share(self) -> int:
        config, peers = self._context.config, [member.id for member in self._context.members("decode")]
        peers = peers if config.id in peers else [*peers, config.id]
        return queue_share(config.max_queued_requests, rank=peers.index(config.id), num_nodes=len(peers))
