"""The collectives among the ranks of one node."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FileStore

from pdray.protocol.geometry import Device
from pdray.protocol.shard import Shard


class RankGroup:
    """Every rank must make the same calls, on contiguous tensors of the same shapes. A GPU only queues them."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.size: int = backend.size()

    def sum(self, tensor: Tensor) -> None:
        """Leaves the sum over all ranks in each rank's tensor."""
        self._backend.allreduce([tensor]).wait()

    def follow_first(self, tensor: Tensor) -> None:
        """Overwrites each rank's tensor with rank 0's."""
        self._backend.broadcast([tensor]).wait()

    def gather(self, rows: Tensor) -> Tensor:
        """The rows of all ranks, in their order."""
        gathered = rows.new_empty(self.size * len(rows), *rows.shape[1:])
        self._backend._allgather_base(gathered, rows).wait()
        return gathered

    def sum_own(self, rows: Tensor) -> Tensor:
        """Of rows in the order of `gather`, this rank's, summed over all ranks."""
        own = rows.new_empty(len(rows) // self.size, *rows.shape[1:])
        self._backend._reduce_scatter_base(own, rows).wait()
        return own


def join(shard: Shard, store_path: str, device: Device, timeout: float) -> RankGroup:
    """Meets the other ranks at a file that no earlier group has used. `timeout` bounds that, and each collective.

    The ranks listen without authentication, so only on loopback. torch's default group is left alone.
    """
    store, patience = FileStore(store_path, shard.num_ranks), timedelta(seconds=timeout)
    store.set_timeout(patience)
    options: Any
    if device == "cuda":
        os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = patience
        return RankGroup(dist.ProcessGroupNCCL(store, shard.rank, shard.num_ranks, options))
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._devices = patience, [gloo.create_device(hostname="127.0.0.1")]
    return RankGroup(gloo(store, shard.rank, shard.num_ranks, options))
