"""Names the positions at which a recurrent state is kept."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from pdray.core.scheduling.prompt import pack
from pdray.core.scheduling.sequence import Sequence
from pdray.protocol.geometry import PAGE_TOKENS

_HASH_BYTES = 32


def snapshot_key(sequence: Sequence, position: int) -> bytes:
    """The hash of the full pages before it, how many tokens follow those, and the tokens."""
    num_pages, rest = divmod(position, PAGE_TOKENS)
    return sequence.prefix_hash(num_pages) + bytes([rest]) + pack(sequence.tokens(position - rest, position))


class SnapshotPositions:
    """Where within each page a snapshot may be, so that a look-up need not try every token. It may say too much."""

    def __init__(self, keys: Iterable[bytes] = ()) -> None:
        self._offsets: defaultdict[bytes, set[int]] = defaultdict(set)
        for key in keys:
            self.add(key)

    def __len__(self) -> int:
        return len(self._offsets)

    def add(self, key: bytes) -> None:
        if len(key) > _HASH_BYTES:  # not a page's hash
            self._offsets[key[:_HASH_BYTES]].add(key[_HASH_BYTES])

    def within(self, sequence: Sequence, end: int) -> Iterator[int]:
        """Up to and including `end`, the last first."""
        hashes = [sequence.prefix_hash(0), *sequence.page_hashes(0, end // PAGE_TOKENS)]
        for page in reversed([page for page, page_hash in enumerate(hashes) if page_hash in self._offsets]):
            positions = (page * PAGE_TOKENS + offset for offset in self._offsets[hashes[page]])
            yield from sorted((position for position in positions if position <= end), reverse=True)
