"""The actor that plays a trainer: it sends a checkpoint's tensors from its own memory."""

import os
import socket
import uuid
from datetime import timedelta
from pathlib import Path

import ray
import torch
from safetensors.torch import load_file
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed import distributed_c10d

from pdray.check.findings import in_background
from pdray.client.engine import Engine
from pdray.protocol.geometry import Device

_TIMEOUT = timedelta(seconds=80)


class TrainerActor:
    def __init__(self, gpu: str | None) -> None:
        """It borrows that GPU, as the engine's nodes may have reserved every one."""
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu or ""
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")  # as the engine's end of a group does

    def send_tensors(self, engine: Engine, checkpoint: Path, version: str, device: Device) -> None:
        with engine:
            engine.update_weights(_tensors(checkpoint, device), version)

    def broadcast(self, engine: Engine, checkpoint: Path, version: str, backend: str, loopback: bool) -> None:
        """As rank 0 of a group of two, which it makes the way that slime and AReaL do."""
        tensors, name = _tensors(checkpoint, "cuda" if backend == "nccl" else "cpu"), uuid.uuid4().hex
        address = "127.0.0.1" if loopback else ray.util.get_node_ip_address()
        listener = socket.create_server((address, 0))  # left to itself, the store listens on every interface
        port = listener.getsockname()[1]
        store = TCPStore(address, port, 2, True, _TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach())
        with engine:
            joined = in_background(lambda: engine.init_weights_update_group(address, port, 1, 2, name, backend))
            group, _ = distributed_c10d._new_process_group_helper(
                2, 0, [], backend, PrefixStore(name, store), distributed_c10d.GroupName(name), timeout=_TIMEOUT
            )
            distributed_c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
            joined.result()
            engine.pause_generation()
            layout = list(tensors), [each.dtype for each in tensors.values()], [each.shape for each in tensors.values()]
            received = in_background(
                lambda: engine.update_weights_from_distributed(*layout, name, weight_version=version)
            )
            for tensor in tensors.values():
                distributed_c10d.broadcast(tensor, src=0, group=group)
            received.result()
            engine.continue_generation()
            engine.destroy_weights_update_group(name)


def _tensors(checkpoint: Path, device: Device) -> dict[str, torch.Tensor]:
    return {name: tensor.to(device) for name, tensor in load_file(checkpoint / "model.safetensors").items()}
