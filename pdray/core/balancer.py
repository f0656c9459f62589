"""Decides when a client asks a decode node to give up samples, and where they go."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pdray.policies.balancing import Fill, MovePolicy
from pdray.protocol.cluster import NodeId
from pdray.protocol.moves import Load, Released

_REST_SECONDS = 0.1  # before a node is asked again, after it had nothing worth moving
_REST_SECONDS_IF_ALL_RUN = 1.0


class Ask(NamedTuple):
    number: int
    source: NodeId
    target: NodeId
    amount: int
    long_run: int | None = None
    longer_than: float | None = None
    num_free: int = 0


class Balancer:
    """It goes by what the nodes themselves report, so every client sees the others' samples with no controller."""

    def __init__(self, policy: MovePolicy) -> None:
        self._policy = policy
        self._loads: dict[str, Load] = {}  # these three by the node's name
        self._asks: dict[str, Ask] = {}
        self._rests_until: dict[str, float] = {}

    @property
    def is_resting(self) -> bool:
        return bool(self._rests_until)

    def are_full(self, loads: Mapping[NodeId, int]) -> bool:
        return all(node.name in self._loads and load >= self._loads[node.name].capacity for node, load in loads.items())

    def on_load(self, load: Load) -> None:
        self._loads[load.node] = load

    def on_released(self, released: Released, now: float) -> NodeId | None:
        """Where those samples should go, unless the question has been forgotten."""
        if (ask := self._asks.get(released.node)) is None or ask.number != released.number:
            return None
        del self._asks[released.node]
        if not released.samples:
            self._rests_until[released.node] = now + (_REST_SECONDS_IF_ALL_RUN if ask.long_run else _REST_SECONDS)
        return ask.target

    def rest(self, node: NodeId, now: float) -> None:
        self._rests_until[node.name] = now + _REST_SECONDS

    def tick(self, now: float) -> None:
        self._rests_until = {name: until for name, until in self._rests_until.items() if until > now}

    def forget(self, node: NodeId) -> None:
        self._loads.pop(node.name, None)
        self._asks.pop(node.name, None)

    def plan(
        self,
        own_loads: Mapping[NodeId, int],
        targets: Sequence[NodeId],
        numbers: Iterator[int],
        receiving: set[NodeId],
        *,
        may_move_running: bool,
    ) -> list[Ask]:
        """Each node is asked one thing at a time. The `receiving` have yet to report samples that are on their way."""
        fills = {
            node: Fill(own + load.others, load.capacity)
            for node, own in own_loads.items()
            if (load := self._loads.get(node.name))
        }
        for ask in self._asks.values():
            _shift(fills, ask)
            receiving.add(ask.target)
        sources = [node for node, fill in fills.items() if own_loads[node] and self._is_crowded(fill)]
        if not sources:
            return []
        asks = [Ask(next(numbers), node, node, 0) for node in targets if node not in fills and self._is_free(node)]
        known = [node for node in targets if node in fills]
        for source in sorted(filter(self._is_free, sources), key=lambda node: -fills[node].surplus) if known else ():
            target = min(known, key=lambda node: fills[node].surplus)
            if count := self._policy.count_waiting(fills[source], fills[target]):
                asks.append(Ask(next(numbers), source, target, count, num_free=max(0, -fills[target].surplus)))
            elif may_move_running and (count := self._policy.count_running(fills[source], fills[target])):
                asks.append(Ask(next(numbers), source, target, count, self._policy.long_run))
            elif longer := self._ask_for_longer(
                source, [node for node in known if node not in receiving], fills, numbers
            ):
                asks.append(longer)
            else:
                continue
            receiving.add(asks[-1].target)
            _shift(fills, asks[-1])
        self._asks |= {ask.source.name: ask for ask in asks}
        return asks

    def _ask_for_longer(
        self, source: NodeId, targets: list[NodeId], fills: Mapping[NodeId, Fill], numbers: Iterator[int]
    ) -> Ask | None:
        lengths = {node: length for node in targets if (length := self._loads[node.name].next_length) is not None}
        if not lengths:
            return None
        target = min(lengths, key=lengths.__getitem__)
        if (least := self._policy.longer_than(self._loads[source.name].next_length, lengths[target])) is None:
            return None
        return Ask(next(numbers), source, target, fills[target].reserve, longer_than=least)

    def _is_crowded(self, fill: Fill) -> bool:
        return fill.surplus > 0 or fill.load >= self._policy.least_gap

    def _is_free(self, node: NodeId) -> bool:
        return node.name not in self._asks and node.name not in self._rests_until


def _shift(fills: dict[NodeId, Fill], ask: Ask) -> None:
    for node, change in (ask.source, -ask.amount), (ask.target, ask.amount):
        if fill := fills.get(node):
            fills[node] = Fill(fill.load + change, fill.capacity)
