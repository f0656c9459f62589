"""Which part of a model one rank of a node holds."""

from msgspec import Struct


class Shard(Struct, frozen=True):
    """Experts are split among the ranks in either mode."""

    rank: int = 0
    num_ranks: int = 1
    data_parallel: bool = False  # each rank has its own requests and all but the experts; else tensors are split

    @property
    def tensor_rank(self) -> int:
        return 0 if self.data_parallel else self.rank

    @property
    def tensor_ranks(self) -> int:
        return 1 if self.data_parallel else self.num_ranks

    def kv_heads(self, total: int) -> range:
        """With more ranks than heads, neighbouring ranks hold the same one."""
        first = self.tensor_rank * total // self.tensor_ranks
        return range(first, first + max(1, total // self.tensor_ranks))

    def tensor_part(self, total: int) -> range:
        """Parts differ in length by at most 1, and the last rank's is among the longest."""
        return range(self.tensor_rank * total // self.tensor_ranks, (self.tensor_rank + 1) * total // self.tensor_ranks)

    def experts(self, total: int) -> range:
        return range(self.rank * total // self.num_ranks, (self.rank + 1) * total // self.num_ranks)


WHOLE = Shard()
