"""The collectives among the ranks of one node."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch._C._distributed_c10d import FileStore

from pdray.model.arithmetic import sum_by_halves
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


class InvariantRankGroup(RankGroup):
    """Adds the ranks' terms itself, in one order, so that gloo and NCCL only move bytes.

    Their own sums take the ranks in an order that depends on a tensor's size, and on an element's place in it.
    """

    def sum(self, tensor: Tensor) -> None:
        padded = F.pad(tensor.view(-1), (0, -tensor.numel() % self.size))
        tensor.view(-1).copy_(self.gather(self.sum_own(padded))[: tensor.numel()])

    def sum_own(self, rows: Tensor) -> Tensor:
        terms = torch.empty_like(rows)
        self._backend.alltoall_base(terms, rows, [], []).wait()
        return sum_by_halves(terms.view(self.size, -1, *rows.shape[1:]), 0)


def group_of(backend: Any, deterministic: bool) -> RankGroup:
    """Two terms have the same sum in either order."""
    return InvariantRankGroup(backend) if deterministic and backend.size() > 2 else RankGroup(backend)


def join(shard: Shard, store_path: str, device: Device, timeout: float, deterministic: bool = False) -> RankGroup:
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
        return group_of(dist.ProcessGroupNCCL(store, shard.rank, shard.num_ranks, options), deterministic)
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._devices = patience, [gloo.create_device(hostname="127.0.0.1")]
    return group_of(gloo(store, shard.rank, shard.num_ranks, options), deterministic)
