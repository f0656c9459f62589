"""A sharded trainer whose ranks are Ray actors in a real gloo group, each with its own handle."""

import asyncio
import contextlib
import os
import threading
from datetime import timedelta
from unittest import mock

import psutil
import ray
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from pdray.transfer.tensor_writer import TensorWriter
from tests.engines import in_background
from tests.models import Oracle
from tests.sharding import shard


class Rank:
    def __init__(self, engine, port, number, num_ranks):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = dist.TCPStore("127.0.0.1", port)
        dist.init_process_group("gloo", store=store, rank=number, world_size=num_ranks, timeout=timedelta(minutes=2))
        self.engine, self.number = engine, number

    def run(self, function):
        try:
            return function(self)
        except Exception as error:
            return error

    def load(self, folder, **sharding):
        self.model = shard(Oracle(folder).model, **sharding)

    def train(self):
        tokens = torch.randint(500, (2, 8))
        self.model(tokens, labels=tokens).loss.backward()
        torch.optim.SGD(self.model.parameters(), lr=0.1).step()

    def gathered(self):
        return {name: tensor.full_tensor() for name, tensor in self.model.state_dict().items()}

    def call_in_its_own_way(self, method, *arguments, **keywords):
        """One rank blocks, one calls from a thread, and one awaits."""
        if self.number == 2:
            return asyncio.run(getattr(self.engine.aio, method)(*arguments, **keywords))
        call = getattr(self.engine, method)
        return in_background(call, *arguments, **keywords).result() if self.number else call(*arguments, **keywords)

    def watched_update(self, *arguments):
        """Returns how many values it sent, and the collectives that ran."""
        sent, operators, write = [], set(), TensorWriter.write

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
                operators.add(str(operator))
                return operator(*arguments, **keywords or {})

        def counting(writer, patches, nodes):
            write(writer, (sent.append(patch[2].numel()) or patch for patch in patches), nodes)

        with Watch(), mock.patch.object(TensorWriter, "write", counting):
            self.engine.update_weights(self.model, *arguments)
        assert not sent or any("copy_" in name for name in operators), "the writes were not watched"
        return sum(sent), [name for name in operators if "c10d" in name]

    def growth_in_update(self):
        """Of its resident memory, at the peak, in bytes."""
        process, done = psutil.Process(), threading.Event()
        sizes = [process.memory_info().rss]

        def sample():
            while not done.wait(0.002):
                sizes.append(process.memory_info().rss)

        sampling = in_background(sample)
        self.engine.update_weights(self.model)
        done.set()
        sampling.result()
        return max(sizes) - sizes[0]


class ShardedTrainer:
    def __init__(self, actors):
        self.actors = actors

    def outcomes(self, function, ranks=slice(None)):
        """What `function(rank)` returns or raises on each."""
        return ray.get([actor.run.remote(function) for actor in self.actors[ranks]], timeout=200)

    def run(self, function):
        results = self.outcomes(function)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results


@contextlib.contextmanager
def sharded_trainer(engine, num_ranks):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    actors = [ray.remote(num_cpus=0)(Rank).remote(engine, store.port, rank, num_ranks) for rank in range(num_ranks)]
    try:
        yield ShardedTrainer(actors)
    finally:
        for actor in actors:
            ray.kill(actor)
