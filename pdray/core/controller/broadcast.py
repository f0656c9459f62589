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
        if update := self._transaction.owned_by(owner):
            update.weight_version = weight_version
        return update is not None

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
            self._rounds[owner] = _Round(update)
        return grant

    def finish_write(self, bucket: Bucket, grant: GrantId, written: Written) -> Steps[None]:
        transaction, owner = self._transaction, bucket.owner
        update = yield from transaction.finish_write(bucket, grant, written)
        last = self._rounds.get(owner)
        if self._context.state.caller_paused or transaction.leases or (last and last.is_announced):
            return
        if update.coverage.is_empty:  # the round's last bucket, after its commit, held only what the model ignores
            transaction.discard(owner)
            self.forget(owner)
        elif not update.coverage.missing():
            yield from transaction.commit(owner, Commit())
