"""Tells a decode node's clients how full it is."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from pdray.core.node.context import Context
from pdray.core.node.generation import Generation, Stage
from pdray.core.node.queue_order import QueueOrder
from pdray.core.node.stages import Stages
from pdray.core.scheduling.scheduler import Scheduler
from pdray.policies.balancing import Fill
from pdray.protocol.moves import Load


class _Told(NamedTuple):
    load: Load
    occasion: tuple[int, int]  # the node's level, and the client's own load


class LoadReporter:
    """A reply wakes its client, so one hears only when its own samples come or go, or the node's level changes."""

    def __init__(self, context: Context, scheduler: Scheduler[Generation], stages: Stages, order: QueueOrder) -> None:
        self._context, self._scheduler, self._stages, self._order = context, scheduler, stages, order
        self._told: dict[str, _Told] = {}

    def report(self, clients: Iterable[str]) -> None:
        """Follows the advance of the queues."""
        if len(self._context.members("decode")) < 2:
            return
        own_loads = self._stages.load_by_client
        fill = Fill(own_loads.total(), self._capacity())
        for client in clients:
            told, occasion = self._told.get(client), (fill.level, own_loads[client])
            if told is None or told.occasion != occasion:
                load = Load(
                    client,
                    self._context.config.id.name,
                    fill.capacity,
                    fill.load - own_loads[client],
                    self._next_length(),
                )
                self._told[client] = _Told(load, occasion)
                if told is None or told.load != load:
                    self._context.effects.append(load)

    def forget(self, client: str) -> None:
        self._told.pop(client, None)

    def _next_length(self) -> float | None:
        head = self._stages.queues[Stage.WAITING].head
        if head is None or not self._order.may_be_passed(head):
            return None
        return self._order.longest_sibling_of(head) or inf

    def _capacity(self) -> int:
        """Further samples are taken to be as large as those that it has."""
        scheduler = self._scheduler
        capacity = scheduler.num_slots - scheduler.num_free_slots
        if self._stages.queues[Stage.WAITING].head and not scheduler.look_ups.ran_out:
            return capacity
        for rank in scheduler.ranks:
            pool = rank.cache.pool
            fitting = pool.num_available * max(1, rank.num_admitted) // max(1, pool.num_in_use)
            capacity += min(rank.num_places, fitting)
        return capacity
