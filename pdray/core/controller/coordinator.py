"""The changes that the whole cluster makes together, one at a time: pauses, sleeps, commits, joins and resizes."""

from collections import deque
from typing import Any

from pdray.core.controller.abort_history import AbortHistory
from pdray.core.controller.barrier import Barrier
from pdray.core.controller.context import ControllerContext
from pdray.core.controller.holders import Holders
from pdray.core.controller.joining import Joining
from pdray.core.controller.membership import Membership
from pdray.core.controller.operation import Operation, Steps
from pdray.core.controller.pause_gate import PauseGate
from pdray.core.controller.sleep import Sleep
from pdray.core.controller.update import ANYONE, Update
from pdray.protocol.cluster import NodeId, NodeResources, PauseMode
from pdray.protocol.errors import EngineUnavailableError, WeightUpdateError
from pdray.protocol.requests import Version
from pdray.protocol.sleep import Dropping, Tags
from pdray.protocol.updates import Commit

_TARGET_TIMEOUT = 180.0  # long enough for a node to restart


class Coordinator:
    """Operations run in the order that they were asked for, so any race between them has a serial result."""

    def __init__(self, context: ControllerContext, membership: Membership, holders: Holders, joining: Joining) -> None:
        self.num_enqueued = 0
        self.aborts = AbortHistory(context.term)
        self._context, self._membership, self._holders, self._joining = context, membership, holders, joining
        self._barrier = Barrier(context, membership, holders)
        self._gate = PauseGate(context, self._barrier, self.aborts)
        self._sleep = Sleep(context, membership, self._barrier, self._gate)
        self._queue: deque[Operation[None]] = deque()
        self._last_join: Operation[None] | None = None

    def hold_weights(self, nodes: list[NodeId]) -> bool:
        """Whether these nodes, or all of them that are not lost, have what an update leaves as it is."""
        holders, loss = self._holders, self._membership.loss
        living = [self._membership.records[node.name] for node in nodes if not loss(node)]
        return bool(holders.sound()) and all(map(holders.holds, living))

    def has_installed(self, node: NodeId) -> bool:
        return not self._membership.loss(node) and self._holders.has_installed(self._membership.records[node.name])

    def recover(self) -> Operation[None]:
        """Finishes a commit or a sleep that the last controller began, and lifts a pause that no caller was told of."""
        self.aborts.recall_pause(self._context.state.last_abort_pause)
        return self._enqueue(self._recover())

    def pause(self, mode: PauseMode, drain_timeout: float) -> Operation[None]:
        operation = self._enqueue(self._pause(mode, drain_timeout))
        self._gate.wanted[operation] = mode
        return operation

    def resume(self) -> Operation[None]:
        return self._enqueue(self._resume())

    def sleep(self, tags: Tags, dropping: Dropping, mode: PauseMode, open_update: str | None) -> Operation[None]:
        operation = self._enqueue(self._sleep.enter(tags, dropping, mode, open_update))
        self._gate.wanted[operation] = mode
        return operation

    def wake(self, tags: Tags, open_update: str | None) -> Operation[None]:
        return self._enqueue(self._sleep.wake(tags, open_update))

    def flush_cache(self, retract: bool) -> Operation[None]:
        """With `retract`, running requests lose their KV too."""
        steps = self._flush_cache()
        return self._enqueue(self._gate.while_closed("retract", steps, escalate=True) if retract else steps)

    def rename(self, name: str) -> Operation[None]:
        return self._enqueue(self._gate.while_closed("in_place", self._rename(name), escalate=False))

    def commit(self, update: Update, commit: Commit) -> Operation[None]:
        """For an update that its nodes have sealed."""
        return self._enqueue(self._commit(update, commit))

    def resize(self, resources: dict[str, NodeResources], leaving: frozenset[str] = frozenset()) -> Operation[None]:
        """Sets which nodes there should be. Any that is left out must have been drained and then killed."""
        # Noted at once, since a pause that is ahead in the queue may be waiting to hear that a writer is dead.
        self._membership.wanted = frozenset(resources)
        return self._enqueue(self._resize(resources, leaving))

    def between_commits(self, steps: Steps[None]) -> Operation[None]:
        """Runs `steps` after earlier operations, when every sound holder serves the committed weights."""
        return self._enqueue(self._between_commits(steps))

    def targets(self) -> list[NodeId]:
        """The nodes on which to stage an update: those that hold weights, or if none does, those that wait for them."""
        return [record.id for record in self._holders.sound() or self._membership.sound()]

    def find_targets(self, *, may_replace_last_holder: bool) -> Steps[list[NodeId]]:
        context, membership = self._context, self._membership
        yield from self._enqueue(self._between_commits(None)).wait()
        began_at = context.now
        while not (nodes := self.targets()):
            is_restarting = len(ailing := self._holders.ailing()) < len(membership.records)
            if context.now > began_at + _TARGET_TIMEOUT or not (is_restarting or may_replace_last_holder):
                raise EngineUnavailableError("no node is ready to take weights")
            # Its successor is the only place to stage them. That costs the old weights, so it gets time to come back.
            if not is_restarting and context.now > began_at + membership.timeout:
                membership.review(evict=ailing[:1])
            yield
        if context.now > began_at:  # a holder that has come back may be in the middle of a commit
            yield from self._enqueue(self._between_commits(None)).wait()
        return nodes

    def advance(self) -> bool:
        """Returns whether any operation ended."""
        # A join takes its turn like any other operation, or a busy trainer would keep replacements out.
        if (self._last_join is None or self._last_join.done) and self._holders.joiners():
            self._last_join = self._enqueue(self._joining.run())
        length = len(self._queue)
        while self._queue and self._queue[0].step():
            self._gate.wanted.pop(self._queue.popleft(), None)
        return len(self._queue) < length

    def _recover(self) -> Steps[None]:
        try:
            yield from self._barrier.until_confirmed("recover")
        finally:
            self._gate.reopen()
        yield from self._sleep.recover()
        yield from self._catch_up()

    def _pause(self, mode: PauseMode, drain_timeout: float) -> Steps[None]:
        yield from self._gate.close(mode, drain_timeout)
        self._context.publish(caller_paused=True)
        yield from self._barrier.until_quiet()

    def _resume(self) -> Steps[None]:
        self._context.publish(caller_paused=False)
        self._gate.reopen()
        yield from self._barrier.until_confirmed("continue")

    def _flush_cache(self) -> Steps[None]:
        yield from self._confirm("flush", num_flushes=self._context.state.num_flushes + 1)

    def _rename(self, name: str) -> Steps[None]:
        yield from self._confirm("take the new name", version=self._context.state.version._replace(name=name))

    def _resize(self, resources: dict[str, NodeResources], leaving: frozenset[str]) -> Steps[None]:
        records = self._membership.records
        removed = {name: record.id.incarnation for name, record in records.items() if name not in resources}
        self._membership.resize(resources)
        self._context.publish(node_resources=resources, leaving=leaving, dead=self._context.state.dead | removed)
        self._holders.review()
        yield from self._barrier.until_confirmed("resize")

    def _between_commits(self, steps: Steps[None] | None) -> Steps[None]:
        yield from self._barrier.until_confirmed("answer", excuse_ailing=True)
        yield from steps or ()

    def _commit(self, update: Update, commit: Commit) -> Steps[None]:
        if not (update.coverage.missing() or all(map(self._membership.loss, update.nodes))):
            self._membership.review(evict=self._holders.ailing())  # nothing that only they have is needed now
        steps = self._roll_forward(update, commit)
        yield from self._gate.while_closed(commit.mode or "retract", steps, escalate=commit.mode is not None)
        update.end_phase("resume", self._context.now)
        yield from self._catch_up()

    def _roll_forward(self, update: Update, commit: Commit) -> Steps[None]:
        context, state = self._context, self._context.state
        update.end_phase("pause", context.now)
        if not any(record.status.staged_update == update.id for record in self._membership.active()):
            raise WeightUpdateError("every node that staged this update has gone; send it again")
        epoch = state.version.epoch + 1
        name = commit.weight_version if commit.weight_version is not None else update.weight_version
        # The commit point. From here on, a node runs no step until it has these weights.
        context.publish(
            version=Version(
                epoch, f"update-{epoch}-{context.term % 16**6:06x}" if name is None else name, commit.adapter
            ),
            has_adapter=update.has_adapter and not commit.unloads,
            update_id=update.id,
            weights_dropped=False,
            unspanned_epoch=epoch if state.gate in ("drain", "abort") else state.unspanned_epoch,
            model_path=update.folder or state.model_path,
            unfinished={owner: each for owner, each in state.unfinished.items() if owner not in (update.owner, ANYONE)},
            caller_paused=state.caller_paused or commit.keep_pause,
        )
        self._holders.review()
        yield from self._barrier.until_confirmed("commit")
        update.end_phase("commit", context.now)
        if not self._holders.sound():
            raise EngineUnavailableError("every node that had the update died while committing; send a full update")

    def _catch_up(self) -> Steps[None]:
        """A member that missed a commit holds requests, so it gets the weights before anything else happens."""
        if any(map(self._membership.is_member, self._holders.joiners())):
            yield from self._joining.run()

    def _confirm(self, action: str, **changes: Any) -> Steps[None]:
        self._context.publish(**changes)
        yield from self._barrier.until_confirmed(action)

    def _enqueue(self, steps: Steps[None]) -> Operation[None]:
        self.num_enqueued += 1
        self._queue.append(Operation(steps))
        return self._queue[-1]
