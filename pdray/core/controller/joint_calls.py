"""Gives one outcome to a call that all of a trainer's ranks make, each with its own shards."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from pdray.core.controller.context import ControllerContext
from pdray.core.controller.operation import Steps
from pdray.core.controller.transaction import Transaction
from pdray.core.controller.update import Update
from pdray.protocol.adapter import BaseSums, add_sums
from pdray.protocol.errors import InvalidRequestError, PdrayError, WeightUpdateError
from pdray.protocol.updates import Bucket, Commit, Grant, GrantId, JointCall, Writer, Written

JOIN_TIMEOUT = 30.0  # the ranks have met by then, so one that is this late has died or stalled
_MOST_REMEMBERED = 32  # a rank whose call has been forgotten waits in vain for the others, and fails


@dataclass(eq=False)
class _Progress:
    began_at: float
    update: Update | None = None
    arrived: set[int] = field(default_factory=set)
    reported: set[int] = field(default_factory=set)
    accepted: set[int] = field(default_factory=set)
    tied_head: bytes = b""
    sums: dict[int, BaseSums] = field(default_factory=dict)  # by rank, of the base of a PEFT model
    differing: list[str] | None = None
    commit: Commit | None = None
    is_committed: bool = False
    error: PdrayError | None = None  # the first, which every rank gets


class JointCalls:
    """The first rank to arrive opens the update. The others can only join it, so none begins one with a mere shard."""

    def __init__(self, context: ControllerContext, transaction: Transaction) -> None:
        self._context, self._transaction = context, transaction
        self._calls: dict[str, _Progress] = {}

    def open_write(self, call: JointCall, commit: Commit | None, writer: Writer) -> Steps[Grant]:
        with self._failing_together(call) as progress:
            is_first = not progress.arrived
            progress.arrived.add(call.rank)
            while not (is_first or progress.update):
                yield from self._keep_waiting(call, progress)
            bucket = Bucket(call.owner, is_partial=bool(commit and commit.partial))
            grant = yield from self._transaction.open_write(bucket, writer, progress.update)
            progress.update = progress.update or self._transaction.open
            return grant

    def compare_base(self, call: JointCall, grant: GrantId, sums: BaseSums) -> Steps[list[str]]:
        """Each rank has only terms of the sums, so the last to bring its own compares them."""
        with self._failing_together(call) as progress:
            progress.sums[call.rank] = sums
            if len(progress.sums) == call.num_ranks:
                terms, progress.sums = progress.sums, {}
                progress.differing = yield from self._transaction.compare_base(grant, add_sums(terms.values()))
            while progress.differing is None:
                if progress.reported:
                    raise WeightUpdateError("the update was discarded, as only some of its ranks sent a PEFT model")
                yield from self._keep_waiting(call, progress)
            return progress.differing

    def finish_write(self, call: JointCall, commit: Commit | None, grant: GrantId, written: Written) -> Steps[None]:
        """Returns once every rank's shards have been accepted."""
        progress = self._progress(call)
        progress.reported.add(call.rank)
        progress.tied_head += written.tied_head or b""
        head = None
        if len(progress.reported) == call.num_ranks:  # a node takes a head only whole
            head, progress.tied_head = progress.tied_head or None, b""
        # Even if the call has failed, so that the lease ends and the nodes know that this writer has stopped.
        with self._failing_together(call, even_if_failed=True):
            yield from self._transaction.finish_write(Bucket(call.owner), grant, replace(written, tied_head=head))
            progress.accepted.add(call.rank)
            while len(progress.accepted) < call.num_ranks:
                yield from self._keep_waiting(call, progress)
        if commit:
            yield from self.commit(call, commit)

    def commit(self, call: JointCall, commit: Commit | None) -> Steps[None]:
        """The first rank to ask commits what has been staged up to that call. None agrees with any other's `commit`."""
        progress = self._progress(call)
        if commit and progress.commit not in (None, commit):
            raise InvalidRequestError(f"another rank has asked for {progress.commit}, but this one for {commit}")
        with self._failing_together(call):
            if progress.commit is None:
                progress.commit = commit or Commit()
                yield from self._transaction.commit(call.owner, progress.commit)
                progress.is_committed = True
            while not progress.is_committed:
                if progress.error:
                    raise progress.error
                yield

    def fail(self, call: JointCall, reason: str) -> Steps[PdrayError]:
        """Returns the call's error, which may be an earlier one."""
        yield from ()
        return self._fail(call, WeightUpdateError(f"the update was discarded, as rank {call.rank} failed: {reason}"))

    def _keep_waiting(self, call: JointCall, progress: _Progress) -> Steps[None]:
        """A rank that has arrived needs no deadline here, as it waits for its turn or holds a lease."""
        if progress.error:
            raise progress.error
        if progress.update and progress.update.failure:
            raise WeightUpdateError(f"the update was discarded: {progress.update.failure}")
        if len(progress.arrived) < call.num_ranks and self._context.now > progress.began_at + JOIN_TIMEOUT:
            late = f"{call.num_ranks - len(progress.arrived)} of its {call.num_ranks} ranks"
            raise WeightUpdateError(f"the update was discarded, as {late} did not begin within {JOIN_TIMEOUT:g} s")
        yield

    @contextlib.contextmanager
    def _failing_together(self, call: JointCall, *, even_if_failed: bool = False) -> Iterator[_Progress]:
        progress = self._progress(call)
        try:
            if progress.error and not even_if_failed:
                raise progress.error
            yield progress
        except PdrayError as error:
            raise self._fail(call, error) from None

    def _fail(self, call: JointCall, error: PdrayError) -> PdrayError:
        progress = self._progress(call)
        progress.error = progress.error or error
        self._transaction.discard(call.owner)
        return progress.error

    def _progress(self, call: JointCall) -> _Progress:
        if call.id not in self._calls:
            self._calls = dict(list(self._calls.items())[-_MOST_REMEMBERED:]) | {call.id: _Progress(self._context.now)}
        return self._calls[call.id]
