"""A trainer's side of SGLang's weight routes, with a real gloo group."""

import uuid
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tests.engines import in_background
from tests.http import post


def ok(reply):
    assert (reply.status_code, reply.json()["success"], reply.json()["status"]) == (200, True, "ok"), reply.text
    return reply.json()


def refused(reply):
    assert (reply.status_code, reply.json()["success"]) == (400, False)
    return reply.json()["message"]


class Trainer:
    def __init__(self, engine):
        self.engine, self.name = engine, uuid.uuid4().hex
        timeout = timedelta(seconds=120)
        store = dist.TCPStore("127.0.0.1", 0, 2, True, timeout, wait_for_workers=False)
        address = {"master_address": "127.0.0.1", "master_port": str(store.port)}
        joined = self.post("/init_weights_update_group", **address, rank_offset=1, world_size=2, backend="gloo")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
            self.group, _ = distributed_c10d._new_process_group_helper(
                2, 0, [], "gloo", dist.PrefixStore(self.name, store), group_name=self.name, timeout=timeout
            )
        distributed_c10d._world.pg_group_ranks[self.group] = {0: 0, 1: 1}
        ok(joined.result())

    def post(self, path, **body):
        return in_background(post, self.engine, path, group_name=self.name, **body)

    def announce(self, items, **more):
        return self.post(
            "/update_weights_from_distributed",
            names=[name for name, _ in items],
            dtypes=[str(tensor.dtype).removeprefix("torch.") for _, tensor in items],
            shapes=[list(tensor.shape) for _, tensor in items],
            **more,
        )

    def send(self, items, **more):
        reply, tensors = self.announce(items, **more), [tensor for _, tensor in items]
        if more.get("load_format"):
            tensors = [torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])]
        for tensor in tensors:
            dist.broadcast(tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor, 0, group=self.group)
        return reply.result()


def send_all(trainers, checkpoint, **more):
    """Five buckets, which the trainers take in turn."""
    items = list(checkpoint.tensors().items())
    for index in range(5):
        ok(trainers[index % len(trainers)].send(items[index::5], **more))
