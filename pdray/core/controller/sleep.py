"""Has every node give its memory back, and take it again."""

from pdray.core.controller.barrier import Barrier
from pdray.core.controller.context import ControllerContext
from pdray.core.controller.membership import Membership, NodeRecord
from pdray.core.controller.operation import Steps
from pdray.core.controller.pause_gate import PauseGate
from pdray.protocol.cluster import DRAIN_TIMEOUT, PauseMode
from pdray.protocol.errors import EngineUnavailableError, PdrayError
from pdray.protocol.sleep import MEMORY, SCHEDULING, Dropping, Tags

_MEMORY_TIMEOUT = 900.0  # a first wake compiles kernels


class Sleep:
    """A tag is `asleep` from before nodes free its memory until after they all have it back.

    `released` is what they must have freed. It differs from that only while a call is under way, and the next
    controller makes the two agree by releasing, so a call that is cut short never takes the trainer's memory.
    """

    def __init__(self, context: ControllerContext, membership: Membership, barrier: Barrier, gate: PauseGate) -> None:
        self._context, self._membership, self._barrier, self._gate = context, membership, barrier, gate

    def enter(self, tags: Tags, dropping: Dropping, mode: PauseMode, open_update: str | None) -> Steps[None]:
        context = self._context
        yield from self._barrier.until_confirmed("sleep")
        asleep = context.state.asleep
        drops = "weights" in tags and (dropping == "yes" or (dropping == "unless_asleep" and "weights" not in asleep))
        try:
            if not tags <= asleep:  # or a call that is repeated would abort the requests that wait for the wake
                yield from self._gate.close(mode, DRAIN_TIMEOUT)
            if tags & MEMORY and context.state.gate == "in_place":
                yield from self._gate.close("retract", DRAIN_TIMEOUT)
            context.publish(
                asleep=asleep | tags, weights_dropped=drops or context.state.weights_dropped, open_update=open_update
            )
        finally:
            self._gate.reopen()
        yield from self._release()
        if refusals := self._refusals():
            raise EngineUnavailableError(f"the engine is asleep, but still holds memory: {refusals}")

    def wake(self, tags: Tags, open_update: str | None) -> Steps[None]:
        context = self._context
        yield from self._barrier.until_confirmed("wake")
        before, asleep = context.state.released, context.state.asleep - tags - SCHEDULING
        context.publish(released=before - tags, open_update=open_update)
        try:
            yield from self._until_applied("wake")
            if before & tags and (refusals := self._refusals()):
                raise EngineUnavailableError(f"cannot wake: {refusals}. The engine stays asleep; free memory and retry")
        except PdrayError:
            context.publish(released=before)
            yield from self._until_applied("go back to sleep")
            raise
        context.publish(asleep=asleep)
        self._gate.reopen()
        yield from self._barrier.until_confirmed("wake")

    def recover(self) -> Steps[None]:
        state = self._context.state
        if state.released != state.asleep & MEMORY:
            self._context.publish(open_update=None)
            yield from self._release()

    def _release(self) -> Steps[None]:
        # A link that is coming up makes test writes, and one that is up keeps its peer's GPU memory allocated.
        def has_let_go(record: NodeRecord) -> bool:
            return not (record.status.has_links and "kv_cache" in self._context.state.asleep)

        yield from self._barrier.until(has_let_go, "close its links", _MEMORY_TIMEOUT, await_starting=True)
        self._context.publish(released=self._context.state.asleep & MEMORY)
        yield from self._until_applied("free its memory")

    def _until_applied(self, action: str) -> Steps[None]:
        def has_applied(record: NodeRecord) -> bool:
            return self._context.state.is_applied_by(record.status)

        yield from self._barrier.until(has_applied, action, _MEMORY_TIMEOUT, await_starting=True)

    def _refusals(self) -> str:
        records = self._membership.active()
        return "; ".join(f"{each.id.name}: {error}" for each in records if (error := each.status.memory_error))
