"""Remembers which cached KV is each episode's own, so that it can outlast an in-place update."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from pdray.core.scheduling.prompt import PAGE_BYTES, pack
from pdray.core.scheduling.sequence import Sequence
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.requests import Span

_TURNS_KEPT = 4  # of one episode, for a retry or a fork
_KEYS_PER_PAGE = 16  # turns and episodes share pages


class KeptKV(NamedTuple):
    """What one turn held when it left. It holds no reference: its pages are cached, and may be evicted."""

    packed: bytes  # its tokens
    page_keys: list[bytes]
    spans: list[Span]
    snapshot_key: bytes | None = None  # of the recurrent state after all of the tokens

    def pages_shared_with(self, sequence: Sequence) -> int:
        most = min(len(self.page_keys), sequence.num_cacheable // PAGE_TOKENS)
        theirs = pack(sequence.tokens(0, most * PAGE_TOKENS))
        return bisect_left(
            range(1, most + 1), True, key=lambda count: not self.packed.startswith(theirs[: count * PAGE_BYTES])
        )


class EpisodeKV:
    """No request can work out the key of an older epoch's page, so such a page is found only through this."""

    def __init__(self, max_versions: int, num_pages: int) -> None:
        self._max_versions, self._max_keys = max_versions, _KEYS_PER_PAGE * num_pages
        self._turns: OrderedDict[tuple[str, str], list[KeptKV]] = OrderedDict()  # the longest unused first
        self._num_keys = self._num_made_up = 0

    def follows(self, sequence: Sequence) -> bool:
        return bool(self._max_versions and sequence.request and sequence.request.episode)

    def new_key(self) -> bytes:
        """For what has no hash: KV that was made on older KV, or that was in use when the index was emptied."""
        self._num_made_up += 1
        return self._num_made_up.to_bytes(8)

    def add(self, sequence: Sequence, kept: KeptKV) -> None:
        owner = _owner(sequence)
        self._set(owner, [*self._turns.get(owner, ()), kept][-_TURNS_KEPT:])
        self._turns.move_to_end(owner)
        while self._num_keys > self._max_keys:
            self._set(next(iter(self._turns)), [])

    def older_than(self, epoch: int, sequence: Sequence) -> Iterator[KeptKV]:
        """Its episode's turns that the prefix cache cannot find, the latest first."""
        for kept in reversed(self._turns.get(_owner(sequence), ())) if self.follows(sequence) else ():
            if epoch - self._max_versions <= kept.spans[0].version.epoch < epoch:
                yield kept

    def enter_epoch(self, epoch: int) -> set[bytes]:
        """Forgets what is now too old, and returns the keys of the rest."""
        for owner, turns in list(self._turns.items()):
            self._set(owner, [kept for kept in turns if kept.spans[0].version.epoch >= epoch - self._max_versions])
        left = [kept for turns in self._turns.values() for kept in turns]
        return {kept.snapshot_key for kept in left if kept.snapshot_key}.union(*(kept.page_keys for kept in left))

    def clear(self) -> None:
        self._turns.clear()
        self._num_keys = 0

    def _set(self, owner: tuple[str, str], turns: list[KeptKV]) -> None:
        self._num_keys += _count_keys(turns) - _count_keys(self._turns.get(owner, []))
        if turns:
            self._turns[owner] = turns
        else:
            del self._turns[owner]


def _owner(sequence: Sequence) -> tuple[str, str]:
    assert sequence.request is not None
    return sequence.request.episode, sequence.request.cache_salt


def _count_keys(turns: list[KeptKV]) -> int:
    return sum(len(kept.page_keys) + 1 for kept in turns)
