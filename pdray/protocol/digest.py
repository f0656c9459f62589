"""Tells whether ranks and nodes have read the same checkpoint."""

import hashlib
from collections.abc import Sequence

from msgspec import Struct

from pdray.protocol.errors import WeightUpdateError


class RankDigest(Struct, frozen=True):
    """What one rank read. It reads only its own slices, so only a whole node's digests can be compared."""

    files: bytes  # which files it opened, as its host tells them apart
    names: bytes  # of all the tensors that the checkpoint gives the model
    checksum: int  # its term of the checksum of their values


def node_digest(ranks: Sequence[RankDigest]) -> str:
    """Equal for nodes that read the same content, whatever their host and sharding."""
    if len({rank.files for rank in ranks}) > 1:
        raise WeightUpdateError(
            "the checkpoint changed while a node's ranks read it; finish saving it first, in a folder of its own"
        )
    checksum = sum(rank.checksum for rank in ranks) % 2**64
    return hashlib.blake2b(ranks[0].names + checksum.to_bytes(8), digest_size=8).hexdigest()
