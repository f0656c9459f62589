"""The actor that joins a trainer's process group, so that no node's death can hang a collective."""

import contextlib
import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed import distributed_c10d

from pdray.client.control import ControllerClient
from pdray.client.weight_sender import TrainerLostError, WeightSender
from pdray.client.weight_source import unwrapped
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import WeightUpdateError, quote
from pdray.protocol.updates import Broadcast, Bucket, TrainerGroup

_TIMEOUT = timedelta(minutes=5)


class Receiver:
    def __init__(self, deployment: Deployment, group: TrainerGroup) -> None:
        self._sender = WeightSender(ControllerClient(deployment.name), deployment)
        self._spec = group
        self._device = "cuda" if group.backend == "nccl" else "cpu"
        self._group: Any = None

    def join(self) -> None:
        spec = self._spec
        store = TCPStore(spec.master_address, spec.master_port, spec.world_size, False, _TIMEOUT)
        # Trainers make a group that stands apart from their default one, which only this helper can join.
        self._group, _ = distributed_c10d._new_process_group_helper(
            spec.world_size,
            spec.rank,
            [],
            spec.backend,
            PrefixStore(spec.name, store),
            group_name=distributed_c10d.GroupName(spec.name),
            timeout=_TIMEOUT,
        )
        distributed_c10d._world.pg_group_ranks[self._group] = {rank: rank for rank in range(spec.world_size)}

    def receive(self, broadcast: Broadcast) -> None:
        dtypes = [_dtype(name, dtype) for name, dtype in zip(broadcast.names, broadcast.dtypes, strict=True)]
        receive = self._receive_flattened if broadcast.flattened else self._receive_each
        tensors = receive(broadcast.shapes, dtypes)
        bucket = Bucket(broadcast.owner, weight_version=broadcast.weight_version, is_broadcast=True)
        try:
            self._sender.send(unwrapped(_named(broadcast, tensors)), bucket)
        finally:
            # A refused bucket is still received to its end, or the trainer would hang.
            with contextlib.suppress(WeightUpdateError):
                for _ in tensors:
                    pass

    def _receive_each(self, shapes: list[list[int]], dtypes: list[torch.dtype]) -> Iterator[Tensor]:
        for shape, dtype in zip(shapes, dtypes, strict=True):
            yield self._receive_one(shape, dtype)

    def _receive_flattened(self, shapes: list[list[int]], dtypes: list[torch.dtype]) -> Iterator[Tensor]:
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
        parts = torch.split(self._receive_one([sum(sizes)], torch.uint8), sizes)
        for part, shape, dtype in zip(parts, shapes, dtypes, strict=True):
            yield part.clone().view(dtype).view(shape)  # cloned, as it may not be aligned for its type

    def _receive_one(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        try:
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
            # gloo knows no 8-bit floats, and NCCL broadcasts bytes whatever their type.
            distributed_c10d.broadcast(
                tensor.view(torch.uint8) if dtype.itemsize == 1 else tensor, src=0, group=self._group
            )
        except RuntimeError as error:
            raise TrainerLostError(f"the broadcast in group {quote(self._spec.name)} failed: {error}") from None
        return tensor


def _named(broadcast: Broadcast, tensors: Iterator[Tensor]) -> Iterator[tuple[str, Tensor]]:
    if broadcast.refusal:
        raise WeightUpdateError(broadcast.refusal)
    yield from zip(broadcast.names, tensors, strict=True)


def _dtype(tensor: str, name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise WeightUpdateError(f"tensor {quote(tensor)} has the unknown dtype {quote(name)}")
    return dtype
