"""Waits for the whole cluster to confirm the controller's latest orders."""

from collections.abc import Callable, Generator

from pdray.core.membership import Membership, Seat
from pdray.protocol.cluster import Orders
from pdray.protocol.errors import EngineUnavailableError

BARRIER_TIMEOUT = 120.0

Steps = Generator[None, None, None]
"""An operation, which yields whenever it must wait for reports or for time."""


class Barrier:
    """Evictions change the orders during a wait, so they are read afresh each time."""

    def __init__(self, membership: Membership, orders: Callable[[], Orders]) -> None:
        self._membership, self._orders = membership, orders

    def until_quiet(self) -> Steps:
        def is_quiet(seat: Seat) -> bool:
            return seat.status.quiet and (seat.role == "decode" or self._no_mail_in_transit())

        yield from self.until(is_quiet, "pause")

    def until_confirmed(self, action: str) -> Steps:
        def is_current(seat: Seat) -> bool:
            orders = self._orders()
            return seat.status.version == orders.version or all(member.id != seat.id for member in orders.members)

        yield from self.until(is_current, action)

    def until(self, condition: Callable[[Seat], bool], action: str, timeout: float = BARRIER_TIMEOUT) -> Steps:
        """Waits until every node has the latest orders and meets the condition, or is evicted and dead."""
        membership = self._membership
        deadline = membership.now + timeout
        while True:
            orders = self._orders()
            active = membership.active(orders)
            late = [seat for seat in active if seat.status.serial != orders.serial or not condition(seat)]
            late += membership.dying(orders)
            if not late:
                return
            for seat in active:
                if fault := membership.fault(seat):
                    raise EngineUnavailableError(
                        f"cannot {action}: {seat.id.name} ({fault}) is the last holder of the weights"
                    )
            if membership.now > deadline:
                names = ", ".join(seat.id.name for seat in late)
                raise EngineUnavailableError(f"{names} did not {action} within {timeout:g} s")
            yield

    def _no_mail_in_transit(self) -> bool:
        """A job or a settlement on its way would leave the two roles counting different handoffs."""
        seats = self._membership.active(self._orders())
        return not sum(seat.status.open_handoffs * (1 if seat.role == "decode" else -1) for seat in seats)
