"""Waits for the whole cluster to confirm the controller's latest state."""

from collections.abc import Callable

from pdray.core.controller.context import ControllerContext
from pdray.core.controller.holders import Holders
from pdray.core.controller.membership import Membership, NodeRecord
from pdray.core.controller.operation import Steps
from pdray.protocol.errors import EngineUnavailableError

BARRIER_TIMEOUT = 120.0


class Barrier:
    """Evictions change the state during a wait, so it is read afresh each time."""

    def __init__(self, context: ControllerContext, membership: Membership, holders: Holders) -> None:
        self._context, self._membership, self._holders = context, membership, holders

    def until_quiet(self) -> Steps[None]:
        def is_quiet(record: NodeRecord) -> bool:
            return record.status.quiet and (record.role == "decode" or self._no_mail_in_transit())

        yield from self.until(is_quiet, "pause")

    def until_confirmed(self, action: str, *, excuse_ailing: bool = False) -> Steps[None]:
        """Every holder of the weights has then installed them, under their latest name, and where they belong."""

        def is_current(record: NodeRecord) -> bool:
            state, status = self._context.state, record.status
            return (status.version == state.version or not self._holders.holds(record)) and state.is_applied_by(status)

        yield from self.until(is_current, action, excuse_ailing=excuse_ailing)

    def until(
        self,
        condition: Callable[[NodeRecord], bool],
        action: str,
        timeout: float = BARRIER_TIMEOUT,
        *,
        excuse_ailing: bool = False,
        await_starting: bool = False,
    ) -> Steps[None]:
        """Waits until every node has the latest state and meets the condition, or is evicted and dead."""
        context, membership = self._context, self._membership
        deadline = context.now + timeout
        while True:
            asked = membership.sound() if excuse_ailing else membership.active()
            late = [record for record in asked if record.status.serial != context.state.serial or not condition(record)]
            late += membership.dying() + (membership.starting() if await_starting else [])
            if not late:
                return
            for record in asked:
                if fault := membership.fault(record):
                    raise EngineUnavailableError(
                        f"cannot {action}: {record.id.name} ({fault}) is the last holder of the weights; "
                        "wait for it, or send a full update, which replaces it"
                    )
            if context.now > deadline:
                names = ", ".join(record.id.name for record in late)
                raise EngineUnavailableError(f"{names} did not {action} within {timeout:g} s")
            yield

    def _no_mail_in_transit(self) -> bool:
        """A job or its answer on the way would leave the two roles counting different handoffs."""
        records = self._membership.active()
        return not sum(record.status.open_handoffs * (1 if record.role == "decode" else -1) for record in records)
