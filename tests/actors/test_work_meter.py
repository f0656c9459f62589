"""A step that waits for a busy GPU or compiler is told from one that is wedged."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from pdray.actors.node.work_meter import WorkMeter
from tests.engines import wait_until


@pytest.fixture
def loop():
    with ThreadPoolExecutor(1) as thread:
        yield thread


def moves(meter: WorkMeter) -> bool:
    before = meter.read()
    time.sleep(0.1)
    return meter.read() != before


def test_waiting_thread_works_only_as_its_gpu_passes_marks(loop):
    marks, released = [], threading.Event()
    meter = loop.submit(WorkMeter, lambda: len(marks)).result()
    loop.submit(released.wait, 60)
    wait_until(lambda: not moves(meter))
    before = meter.read()
    marks.append("a layer")
    assert meter.read() != before
    released.set()


@pytest.mark.parametrize(
    ("script", "own", "counts"),
    [
        pytest.param("while :; do :; done", True, True, id="a busy compiler"),
        pytest.param("sh -c 'while :; do :; done'; :", True, True, id="the busy child of one"),
        pytest.param("read line", True, False, id="a hung compiler"),
        pytest.param("while :; do :; done", False, False, id="another thread's child"),
    ],
)
def test_thread_works_while_its_own_children_do(loop, script, own, counts):
    def start():
        return psutil.Popen(["sh", "-c", script], stdin=subprocess.PIPE)

    meter = loop.submit(WorkMeter, lambda: 0).result()
    with loop.submit(start).result() if own else start() as child:
        try:
            before = meter.read()
            wait_until(lambda: meter.read() > before + 0.2 if counts else not moves(meter))
        finally:
            for process in *child.children(), child:
                process.kill()
