"""Which of a decode node's generations have a grammar's matcher, and how far each may sample."""

from pdray.core.node.context import Context
from pdray.core.node.generation import Generation
from pdray.core.scheduling.sequence import ALL_MASKS
from pdray.protocol.events import DropMatcher, MatcherReady, StartMatcher

START_TIMEOUT = 120.0


class Constraints:
    """A matcher lasts as long as its generation's slot. Like KV it is a cache, which is made again from the tokens."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._owners: dict[int, Generation] = {}
        self._deadlines: dict[int, float] = {}  # of those that are starting, earliest first
        self._slow: set[int] = set()
        self._num_started = 0

    @property
    def is_awaited(self) -> bool:
        """A generation may have nothing to compute until a matcher has."""
        return bool(self._deadlines or self._slow)

    def owner_of(self, number: int) -> Generation | None:
        return self._owners.get(number)

    def start(self, generation: Generation) -> None:
        sampling = generation.request.sampling
        if sampling.grammar is None or generation.matcher is not None:
            return
        number = self._num_started = self._num_started + 1
        generation.matcher, generation.num_masks = number, 0
        self._owners[number], self._deadlines[number] = generation, self._context.unpaused_time + START_TIMEOUT
        self._context.effects.append(StartMatcher(number, sampling, tuple(generation.output)))

    def drop(self, generation: Generation) -> None:
        if (number := generation.matcher) is not None:
            generation.matcher, generation.num_masks = None, ALL_MASKS
            del self._owners[number]
            self._stop_waiting(number)
            self._context.effects.append(DropMatcher(number))

    def on_ready(self, event: MatcherReady) -> None:
        if generation := self._owners.get(event.number):
            self._stop_waiting(event.number)
            generation.num_masks = ALL_MASKS if event.num_masks is None else event.num_masks
            if event.num_masks is not None:
                self._slow.add(event.number)

    def first_overdue(self) -> Generation | None:
        number = next(iter(self._deadlines), None)
        return self._owners[number] if number and self._deadlines[number] < self._context.unpaused_time else None

    def _stop_waiting(self, number: int) -> None:
        self._deadlines.pop(number, None)
        self._slow.discard(number)
