"""Counts, on a decode node, the samples that still wait in their clients."""

from pdray.policies.backpressure import UNSENT_LEASE_SECONDS
from pdray.protocol.requests import Unsent


class UnsentCounts:
    """A count lapses unless it is repeated, so none outlives its client or a lost message."""

    def __init__(self) -> None:
        self._heard: dict[str, tuple[Unsent, float]] = {}  # by client: its last report, and when that came

    @property
    def num_samples(self) -> int:
        return sum(unsent.num_samples for unsent, _ in self._heard.values())

    @property
    def num_tokens(self) -> int:
        return sum(unsent.num_tokens for unsent, _ in self._heard.values())

    @property
    def oldest_since(self) -> dict[str, float]:
        return {"unsent": min(at - unsent.waited for unsent, at in self._heard.values())} if self._heard else {}

    def add(self, unsent: Unsent, now: float) -> None:
        self._heard[unsent.client] = unsent, now
        if not unsent.num_samples:
            del self._heard[unsent.client]

    def expire(self, now: float) -> None:
        for client in [client for client, (_, at) in self._heard.items() if now - at > UNSENT_LEASE_SECONDS]:
            del self._heard[client]
