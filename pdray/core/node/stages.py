"""Which stage each of a decode node's generations is in."""

from collections import Counter

from pdray.core.node.constraints import Constraints
from pdray.core.node.context import Context
from pdray.core.node.generation import Generation, Stage
from pdray.core.node.handoff_receiver import HandoffReceiver
from pdray.core.scheduling.request_queue import RequestQueue
from pdray.core.scheduling.scheduler import Scheduler
from pdray.protocol.requests import RequestKey


class Stages:
    """Every change of stage goes through `move`, which gives back whatever the new stage may not hold."""

    def __init__(
        self, context: Context, scheduler: Scheduler[Generation], receiver: HandoffReceiver[Generation]
    ) -> None:
        self.live: dict[RequestKey, Generation] = {}
        self.queues: dict[Stage, RequestQueue[Generation]] = {
            stage: RequestQueue() for stage in Stage if stage not in (Stage.RUNNING, Stage.ENDED)
        }
        self.restored: dict[Generation, None] = {}  # in PREALLOC, holding pages that came from the host tier
        self.constraints = Constraints(context)
        self.num_waiting_tokens = 0
        self.load_by_client: Counter[str] = Counter()  # leaving out those that are moving
        self._waiting_tokens: dict[Generation, int] = {}
        self._by_rid: dict[str, dict[Generation, None]] = {}
        self._context, self._scheduler, self._receiver = context, scheduler, receiver

    @property
    def num_waiting(self) -> int:
        """Those that have yet to be given a slot."""
        return len(self._waiting_tokens)

    def with_rid(self, rid: str | None) -> list[Generation]:
        """None matches any."""
        return list(self.live.values() if rid is None else self._by_rid.get(rid, ()))

    def add(self, generation: Generation) -> None:
        self.live[generation.key] = generation
        self._by_rid.setdefault(generation.request.rid, {})[generation] = None
        if drafter := self._scheduler.drafter:
            drafter.add(generation)
        self._enter(generation)

    def move(self, generation: Generation, stage: Stage) -> None:
        if generation.stage is Stage.RUNNING:
            self._scheduler.stop(generation)
        else:
            self.queues[generation.stage].remove(generation)
        if generation.stage is not Stage.MOVING:
            self.load_by_client[client := generation.key.client] -= 1
            if not self.load_by_client[client]:
                del self.load_by_client[client]
        self.restored.pop(generation, None)
        self.num_waiting_tokens -= self._waiting_tokens.pop(generation, 0)
        if stage in (Stage.WAITING, Stage.MOVING, Stage.ENDED):
            self._receiver.give_up(generation)
            self._scheduler.release(generation)
            self.constraints.drop(generation)
        elif generation.slot is not None:
            self.constraints.start(generation)
        generation.stage = stage
        self._enter(generation)

    def _enter(self, generation: Generation) -> None:
        stage = generation.stage
        self._context.journal.move(generation, None if stage is Stage.ENDED else stage.value, self._context.now)
        if stage not in (Stage.MOVING, Stage.ENDED):
            self.load_by_client[generation.key.client] += 1
        if stage is Stage.RUNNING:
            self._scheduler.run(generation)
        elif stage is Stage.ENDED:
            rid = generation.request.rid
            del self.live[generation.key], self._by_rid[rid][generation]
            if not self._by_rid[rid]:
                del self._by_rid[rid]
            if drafter := self._scheduler.drafter:
                drafter.remove(generation)
        else:
            self.queues[stage].add(generation)
            if stage not in (Stage.TRANSFER, Stage.MOVING):
                self._waiting_tokens[generation] = generation.num_tokens
                self.num_waiting_tokens += generation.num_tokens
