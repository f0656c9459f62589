import os
import time
import weakref

import psutil
import pytest
import torch
from msgspec.structs import replace

from pdray.transfer import tensor_writer
from pdray.transfer.agent import TransferError
from pdray.transfer.tensor_writer import buffer_device
from tests.transfer.sides import Receiver, new_writer, patches_of, random_weights


@pytest.mark.parametrize(
    ("source", "destination", "is_near", "sees_a_gpu", "buffer"),
    [
        ("cuda:1", "cuda", True, True, "cuda:1"),
        ("cuda:1", "cpu", True, True, "cpu"),  # the node stages in host memory
        ("cpu", "cuda", True, True, "cuda:3"),  # the trainer has offloaded its weights
        ("cpu", "cuda", True, False, "cpu"),
        ("cpu", "cuda", False, True, "cpu"),
        ("cuda:1", "cuda", False, True, "cuda:1"),
        ("cpu", "cpu", True, True, "cpu"),
    ],
)
def test_the_buffer_is_of_the_destinations_kind(source, destination, is_near, sees_a_gpu, buffer, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: sees_a_gpu)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    peer = replace(Receiver().endpoint, device=destination)
    assert buffer_device(torch.device(source), peer, is_near) == torch.device(buffer)


def test_peers_that_need_different_buffers_each_get_everything(monkeypatch):
    first, second, weights, writer = Receiver(), Receiver(), random_weights(), new_writer()
    devices = {first.endpoint.agent: torch.device("cpu"), second.endpoint.agent: torch.device("cpu", 0)}
    sizes = iter([50_000, 70_000])
    monkeypatch.setattr(tensor_writer, "buffer_device", lambda source, peer, is_near: devices[peer.agent])
    monkeypatch.setattr(tensor_writer, "_allocate", lambda device: torch.empty(next(sizes), dtype=torch.uint8))
    writer.write(patches_of(weights), [first.endpoint, second.endpoint])
    assert next(sizes, None) is None
    first.assert_holds(weights)
    second.assert_holds(weights)


def slowed(write):
    def slow(*arguments):
        time.sleep(0.01)
        write(*arguments)

    return slow


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.double, lambda values: values.T.contiguous().T.clone()])
def test_a_slow_write_sends_what_each_tensor_held_when_it_was_given(monkeypatch, form):
    monkeypatch.setitem(tensor_writer._BUFFER_BYTES, "cpu", 300_002)
    receivers, weights, writer = [Receiver(), Receiver()], random_weights(), new_writer()
    writer._agent.write = slowed(writer._agent.write)

    def gathered_and_freed():
        for name, window, values in patches_of(weights):
            yield name, window, (own := form(values))
            own.zero_()

    writer.write(gathered_and_freed(), [receiver.endpoint for receiver in receivers])
    for receiver in receivers:
        receiver.assert_holds(weights)


def test_a_write_that_fails_after_the_tensors_have_stopped_coming_is_still_reported(monkeypatch):
    monkeypatch.setitem(tensor_writer._BUFFER_BYTES, "cpu", 2_000_000)
    receiver, writer = Receiver(), new_writer()

    def fail(*_):
        raise TransferError("planted")

    def broken_off():
        yield patches_of(random_weights())[0]
        raise KeyError

    writer._agent.write = slowed(fail)
    with pytest.raises(KeyError):
        writer.write(broken_off(), [receiver.endpoint])
    assert list(writer.unreached) == [receiver.endpoint.agent]


@pytest.mark.parametrize("theirs", [{}, {"UCX_NET_DEVICES": "mlx5_0:1", "UCX_TCP_CONN_NB": "n"}])
def test_a_writer_stays_on_loopback_and_leaves_the_trainers_environment_as_it_was(theirs, monkeypatch):
    for name in "UCX_NET_DEVICES", "UCX_TCP_CONN_NB":
        monkeypatch.delenv(name, raising=False)
    for name, value in theirs.items():
        monkeypatch.setenv(name, value)
    before, others = dict(os.environ), listening()
    writer = new_writer()
    assert dict(os.environ) == before
    assert {address.ip for address in listening() - others} == {"127.0.0.1"}
    writer.close()


def test_an_engine_on_another_hosts_loopback_is_refused_with_the_reason():
    with pytest.raises(TransferError, match="listens only on its loopback; start Ray with `ray start`"):
        new_writer().write(patches_of(random_weights()), [replace(Receiver().endpoint, machine="another")])


def test_closing_frees_the_agent_and_the_buffers():
    receiver, others = Receiver(), listening()
    writer = new_writer()
    own = listening() - others
    writer.write(patches_of(random_weights()), [receiver.endpoint])
    buffers = [weakref.ref(buffer) for buffer in writer._buffers.values()]
    writer.close()
    writer.close()
    assert own and not own & listening()
    assert [buffer() for buffer in buffers] == [None]


def listening():
    return {each.laddr for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN}
