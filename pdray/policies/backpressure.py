"""How much may wait at a decode node, and how a client that waits for room finds it."""

from dataclasses import dataclass


def queue_share(limit: int, *, rank: int, num_nodes: int) -> int:
    """The shares add up to the cluster's limit, so no request needs to ask the controller."""
    return limit // num_nodes + (rank < limit % num_nodes)


@dataclass
class SendWindow:
    """How many requests one client keeps at one node. A refusal shrinks it to fit; quiet ticks widen it again."""

    size: int = 512
    _growth: int = 512

    def on_refusal(self, outstanding: int) -> None:
        self.size, self._growth = outstanding, 1

    def on_tick(self, outstanding: int) -> None:
        if outstanding >= self.size:
            self.size += self._growth
            self._growth = min(2 * self._growth, 4096)
