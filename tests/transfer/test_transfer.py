import itertools
import time

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from pdray.protocol.events import Disconnect, WritePages
from pdray.protocol.shard import Shard
from pdray.transfer.addressing import page_blocks, split_blocks
from pdray.transfer.agent import is_tcp_only
from pdray.transfer.page_transport import slow_link_warning
from pdray.transfer.resharding import head_map
from tests.transfer.sides import Side


@pytest.fixture(params=["all", "tcp"])
def linked(request, monkeypatch):
    monkeypatch.setenv("UCX_TLS", request.param)
    writer, reader = Side(writes=True), Side()
    peer = reader.transport.endpoint
    assert writer.connect(peer)
    yield writer, reader, peer
    writer.transport.disconnect(Disconnect(peer.agent))


def test_pages_land_where_they_are_sent_and_nowhere_else(linked):
    writer, reader, peer = linked
    expected, write = reader.pool.clone(), WritePages(None, peer.agent, [0, 1, 5], [6, 7, 2])
    expected[write.destination] = writer.pool[write.source]
    assert writer.write(write)
    assert torch.equal(reader.pool, expected)


@pytest.mark.parametrize("linked", ["tcp"], indirect=True)
def test_a_fence_shuts_out_a_writer_on_the_network(linked):
    writer, reader, peer = linked
    successor, before = reader.transport.fence(), reader.pool.clone()
    assert not writer.write(WritePages(None, peer.agent, [0], [0]))
    assert torch.equal(reader.pool, before)
    assert writer.connect(successor)
    assert writer.write(WritePages(None, successor.agent, [0], [0]))
    writer.transport.disconnect(Disconnect(successor.agent))


def test_idle_agents_do_not_spin(linked):
    before = time.process_time()
    time.sleep(1)
    assert time.process_time() - before < 0.3


def test_only_a_slow_gpu_link_is_warned_of():
    host = Side().transport.endpoint
    gpu = replace(host, device="cuda")
    assert "0.40 GB/s" in slow_link_warning(gpu, gpu, 0.4e9)
    assert slow_link_warning(gpu, gpu, 100e9) is slow_link_warning(host, host, 0.4e9) is None


def test_pages_that_are_adjacent_on_both_sides_become_one_copy():
    assert page_blocks([3, 4, 5, 6, 2], [0, 1, 2, 7, 8], 10).tolist() == [[30, 0, 30], [60, 70, 10], [20, 80, 10]]


@pytest.mark.parametrize("num_bytes", range(1, 12))
def test_a_slice_and_the_rest_move_the_same_bytes_as_the_whole(num_bytes):
    def moves(blocks):
        return [(read + byte, written + byte) for read, written, length in blocks.tolist() for byte in range(length)]

    whole = np.array([[0, 50, 3], [10, 20, 1], [30, 0, 6]], dtype=np.uint64)
    head, rest = split_blocks(whole, num_bytes)
    assert (moves(head), moves(rest)) == (moves(whole)[:num_bytes], moves(whole)[num_bytes:])
    assert head[:, 2].all() and rest[:, 2].all()


@pytest.mark.parametrize("num_heads", [1, 2, 8])
@pytest.mark.parametrize(("writers", "readers"), list(itertools.product([1, 2, 4, 8], repeat=2)))
def test_each_rank_gets_each_of_its_heads_exactly_once(num_heads, writers, readers):
    for reader in (Shard(rank, readers) for rank in range(readers)):
        wanted = reader.kv_heads(num_heads)
        pool = [[] for _ in range(3 * len(wanted))]  # a byte for each head of three pages
        for writer in (Shard(rank, writers) for rank in range(writers)):
            held = writer.kv_heads(num_heads)
            source = [(page, head) for page in range(3) for head in held]
            heads = head_map(writer, reader, num_heads)
            for read, written, length in heads.blocks([1, 2], [2, 0], len(held)).tolist() if heads else ():
                for byte in range(length):
                    pool[written + byte].append(source[read + byte])
        assert pool == [[(page, head)] if page else [] for page in (2, None, 1) for head in wanted]


@pytest.mark.parametrize(
    ("transports", "expected"),
    [("tcp", True), ("tcp,cuda_copy", True), ("all", False), ("tcp,sm", False), ("^cma", False), ("rc", False)],
)
def test_a_fence_is_trusted_only_where_tcp_is_all_there_is(transports, expected):
    assert is_tcp_only(transports) == expected
