"""What the transport asks of CUDA's driver, which a stand-in answers here, and of NIXL."""

import collections
import contextlib
import threading
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from pdray.protocol.events import Connect, Disconnect, WritePages
from pdray.protocol.shard import Shard
from pdray.transfer import agent, cuda, tensor_writer
from pdray.transfer.addressing import Memory
from pdray.transfer.page_transport import PageTransport
from tests.transfer.sides import GEOMETRY


class Driver:
    """Refuses what the real one does: any call on memory from a thread with no context."""

    def __init__(self):
        self.depth = collections.Counter()
        self.openings = collections.Counter()
        self.allocations = {}

    @property
    def has_context(self):
        return self.depth[threading.get_ident()] > 0

    def __getattr__(self, name):
        return lambda *arguments: self._answer(name, *arguments) or 0

    def _answer(self, name, *arguments):
        if name.startswith(("cuMem", "cuIpc")) and not self.has_context:
            return 201
        match name, arguments:
            case "cuCtxPushCurrent_v2" | "cuCtxPopCurrent_v2", _:
                self.depth[threading.get_ident()] += 1 if "Push" in name else -1
            case "cuMemAlloc_v2", (address, size):
                address.contents.value, self.allocations[4096] = 4096, size.value
            case "cuMemFree_v2", (address,):
                del self.allocations[address.value]
            case "cuMemGetAddressRange_v2", (base, _, address):
                base.contents.value = address.value
            case "cuIpcGetMemHandle", (handle, base):
                handle.contents.opaque[0] = base.value
            case "cuIpcOpenMemHandle_v2", (address, handle, _):
                address.contents.value = handle.opaque[0]
                self.openings[handle.opaque[0]] += 1
            case "cuIpcCloseMemHandle", (address,):
                self.openings[address.value] -= 1


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    monkeypatch.delenv("UCX_TLS", raising=False)
    yield driver
    cuda._primary_context.cache_clear()
    assert not +driver.depth


@pytest.fixture
def nixl_agent(monkeypatch):
    nixl_agent = mock.Mock()
    nixl_agent.return_value.postXferReq.return_value = agent.nixl.NIXL_SUCCESS
    monkeypatch.setattr(agent.nixl, "nixlAgent", nixl_agent)
    return nixl_agent


def transport_at(address, *, writes=False):
    pool = Memory(address, GEOMETRY.total_pages * GEOMETRY.page_bytes, "cuda")
    transport = PageTransport(
        f"{address}", "cuda", GEOMETRY, Shard(), 1, loopback=True, writes=writes, on_progress=print
    )
    transport.open(pool)
    return transport


def test_a_writers_copies_are_polled_only_by_threads_that_have_a_context(driver, nixl_agent):
    peer, writer, had_context = transport_at(1).endpoint, transport_at(2, writes=True), []
    assert [call.args[1].useProgThread for call in nixl_agent.call_args_list] == [True, False]
    backend = nixl_agent.return_value
    backend.postXferReq.side_effect = lambda _: had_context.append(driver.has_context) or agent.nixl.NIXL_IN_PROG
    backend.getXferStatus.side_effect = lambda _: had_context.append(driver.has_context) or agent.nixl.NIXL_SUCCESS
    assert writer.connect(Connect(peer)).result(10)
    assert writer.write(WritePages(None, peer.agent, [0], [1])).result(10)
    assert set(had_context) == {True}
    writer.disconnect(Disconnect(peer.agent))


def test_every_pool_on_this_machine_stays_mapped_for_as_long_as_its_link(driver, nixl_agent):
    writer, first, second = transport_at(9, writes=True), transport_at(1).endpoint, transport_at(2).endpoint
    far = replace(transport_at(3).endpoint, machine="another")
    for peer in first, second, far:
        assert writer.connect(Connect(peer)).result(10)
    assert +driver.openings == {1: 1, 2: 1}
    writer.disconnect(Disconnect(first.agent))
    assert +driver.openings == {2: 1}
    for peer in second, far:
        writer.disconnect(Disconnect(peer.agent))
    assert not +driver.openings


def test_a_gpu_buffer_comes_from_the_driver_and_not_from_torchs_allocator(driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch, "as_tensor", lambda memory, device: memory)
    buffer = tensor_writer._allocate(torch.device("cuda", 0))
    described = buffer.__cuda_array_interface__
    assert driver.allocations == {described["data"][0]: described["shape"][0]}
    del buffer
    assert not driver.allocations
