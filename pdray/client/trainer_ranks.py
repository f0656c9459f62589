"""What the ranks of a sharded trainer agree on, through the store of their process group."""

import contextlib
import hashlib
import time
import uuid
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import msgspec
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore
from torch.distributed import distributed_c10d

from pdray.client.local_shards import is_sharded
from pdray.client.long_wait import LongWait
from pdray.protocol.errors import WeightUpdateError, quote
from pdray.protocol.updates import JointCall

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

MEETING_TIMEOUT = 300.0
_LONGEST_POLL_SECONDS = 0.05  # a blocking wait would keep the trainer's other threads from the store
_VERDICT = "verdict"


class _Proposal(msgspec.Struct):
    after: str  # the id of the verdict that was the latest when this rank came
    call: str
    owner: str | None


class _Verdict(msgspec.Struct):
    id: str
    owner: str = ""
    error: str | None = None


def ranks_of(tensor: "DTensor") -> list[int]:
    """Those of the mesh that its own was sliced from, since a model's tensors may lie on different slices."""
    return sorted(tensor.device_mesh._get_root_mesh().mesh.flatten().tolist())


class TrainerRanks:
    """They run no collective, so a dead rank hangs none of them.

    A meeting ends when one rank replaces the last verdict. As no rank counts meetings, one that missed a call is in
    step again at the next. Keys are used again, so the store does not grow.
    """

    def __init__(self, engine: str, ranks: list[int]) -> None:
        self._ranks, self._rank = ranks, distributed_c10d.get_rank()
        if self._rank not in ranks:
            raise WeightUpdateError(f"rank {self._rank} is not in the tensors' mesh, of ranks {quote(ranks)}")
        # A mesh of several dimensions has no one group, and every group's store is a part of the default one.
        prefix = f"pdray/{engine}/{hashlib.sha256(str(ranks).encode()).hexdigest()[:16]}"
        self._store = PrefixStore(prefix, distributed_c10d._get_default_store())

    def meet(self, call: str, owner: str | None, is_wanted: Callable[[], bool]) -> JointCall:
        """Waits for all to make the same `call`. It adds to `owner`'s update if they all name that, or begins one."""
        with _reaching_the_store():
            last = self._store.compare_set(_VERDICT, "", _text(_Verdict(""))).decode()
            proposal = _Proposal(msgspec.json.decode(last, type=_Verdict).id, call, owner)
            try:
                verdict = self._arrive(proposal) or self._wait(last, proposal.after, is_wanted)
            except KeyboardInterrupt:
                self._close(last, _refusal(f"rank {self._rank} was interrupted"))
                raise
            verdict = self._close(last, verdict)
        if verdict.error:
            raise WeightUpdateError(f"the update did not begin, as {verdict.error}")
        return JointCall(verdict.id, verdict.owner, self._rank, len(self._ranks))

    def is_mine_to_send(self, call: JointCall, name: str, tensor: Tensor) -> bool:
        """Others may have copies of a tensor that spans only some ranks, or may not. The first holders to ask send."""
        holders = tensor.device_mesh.mesh.flatten().tolist() if is_sharded(tensor) else [self._rank]
        if len(holders) == len(self._ranks) or self._rank not in holders:
            return True
        key, claim = f"sender/{name}", f"{call.id} {min(holders)}"
        with _reaching_the_store():
            if not (current := self._store.compare_set(key, "", claim).decode()).startswith(call.id):
                current = self._store.compare_set(key, current, claim).decode()
        return current == claim

    def _arrive(self, proposal: _Proposal) -> _Verdict | None:
        """The last to come judges the proposals."""
        if self._proposals([self._rank], proposal.after):
            return _refusal(f"rank {self._rank} made two calls at once")
        self._store.set(f"rank/{self._rank}", _text(proposal))
        if self._store.add(count := f"count/{proposal.after}", 1) < len(self._ranks):
            return None
        self._store.delete_key(count)
        proposals = self._proposals(self._ranks, proposal.after)
        for rank, other in proposals.items():
            if other.call != proposal.call:
                return _refusal(f"rank {rank} called {other.call}, but rank {self._rank} called {proposal.call}")
        new = uuid.uuid4().hex
        is_continued = all(other.owner == proposal.owner for other in proposals.values())
        return _Verdict(new, proposal.owner if proposal.owner and is_continued else f"ranks-{new}")

    def _wait(self, last: str, after: str, is_wanted: Callable[[], bool]) -> _Verdict:
        began_at, long_wait = time.monotonic(), LongWait()
        while (latest := self._store.get(_VERDICT).decode()) == last:
            if not is_wanted():
                return _refusal(f"rank {self._rank} cancelled its call")
            if (waited := time.monotonic() - began_at) > MEETING_TIMEOUT:
                absent = sorted(self._ranks - self._proposals(self._ranks, after).keys())
                return _refusal(
                    f"ranks {quote(absent)} did not call within {MEETING_TIMEOUT:g} s; "
                    "with sharded tensors, every rank of their mesh makes the same call"
                )
            long_wait.note("the trainer's other ranks to send their shards too")
            time.sleep(min(0.001 + waited / 10, _LONGEST_POLL_SECONDS))
        return msgspec.json.decode(latest, type=_Verdict)

    def _close(self, last: str, verdict: _Verdict) -> _Verdict:
        """Returns the one that stands, which is the first."""
        return msgspec.json.decode(self._store.compare_set(_VERDICT, last, _text(verdict)), type=_Verdict)

    def _proposals(self, ranks: list[int], after: str) -> dict[int, _Proposal]:
        stored = {rank: self._store.get(key) for rank in ranks if self._store.check([key := f"rank/{rank}"])}
        proposals = {rank: msgspec.json.decode(text, type=_Proposal) for rank, text in stored.items()}
        return {rank: proposal for rank, proposal in proposals.items() if proposal.after == after}


def _refusal(error: str) -> _Verdict:
    return _Verdict(uuid.uuid4().hex, error=error)


def _text(record: _Proposal | _Verdict) -> str:
    return msgspec.json.encode(record).decode()


@contextlib.contextmanager
def _reaching_the_store() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise WeightUpdateError(f"the store of the trainer's process group was lost: {cause}") from None
