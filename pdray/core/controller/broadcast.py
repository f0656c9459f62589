"""SGLang's weight routes have no transaction, so this guesses where each round of buckets begins and ends."""

from dataclasses import dataclass

from pdray.core.controller.context import ControllerContext
from pdray.core.controller.operation import Steps
from pdray.core.controller.transaction import Transaction
from pdray.core.controller.update import Update
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.updates import Bucket, Commit, Grant, GrantId, Writer, Written


@dataclass
class _Round:
    update: Update
    follows: Update | None = None  # the round that committed just before, if this may be no more than its tail
    is_announced: bool = False  # it began with a call of its own, so only an end or a continue commits it


class BroadcastRounds:
    """The first bucket begins an update. During a pause a continue commits it; with none, its last bucket does."""

    def __init__(self, context: ControllerContext, transaction: Transaction) -> None:
        self._context, self._transaction = context, transaction
        self._rounds: dict[str, _Round] = {}  # by owner: the latest, until a continue

    def begin(self, owner: str) -> Steps[None]:
        self._rounds[owner] = _Round((yield from self._transaction.begin(owner)), is_announced=True)

    def forget(self, owner: str) -> None:
        self._rounds.pop(owner, None)

    def name_pending(self, owner: str, weight_version: str) -> bool:
        """A rename in the middle of a round is meant for the weights that are being sent."""
        if (update := self._transaction.owned_by(owner)) is None or self._transaction.is_committed(update):
            return False
        update.weight_version = weight_version
        return True

    def open_write(self, bucket: Bucket, writer: Writer) -> Steps[Grant]:
        transaction, owner, version = self._transaction, bucket.owner, bucket.weight_version
        last = self._rounds.get(owner)
        if previous := transaction.owned_by(owner) or (last and last.update):
            if version and previous.weight_version not in (None, version):
                transaction.discard(owner)  # what was staged is left over from an earlier version
            elif previous.failure and not (version or self._context.state.caller_paused):
                # With no pause and no version, nothing tells the rest of a failed round from the start of the next.
                raise WeightUpdateError("an earlier bucket failed; call continue_generation, then send them all again")
        grant = yield from transaction.open_write(bucket, writer)
        update, last = transaction.owned_by(owner), self._rounds.get(owner)
        if update and not (last and last.update is update):
            may_trail = last and not last.update.failure and version in (None, last.update.weight_version)
            self._rounds[owner] = _Round(update, last.update if last and may_trail else None)
        return grant

    def finish_write(self, bucket: Bucket, grant: GrantId, written: Written) -> Steps[None]:
        transaction, owner = self._transaction, bucket.owner
        update = yield from transaction.finish_write(bucket, grant, written)
        last = self._rounds.get(owner)
        if self._context.state.caller_paused or transaction.leases or (last and last.is_announced):
            return
        if update.coverage.is_empty:
            yield from self._drop_tail(update, last.follows if last else None)
        elif not update.coverage.missing():
            try:
                yield from transaction.commit(owner, Commit())
            except WeightUpdateError:
                if not transaction.is_committed(update):  # another group's bucket may have come between, and done it
                    raise

    def _drop_tail(self, update: Update, committed: Update | None) -> Steps[None]:
        """A round commits once the model has every tensor, so a bucket with only a tied head or extras may follow."""
        if update.has_tied_head:
            if committed is None or committed.has_tied_head:
                return  # this head opens the next round
            try:
                yield from self._transaction.check(update)
            except WeightUpdateError as error:
                raise WeightUpdateError(f"the buckets before this one have been committed, but {error}") from None
        if (
            self._transaction.owned_by(update.owner) is update
            and update.coverage.is_empty
            and not self._transaction.leases
        ):
            self._transaction.discard(update.owner)
            self.forget(update.owner)
            if committed:
                committed.has_tied_head |= update.has_tied_head
                self._rounds[update.owner] = _Round(committed)
