"""The transaction that stages and checks new weights on every node before any of them changes."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

from pdray.core.controller.adapters import why_refused
from pdray.core.controller.context import ControllerContext, UpdateEnded
from pdray.core.controller.coordinator import Coordinator
from pdray.core.controller.coverage import Coverage
from pdray.core.controller.leases import Lease, Leases
from pdray.core.controller.membership import Membership
from pdray.core.controller.node_calls import NodeCalls
from pdray.core.controller.operation import Operation, Steps
from pdray.core.controller.relay import Relay
from pdray.core.controller.update import ANYONE, Update
from pdray.protocol.adapter import BaseSums, add_sums
from pdray.protocol.cluster import NodeId
from pdray.protocol.digest import node_digest
from pdray.protocol.errors import PdrayError, WeightUpdateError, quote
from pdray.protocol.events import Staged
from pdray.protocol.updates import Bucket, Commit, Grant, GrantId, Writer, Written
from pdray.protocol.weight_layout import Window
from pdray.protocol.weight_tasks import WeightStore, WeightTask, task

TURN_TIMEOUT = 1800.0
CONTINUE_PATIENCE = 60.0
_MOST_REMEMBERED = 256  # updates whose owners have yet to hear of their failure

R = TypeVar("R")


class Transaction:
    """One update is open at a time: begin, add, and then commit or discard.

    Any number of writers may add to it together. Beginning, reading a checkpoint, relaying and committing wait until
    none does. A node that is lost or cannot be reached drops out of the update, and copies the weights afterwards. Any
    other failure discards it.

    The cluster state lists each update that is `unfinished`, until it commits or its owner is told that it failed. So
    no owner takes a lost update for a committed one, even under another controller.
    """

    def __init__(
        self,
        context: ControllerContext,
        membership: Membership,
        coordinator: Coordinator,
        calls: NodeCalls,
        tensors: Mapping[str, Window],
    ) -> None:
        self.open: Update | None = None
        self.leases = Leases(context)
        self._context, self._coordinator, self._calls, self._tensors = context, coordinator, calls, tensors
        self._is_busy = False
        self._failures: dict[str, str] = {}  # by update
        self._grant_numbers = itertools.count()
        self._relay = Relay(context, membership, calls, self._grant_numbers)

    def owned_by(self, owner: str) -> Update | None:
        update = self.open
        return update if update and update.owner == owner and not update.is_single_call else None

    def is_committed(self, update: Update) -> bool:
        """Whether it is past its commit point, even if the nodes have yet to confirm that."""
        return self._context.state.update_id == update.id

    def begin(self, owner: str) -> Steps[Update]:
        yield from self._wait_for_turn()
        with self._turn():
            return (yield from self._begin(Bucket(owner)))

    def read_checkpoint(self, bucket: Bucket, folder: str) -> Steps[None]:
        yield from self._wait_for_turn()
        with self._turn():
            update = yield from self._update_for(bucket)
            with self._failing(update):
                update.is_untouched = False
                yield from self._relay.run(update)  # as every node reads for itself
                read = yield from self._ask(update, task(WeightStore.read_checkpoint, update.id, folder))
                if len({node_digest([rank.digest for rank in ranks]) for ranks in read.values()}) > 1:
                    raise WeightUpdateError(f"the nodes read different weights from {folder}; did it change meanwhile?")
                if (content := next(iter(read.values()))[0]).is_adapter:
                    update.has_adapter, update.shares, update.same_base = True, None, None
                else:
                    update.require_no_adapter()
                    update.coverage.add_checkpoint(content.names)
                    update.folder = folder
                update.end_phase("stage", self._context.now)
            if bucket.commit:
                yield from self._commit(update, bucket.commit)

    def unload_adapter(self, owner: str, commit: Commit) -> Steps[None]:
        """Commits an adapter that changes nothing."""
        yield from self._wait_for_turn()
        if commit.unloads != self._context.state.version.adapter:  # before it replaces an update that is open
            raise WeightUpdateError(f"no adapter named {quote(commit.unloads)} is loaded")
        with self._turn():
            update = yield from self._begin(Bucket(owner, commit))
            update.has_adapter, update.shares = True, []
            yield from self._commit(update, commit)

    def open_write(self, bucket: Bucket, writer: Writer, joined: Update | None = None) -> Steps[Grant]:
        """With `joined`, the writer adds to that update or fails, and never begins another."""
        yield from self._wait_for_turn(shared_if=lambda: not bucket.commit and self.owned_by(bucket.owner) is not None)
        with self._turn():
            update = joined or (yield from self._update_for(bucket))
            if update.is_untouched:
                update.is_untouched = False
                self._relay.choose_first_nodes(update)
            grant = GrantId(update.id, next(self._grant_numbers))
            try:
                with self._failing(update):
                    endpoints = yield from self._ask(update, task(WeightStore.admit, grant, writer))
            except PdrayError:
                self._calls.tell(update.nodes, task(WeightStore.dismiss, grant, []))
                raise
            self.leases.add(grant, update, {rank.agent: node for node, ranks in endpoints.items() for rank in ranks})
            return Grant(grant, [rank for ranks in endpoints.values() for rank in ranks])

    def compare_base(self, grant: GrantId, sums: BaseSums) -> Steps[list[str]]:
        """The tensors of a PEFT model's base that its writers must send. No other update commits under their lease."""
        if (lease := self.leases.get(grant)) is None:
            raise WeightUpdateError(f"the update was discarded: {self._failure_of(grant.update_id)}")
        update, held = lease.update, BaseSums()
        for node in filter(self._coordinator.has_installed, update.nodes):
            if answers := (yield from self._calls.try_each([node], task(WeightStore.base_sums))):
                held = add_sums(answers[node])
                break
        update.same_base = {name for name, own in add_sums([sums]).items() if held.get(name) == own}
        update.same_base -= set(update.coverage.touched)
        return [name for name in sums if name not in update.same_base]

    def finish_write(self, bucket: Bucket, grant: GrantId, written: Written) -> Steps[Update]:
        lease = self._lease(bucket.owner, grant, written.unreached)
        untold = set(lease.node_of.values())
        with self.leases.ending(lease), self._failing(update := lease.update):
            try:
                unreached = {lease.node_of[agent] for agent in written.unreached}
                self._relay.note_unreached(unreached)
                update.nodes = [node for node in update.nodes if node not in unreached]
                if not update.nodes:
                    raise WeightUpdateError(
                        "the update was discarded, as every node that had it could not be written to"
                    )
                self.leases.require_no_overlap(lease, written.parts)
                names = update.coverage.add_written(written)
                if written.adapter:
                    update.add_share(written.adapter)
                elif written.parts:
                    update.require_no_adapter()
                update.has_tied_head |= written.tied_head is not None
                update.tied_head = written.tied_head or update.tied_head
                yield from self._ask(update, task(WeightStore.accept, grant, names, written.tied_head))
                untold -= set(update.nodes)
            finally:
                self._calls.tell(untold, task(WeightStore.dismiss, grant, written.unreached))
            update.end_phase("stage", self._context.now)
        if bucket.commit:
            with self._turn():
                yield from self._commit(update, bucket.commit)
        elif not (self._is_busy or self.leases) and self._relay.is_due(update):
            with self._turn(), self._failing(update):
                yield from self._relay.run(update)
                update.end_phase("stage", self._context.now)
        return update

    def abandon_write(self, owner: str, grant: GrantId, unfinished: list[str], lost_trainer: str | None) -> None:
        """`unfinished` names the agents in which a write may yet land. With `lost_trainer`, nobody hears the error."""
        lease = self._lease(owner, grant, unfinished)
        self._calls.tell(lease.node_of.values(), task(WeightStore.dismiss, grant, unfinished))
        with self.leases.ending(lease):
            if lost_trainer:
                self._orphan(lease.update, lost_trainer)
            else:
                self._fail(lease.update, "another of its writers failed", told=True)

    def revoke_lapsed(self) -> None:
        for lease, reason in self.leases.take_lapsed():
            self._orphan(lease.update, reason)

    def commit(self, owner: str, commit: Commit) -> Steps[None]:
        if self.owned_by(owner):
            yield from self._wait_for_turn()
        if (update := self.owned_by(owner)) is None:
            reason = self._take_losses([owner]) or "it sent none, or that has failed or been committed"
            raise WeightUpdateError(f"this caller has nothing staged: {reason}")
        with self._turn():
            yield from self._commit(update, commit)

    def check(self, update: Update) -> Steps[None]:
        """Has the nodes check it as for a commit."""
        with self._failing(update):
            yield from self._ask(update, task(WeightStore.seal, update.id))

    def discard(self, owner: str) -> None:
        if (update := self.owned_by(owner)) and not update.is_committing:
            self._fail(update, "its owner discarded it")
        self._take_losses([owner])

    def between_writes(self, operation: Callable[[str | None], Operation[None]]) -> Steps[None]:
        """Runs an operation that may move the staging buffers. It is given the id of the update that is open."""
        yield from self._wait_for_turn()
        with self._turn():
            yield from operation(self.open.id if self.open else None).wait()

    def resume(self, owners: Collection[str]) -> Steps[None]:
        """Commits the caller's own update, and lifts the pause even if that fails. Raises if an update was lost."""
        unconfirmed = None
        try:
            if update := self.open:
                yield from self._commit_on_continue(update, is_own=any(map(self.owned_by, owners)))
        except PdrayError as error:
            unconfirmed = error
        lost = self._lost([*owners, ANYONE])
        yield from self._coordinator.resume().wait()
        # Only now, as the call is made again if the controller is lost before this.
        if loss := self._take_losses(lost):
            raise WeightUpdateError(f"generation continues, but an update was lost: {loss}")
        if unconfirmed:
            raise unconfirmed

    def _commit_on_continue(self, update: Update, *, is_own: bool) -> Steps[None]:
        deadline, leases = self._context.now + CONTINUE_PATIENCE, self.leases
        awaited = [lease for lease in leases if lease.began_paused]  # they decide whether it is lost

        def must_wait() -> bool:
            is_written = (self._is_busy or bool(leases)) if is_own else any(lease in leases for lease in awaited)
            return is_written and self.open is update and not update.is_committing

        while must_wait() and self._context.now < deadline:
            yield
        if must_wait() and (is_own or leases.is_stalled):
            leases.clear()
            self._orphan(update, f"it was still being sent {CONTINUE_PATIENCE:g} s after the call to continue")
        elif is_own and self.open is update and not update.is_committing:
            try:
                yield from self.commit(update.owner, Commit())
            except PdrayError as error:
                if self.is_committed(update):  # so it is not lost, and the old weights will not come back
                    raise
                self._failures[update.id] = str(error)
                self._remember(update.owner, update)

    def _commit(self, update: Update, commit: Commit) -> Steps[None]:
        with self._failing(update):
            if reason := update.coverage.why_mispaired():
                raise WeightUpdateError(f"the update was discarded: {reason}")
            has_weights = self._coordinator.hold_weights([*update.nodes, *update.waiting])
            if reason := why_refused(self._context.state, update, commit, has_weights=has_weights):
                raise WeightUpdateError(f"the update was discarded, as {reason}")
            update.is_committing, update.lap_began_at = True, self._context.now
            yield from self._relay.run(update)
            shares, update.shares = update.shares, None  # or the object store would keep them while it is remembered
            if shares is not None:
                yield from self._ask(update, task(WeightStore.stage_adapter, update.id, shares))
            update.end_phase("stage", self._context.now)
            yield from self._ask(update, task(WeightStore.seal, update.id).then(Staged(update.id)))
            update.end_phase("check", self._context.now)
            try:
                yield from self._coordinator.commit(update, commit).wait()
            finally:
                if self.is_committed(update):  # nothing is discarded then
                    self.open = None
                    self._context.effects.append(UpdateEnded(True, update.seconds))

    def _update_for(self, bucket: Bucket) -> Steps[Update]:
        update = None if bucket.commit else self.owned_by(bucket.owner)
        if update is None:
            # Or this bucket would silently begin an update in the middle of its owner's tensors.
            if not bucket.commit and (loss := self._take_losses([bucket.owner])):
                raise WeightUpdateError(f"what this caller had staged was replaced or lost: {loss}; send it all again")
            update = yield from self._begin(bucket)
        update.weight_version = bucket.weight_version or update.weight_version
        return update

    def _begin(self, bucket: Bucket) -> Steps[Update]:
        context, owner = self._context, bucket.owner
        if self.open:
            self._fail(self.open, "another caller's update replaced it")
        self._take_losses([owner])
        update = self.open = Update(context.new_id(), owner, Coverage(self._tensors), bool(bucket.commit), context.now)
        update.weight_version = bucket.weight_version
        if not update.is_single_call:
            self._remember(owner, update)
        may_be_full = not (bucket.is_partial or (bucket.commit and bucket.commit.partial))
        with self._failing(update):
            while not update.nodes:
                nodes = yield from self._coordinator.find_targets(may_replace_last_holder=may_be_full)
                yield from self._relay.end_inherited(nodes)
                # If a holder has come back meanwhile, the others may be copying it into the buffers that this opens.
                targets = set(self._coordinator.targets())
                nodes = [node for node in nodes if node in targets]
                update.nodes = [*(yield from self._calls.try_each(nodes, task(WeightStore.open, update.id)))]
        return update

    def _ask(self, update: Update, work: WeightTask[R]) -> Steps[dict[NodeId, list[R]]]:
        results = {} if update.failure else (yield from self._calls.ask(update.nodes, work))
        if update.failure:
            raise WeightUpdateError(f"the update was discarded: {update.failure}")
        update.nodes = [node for node in update.nodes if node in results]
        return results

    def _lease(self, owner: str, grant: GrantId, unfinished: list[str]) -> Lease:
        if lease := self.leases.get(grant):
            return lease
        self._calls.tell(
            [member.id for member in self._context.state.members], task(WeightStore.dismiss, grant, unfinished)
        )
        if self._context.state.unfinished.get(owner) == grant.update_id:
            self._take_losses([owner])
        raise WeightUpdateError(f"the update was discarded: {self._failure_of(grant.update_id)}")

    def _wait_for_turn(self, shared_if: Callable[[], bool] = bool) -> Steps[None]:
        deadline = self._context.now + TURN_TIMEOUT
        while self._is_busy or (self.leases and not shared_if()):
            if self._context.now > deadline:
                raise WeightUpdateError(f"another update has been under way for over {TURN_TIMEOUT:g} s")
            yield

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        assert not self._is_busy
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    @contextlib.contextmanager
    def _failing(self, update: Update) -> Iterator[None]:
        """An error discards the update, and the caller that gets it has thereby been told."""
        try:
            yield
        except PdrayError as error:
            self._fail(update, str(error), told=True)
            raise

    def _fail(self, update: Update, reason: str, *, told: bool = False) -> None:
        """The nodes need no word of it: the next update starts with an empty buffer."""
        if self.open is update:
            self.open, update.failure, update.shares = None, reason, None
            self._failures = _latest(self._failures | {update.id: reason})
            self._context.effects.append(UpdateEnded(False, {}))
        if told and self._context.state.unfinished.get(update.owner) == update.id:
            self._take_losses([update.owner])

    def _orphan(self, update: Update, reason: str) -> None:
        if self.open is update and self._context.state.caller_paused:
            self._remember(ANYONE, update)
        self._fail(update, reason)

    def _remember(self, owner: str, update: Update) -> None:
        self._context.publish(unfinished=_latest(self._context.state.unfinished | {owner: update.id}))

    def _lost(self, owners: Collection[str]) -> list[str]:
        open_id = self.open.id if self.open else None
        return [owner for owner in owners if self._context.state.unfinished.get(owner, open_id) != open_id]

    def _take_losses(self, owners: Collection[str]) -> str | None:
        """Why an update of these owners' was lost, if one was. Each loss is told once."""
        if not (lost := self._lost(owners)):
            return None
        unfinished = self._context.state.unfinished
        self._context.publish(unfinished={owner: each for owner, each in unfinished.items() if owner not in lost})
        return self._failure_of(unfinished[lost[0]])

    def _failure_of(self, update_id: str) -> str:
        return self._failures.get(update_id, "the controller was replaced")


def _latest(entries: dict[str, str]) -> dict[str, str]:
    return dict(list(entries.items())[-_MOST_REMEMBERED:])
