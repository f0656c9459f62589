"""Pinning for staged weights, against a driver that holds its lock while it pins."""

import gc
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.overrides import TorchFunctionMode

from pdray.model import pinned
from pdray.model.pinned import copy_pinned, pinned_in_pieces
from pdray.model.staging import Staging
from pdray.protocol.weight_layout import WeightLayout
from tests.model.driver import model_spec

PIECE = 16 << 10


class SlowDriver:
    def __init__(self):
        self.lock, self.pinned, self.history = threading.Lock(), {}, []

    def cudaHostRegister(self, address, size, flags):
        with self.lock:
            time.sleep(0.005 * size / PIECE)
            self.pinned[address] = size
            self.history.append("pin")

    def cudaHostUnregister(self, address):
        del self.pinned[address]

    def holds(self, tensor) -> bool:
        start = tensor.data_ptr()
        return any(
            address <= start and start + tensor.nbytes <= address + size for address, size in self.pinned.items()
        )


@pytest.fixture
def driver(monkeypatch):
    driver = SlowDriver()
    monkeypatch.setattr(pinned, "_PIECE_BYTES", PIECE)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.cuda, "check_error", lambda result: None)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
    return driver


def test_steps_go_on_while_staging_is_pinned(driver):
    layout, built = WeightLayout(model_spec()), []
    thread = threading.Thread(target=lambda: built.append(Staging(layout, "float32", "cuda", room_on_device=False)))
    thread.start()
    while thread.is_alive():
        with driver.lock:
            driver.history.append("step")
        time.sleep(0.001)
    assert max(driver.pinned.values()) == PIECE
    assert sum(driver.pinned.values()) == built[0].buffer.nbytes
    assert "pin step" in " ".join(driver.history).rpartition("pin")[0]
    built.clear()
    gc.collect()
    assert driver.pinned == {}


def test_no_upload_spans_two_pieces(driver):
    block, sources = pinned_in_pieces(5 * PIECE, torch.bfloat16), []

    class Uploads(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function is torch.Tensor.copy_:
                sources.append(arguments[1])
            return function(*arguments, **options or {})

    values = block[1001:-999].view(-1, 8)
    with Uploads():
        copy_pinned(torch.empty_like(values, device="meta"), values)
    assert not driver.holds(values)
    assert all(map(driver.holds, sources))
    assert sum(source.numel() for source in sources) == values.numel()


def test_more_than_the_host_has_free_is_not_pinned(driver, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1 << 28))
    with pytest.raises(torch.OutOfMemoryError, match=r"0\.50 GiB must be pinned, but the host has 0\.25"):
        pinned_in_pieces(1 << 28, torch.bfloat16)
    assert driver.pinned == {}


@pytest.mark.gpu
def test_gpu_takes_what_was_pinned_in_pieces():
    block = pinned_in_pieces(200 << 20, torch.bfloat16).normal_()
    assert block.is_pinned()
    assert torch.equal(copy_pinned(torch.empty_like(block[5:], device="cuda"), block[5:]).cpu(), block[5:])
