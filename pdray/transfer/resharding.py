"""Which heads of a page, or of a recurrent state, one rank writes to another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pdray.protocol.shard import Shard
from pdray.transfer.addressing import Blocks, page_blocks


class HeadMap(NamedTuple):
    """A page or a state is its heads, one after another, so the heads that two ranks share are one run in each."""

    source: range
    destination: range
    shared: range

    def blocks(self, source_pages: Sequence[int], destination_pages: Sequence[int], page_bytes: int) -> Blocks:
        """`page_bytes` is the source's."""
        if self.source == self.destination:
            return page_blocks(source_pages, destination_pages, page_bytes)
        in_heads = [
            np.array(pages) * len(heads) + self.shared.start - heads.start
            for pages, heads in ((source_pages, self.source), (destination_pages, self.destination))
        ]
        rows = np.column_stack([*in_heads, np.full(len(source_pages), len(self.shared))])
        return np.asarray(rows * (page_bytes // len(self.source)), dtype=np.uint64)


def head_map(source: Shard, destination: Shard, num_heads: int) -> HeadMap | None:
    """None if the source has nothing to write there. Ranks that hold the same head share out its receivers."""
    if not num_heads:
        return None
    ours, theirs = source.kv_heads(num_heads), destination.kv_heads(num_heads)
    shared = range(max(ours.start, theirs.start), min(ours.stop, theirs.stop))
    copies = max(1, source.tensor_ranks // num_heads)
    is_our_turn = source.tensor_rank % copies == destination.tensor_rank % copies
    return HeadMap(ours, theirs, shared) if shared and is_our_turn else None
