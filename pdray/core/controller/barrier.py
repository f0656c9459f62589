"""Waits for the whole cluster to confirm the controller's latest orders."""

from collections.abc import Callable, Generator

from pdray.core.controller.membership import Membership, NodeRecord
from pdray.protocol.cluster import ClusterState
from pdray.protocol.errors import EngineUnavailableError

BARRIER_TIMEOUT = 120.0

Steps = Generator[None, None, None]
"""An operation, which yields whenever it must wait for reports or for time."""


class Barrier:
    """Evictions change the orders during a wait, so they are read afresh each time."""

    def __init__(self, membership: Membership, cluster_state: Callable[[], ClusterState]) -> None:
        self._membership, self._cluster_state = membership, cluster_state

    def until_quiet(self) -> Steps:
        def is_quiet(record: NodeRecord) -> bool:
            return record.status.quiet and (record.role == "decode" or self._no_mail_in_transit())

        yield from self.until(is_quiet, "pause")

    def until_confirmed(self, action: str) -> Steps:
        def is_current(record: NodeRecord) -> bool:
            cluster_state = self._cluster_state()
            return record.status.version == cluster_state.version or all(
                member.id != record.id for member in cluster_state.members
            )

        yield from self.until(is_current, action)

    def until(self, condition: Callable[[NodeRecord], bool], action: str, timeout: float = BARRIER_TIMEOUT) -> Steps:
        """Waits until every node has the latest orders and meets the condition, or is evicted and dead."""
        membership = self._membership
        deadline = membership.now + timeout
        while True:
            cluster_state = self._cluster_state()
            active = membership.active(cluster_state)
            late = [
                record for record in active if record.status.serial != cluster_state.serial or not condition(record)
            ]
            late += membership.dying(cluster_state)
            if not late:
                return
            for record in active:
                if fault := membership.fault(record):
                    raise EngineUnavailableError(
                        f"cannot {action}: {record.id.name} ({fault}) is the last holder of the weights"
                    )
            if membership.now > deadline:
                names = ", ".join(record.id.name for record in late)
                raise EngineUnavailableError(f"{names} did not {action} within {timeout:g} s")
            yield

    def _no_mail_in_transit(self) -> bool:
        """A job or a settlement on its way would leave the two roles counting different handoffs."""
        records = self._membership.active(self._cluster_state())
        return not sum(record.status.open_handoffs * (1 if record.role == "decode" else -1) for record in records)
