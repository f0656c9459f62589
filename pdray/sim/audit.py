"""The promises that can be checked at one node, after each turn of its loop."""

from pdray.protocol.cluster import PAUSE_MODES, ClusterState, Counters, Status
from pdray.protocol.events import CommitWeights, Effect, Event, Send, Step, WritePages
from pdray.protocol.handoff import Job
from pdray.protocol.requests import Output, Refused, RequestKey, StepTokens, Submit
from pdray.sim.world import World


class Audit:
    """Sees only what a driver does: the events that go in, the effects that come out, and the snapshots."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._cluster_state = ClusterState()
        self._ended: set[RequestKey] = set()
        self._moved: set[RequestKey] = set()
        self._gate_was_closed: list[bool] = []  # after each batch of this turn's events
        self._num_late_submits = 0
        self._drained_under: tuple[int, int] | None = None

    def on_events(self, events: list[Event]) -> None:
        self._num_late_submits = 0
        for event in events:
            if isinstance(event, ClusterState) and event.serial > self._cluster_state.serial:
                self._cluster_state = event
            elif isinstance(event, Submit):
                self._num_late_submits += 1
                if event.moved and event.key not in self._ended:
                    self._moved.add(event.key)
        self._gate_was_closed.append(self._world.paused or self._cluster_state.gate in PAUSE_MODES)

    def on_effects(self, effects: list[Effect], steps_in_flight: int) -> None:
        closed, self._gate_was_closed = self._gate_was_closed, []
        for effect in effects:
            match effect:
                case Step():
                    assert not closed[-1], "a step was launched behind the pause gate"
                case WritePages() | Send(message=Job()):
                    assert not closed[0], f"a handoff advanced behind the pause gate: {effect}"
                case CommitWeights():
                    assert not steps_in_flight, "weights were committed under a running step"
                case Output() | Refused():
                    self._on_reply(effect)
                case StepTokens(client, numbers=numbers):
                    keys = (RequestKey(client, number) for number in numbers)
                    assert self._ended.isdisjoint(keys), f"a token followed a request's end: {effect}"

    def on_snapshot(self, status: Status, counters: Counters, steps_in_flight: int) -> None:
        setup, queues = self._world.setup, counters.queues
        assert status.error is None, f"a sound node reported ill health: {status.error}; {counters}"
        assert counters.oldest_since.keys() == {name for name in queues if queues[name]}, f"ages are off: {counters}"
        assert bool(queues.get("quarantine")) >= bool(counters.pages_quarantined), f"no quarantine: {counters}"
        if not (counters.load or queues.get("quarantine") or steps_in_flight):
            assert not counters.pages_in_use, f"pages have no owner: {counters}"
            assert not counters.states_in_use, f"states have no owner: {counters}"
        if "waiting" in queues:
            assert status.drained or status.serial != self._drained_under, f"it took work once drained: {counters}"
            self._drained_under = status.serial if status.drained else None
            # Those that were moved here cannot be refused, and the last batch is judged in the next turn.
            excused = len(self._moved) + self._num_late_submits
            slots = setup.max_sequences * setup.num_dp_ranks
            assert counters.load - excused <= setup.max_queued_requests + slots, f"overfull: {counters}"

    def _on_reply(self, reply: Output | Refused) -> None:
        assert reply.key not in self._ended, f"something followed a request's end: {reply}"
        if isinstance(reply, Refused):
            assert reply.key not in self._moved, f"an admitted request was refused: {reply}"
        if isinstance(reply, Refused) or reply.finish:
            self._ended.add(reply.key)
            self._moved.discard(reply.key)
