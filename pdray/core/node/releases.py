"""Chooses the generations that a decode node gives up when a client has room for them elsewhere."""

from collections.abc import Iterator
from heapq import merge
from itertools import islice

from pdray.core.node.context import Context
from pdray.core.node.generation import Generation, Stage
from pdray.core.node.output_batcher import OutputBatcher
from pdray.core.node.queue_order import QueueOrder
from pdray.core.node.remote_prefill import RemotePrefill
from pdray.core.node.stages import Stages
from pdray.core.scheduling.request_queue import position_of
from pdray.core.scheduling.scheduler import Scheduler
from pdray.policies.balancing import MOST_MOVES, pays_to_move_ahead, pays_to_move_running, pays_to_move_waiting
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.moves import Passage, Release, Released


class Releases:
    """Only the node knows what it has cached, how far each sample has come and which would start next."""

    def __init__(
        self,
        context: Context,
        scheduler: Scheduler[Generation],
        stages: Stages,
        remote: RemotePrefill,
        order: QueueOrder,
        outputs: OutputBatcher,
    ) -> None:
        self._context, self._scheduler, self._stages = context, scheduler, stages
        self._remote, self._order, self._outputs = remote, order, outputs
        self._asked: list[Release] = []

    def add(self, release: Release) -> None:
        self._asked.append(release)

    def answer(self) -> None:
        """Follows the verdict on newcomers, so that none is both released and refused."""
        context = self._context
        is_open = context.gate_is_open and context.cluster_state.gate == "open"
        asked, self._asked = self._asked, []
        for release in asked:
            chosen = self._running(release, release.long_run) if release.long_run else self._waiting(release)
            samples = {}
            for generation in list(islice(chosen, release.count if is_open else 0)):
                self._outputs.flush(generation)
                samples[generation.key.number] = self._passage_of(generation)
                generation.is_kv_reported = False
                self._stages.move(generation, Stage.MOVING)
            context.effects.append(Released(release.client, context.config.id.name, release.number, samples))

    def _passage_of(self, generation: Generation) -> Passage:
        return Passage(
            num_moves=generation.num_moves + 1,
            is_probe=self._order.is_probe(generation),
            longest_sibling=self._order.longest_sibling_of(generation),
            waited=self._context.journal.export(generation, self._context.now),
            num_cached_tokens=generation.num_cached_tokens,
            num_retractions=generation.num_retractions,
        )

    def _waiting(self, release: Release) -> Iterator[Generation]:
        """The foremost go, as they are the longest or the most urgent.

        A queue there may be slower than this one, so no urgent sample joins it, and none spends its last move so.
        """
        scheduler, running = self._scheduler, self._scheduler.running
        queues = [self._stages.queues[stage] for stage in (Stage.PREALLOC, Stage.WAITING)]
        typical_length = sum(generation.num_output_tokens for generation in running) // max(1, len(running))
        previous, pays, num_free = None, False, release.num_free
        least_urgent = max((queue.tail.request.priority for queue in queues if queue.tail), default=0)
        for generation in merge(*(queue.ready for queue in queues), key=position_of):
            if generation.slot is not None or not _may_move(generation, release):
                continue
            is_urgent = generation.request.priority < least_urgent
            if num_free <= 0 and (is_urgent or generation.num_moves == MOST_MOVES - 1):
                continue
            if not (previous and generation.is_twin_of(previous)):
                if not scheduler.look_ups.spend(generation.num_tokens * len(scheduler.ranks)):
                    return
                matches = [rank.cache.look_up(generation) for rank in scheduler.ranks]
                if any(match.kept for match in matches):
                    continue  # its episode's KV from older weights, which no other node could make
                cached = PAGE_TOKENS * max(match.num_common_pages for match in matches)
                is_turn, length = (
                    self._remote.count_generated_here(generation, cached) > 0,
                    self._order.length_of(generation),
                )
                if release.longer_than is None:
                    pays = pays_to_move_waiting(
                        cached_tokens=cached,
                        is_turn=is_turn,
                        num_waiting=self._stages.num_waiting,
                        typical_length=max(typical_length, length),
                    )
                elif not (
                    pays := pays_to_move_ahead(
                        cached_tokens=cached, is_turn=is_turn, length=length, longer_than=release.longer_than
                    )
                ):
                    return
            previous = generation
            if pays:
                num_free -= 1
                yield generation

    def _running(self, release: Release, long_run: int) -> Iterator[Generation]:
        """The cheapest to compute again go first. KV that an `in_place` update has kept could not be, so it stays."""
        for generation in sorted(self._scheduler.running, key=lambda generation: generation.num_tokens):
            is_current = self._scheduler.ranks[generation.dp_rank].cache.is_current(generation)
            pays = pays_to_move_running(
                num_tokens=generation.num_tokens,
                num_output_tokens=generation.num_output_tokens,
                longest_sibling=self._order.length_of(generation),
                long_run=long_run,
            )
            if pays and is_current and _may_move(generation, release):
                yield generation


def _may_move(generation: Generation, release: Release) -> bool:
    return generation.key.client == release.client and generation.num_moves < MOST_MOVES
