"""A recurrent state goes with its pages between any two shardings."""

import uuid

import pytest
import torch
from msgspec.structs import replace

from pdray.protocol.events import Connect, Disconnect, WritePages
from pdray.protocol.geometry import PoolGeometry
from pdray.protocol.shard import Shard
from pdray.transfer.addressing import memory_of
from pdray.transfer.page_transport import PageTransport

KV_HEADS, STATE_HEADS = 2, 4  # so four ranks repeat each KV head, and no head of the state


class Rank:
    def __init__(self, shard, num_pages, *, writes):
        self.kv_heads, self.state_heads = list(shard.kv_heads(KV_HEADS)), list(shard.tensor_part(STATE_HEADS))
        sizes = {"page_bytes": 256 * len(self.kv_heads), "state_bytes": 400 * len(self.state_heads)}
        geometry = PoolGeometry(num_pages, num_scratch_pages=1, num_states=3, **sizes)
        self.memory = torch.rand(geometry.total_bytes // 4)
        self.pages = self.memory[: geometry.state_offset // 4].view(-1, len(self.kv_heads), 64)[:num_pages]
        self.states = self.memory[geometry.state_offset // 4 :].view(-1, len(self.state_heads), 100)
        options = {"num_state_heads": STATE_HEADS, "loopback": True, "writes": writes, "on_progress": print}
        self.transport = PageTransport(uuid.uuid4().hex, "cpu", geometry, shard, KV_HEADS, **options)
        self.transport.open(memory_of(self.memory))


@pytest.mark.parametrize(("num_writers", "num_readers"), [(1, 1), (1, 4), (4, 1), (2, 4), (4, 2)])
def test_each_head_lands_in_its_place_and_nowhere_else(num_writers, num_readers):
    writers = [Rank(Shard(rank, num_writers), 5, writes=True) for rank in range(num_writers)]
    readers = [Rank(Shard(rank, num_readers), 8, writes=False) for rank in range(num_readers)]
    leader, *followers = (reader.transport.endpoint for reader in readers)
    page, state = torch.rand(KV_HEADS, 64), torch.rand(STATE_HEADS, 100)
    expected = [(reader.pages.clone(), reader.states.clone()) for reader in readers]
    for writer in writers:
        writer.pages[4], writer.states[2] = page[writer.kv_heads], state[writer.state_heads]
        assert writer.transport.connect(Connect(replace(leader, followers=tuple(followers)))).result(30)
        assert writer.transport.write(WritePages(None, leader.agent, [4], [7], state=(2, 1))).result(30)
        writer.transport.disconnect(Disconnect(leader.agent))
    for reader, (pages, states) in zip(readers, expected, strict=True):
        pages[7], states[1] = page[reader.kv_heads], state[reader.state_heads]
        assert torch.equal(reader.pages, pages) and torch.equal(reader.states, states)
