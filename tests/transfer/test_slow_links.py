import itertools
import os
import time
from pathlib import Path

import pytest
import torch

from pdray.check.links import LinkEnd, judge_link
from pdray.check.probe import ucx_logging
from pdray.protocol.events import Connect, WritePages
from pdray.protocol.geometry import PoolGeometry
from pdray.transfer import tensor_writer
from tests.transfer.sides import Receiver, Side, new_writer, patches_of, random_weights
from tests.transfer.slow_link import run_apart, throttle

PATIENCE = 1.5


def pages_keep_moving():
    geometry = PoolGeometry(num_pages=8, page_bytes=1 << 20, num_scratch_pages=1)
    writer, reader, moved_at = Side(geometry, writes=True), Side(geometry), []
    peer = reader.transport.endpoint
    writer.on_progress = lambda event: moved_at.append((event.agent, time.monotonic()))
    assert writer.transport.connect(Connect(peer)).result(30)
    throttle(1)  # once the link has been found fast
    moved_at.clear()
    began = time.monotonic()
    assert writer.write(WritePages(None, peer.agent, [0, 1, 2], [4, 5, 6]))
    times = [began, *(at for agent, at in moved_at if agent == peer.agent), time.monotonic()]
    assert torch.equal(reader.pool[4:7], writer.pool[:3])
    assert times[-1] - began > 1.5 * PATIENCE
    assert max(later - earlier for earlier, later in itertools.pairwise(times)) < PATIENCE


def weights_outlast_the_deadline_only_while_they_move():
    tensor_writer._STALL_SECONDS = PATIENCE
    receiver, writer = Receiver(), new_writer()
    weights = random_weights()
    throttle(receiver.buffer.nbytes / 1e6 / (2 * PATIENCE))
    began = time.monotonic()
    writer.write(patches_of(weights), [receiver.endpoint])
    assert time.monotonic() - began > 1.5 * PATIENCE
    receiver.assert_holds(weights)
    throttle(0.001)
    assert not writer.unreached
    writer.write(patches_of(weights), [receiver.endpoint])
    assert "did not end" in str(writer.unreached[receiver.endpoint.agent])


def the_check_fails_the_link():
    log = Path(os.environ["UCX_LOG_FILE"].replace("%p", str(os.getpid())))
    writer, reader = (LinkEnd("cpu", log, loopback=True) for _ in range(2))
    throttle(10)
    finding = judge_link(writer.write_to(reader.endpoint), "cpu", same_host=False)
    assert finding.outcome == "failed" and "the hosts' fastest interface" in finding.advice
    assert finding.figures["transport"] == "tcp/lo" and finding.figures["bytes_per_second"] < 12e6


def all_three():
    """In one process, as each would spend most of its time on importing torch."""
    the_check_fails_the_link()
    pages_keep_moving()
    weights_outlast_the_deadline_only_while_they_move()


@pytest.mark.programs("ip", "tc")
def test_a_throttled_link_fails_the_check_but_stalls_no_write_that_is_making_progress(tmp_path):
    run_apart(all_three, **ucx_logging(tmp_path))
