"""A checkpoint engine for one standalone worker. All of verl's own need a GPU."""

import torch
from ray.util.queue import Queue
from verl.checkpoint_engine.base import (
    CheckpointEngine,
    CheckpointEngineRegistry,
    merge_weight_chunks,
    split_weight_chunks,
)

BUCKET_BYTES = 1 << 16  # less than the largest tensors


@CheckpointEngineRegistry.register("queue")
class QueueTransfer(CheckpointEngine):
    def __init__(self, bucket_size, is_master=False):
        self._own = Queue(actor_options={"num_cpus": 0}) if is_master else None

    def prepare(self):
        return {"queue": self._own}

    @classmethod
    def build_topology(cls, actor_wg_world_size, rollout_world_size, metadata):
        assert rollout_world_size == 1
        return {"queue": [each["queue"] for each in metadata[:-1]]}, {"queue": [metadata[0]["queue"]]}

    def init_process_group(self, queue):
        self._queue = queue

    def finalize(self):
        self._queue = None

    async def send_weights(self, weights, global_steps=None):
        chunks = [(meta, chunk.clone()) async for meta, chunk in split_weight_chunks(weights, BUCKET_BYTES)]
        if self._queue is not None:
            await self._queue.put_async(chunks)

    async def receive_weights(self, global_steps=None):
        async def through_one_buffer():  # as verl's own do, so a tensor is gone once the next is asked for
            buffer = torch.empty(BUCKET_BYTES, dtype=torch.uint8)
            for meta, chunk in await self._queue.get_async():
                yield meta, buffer[: len(chunk)].copy_(chunk)

        async for item in merge_weight_chunks(through_one_buffer(), BUCKET_BYTES):
            yield item
