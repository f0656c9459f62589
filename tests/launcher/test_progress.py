import contextlib
import os
import sys

from pdray.client import batch_progress
from pdray.launcher import progress
from pdray.launcher.progress import LaunchProgress
from tests.engines import wait_until


@contextlib.contextmanager
def terminal(monkeypatch):
    """Yields what it will have shown."""
    (screen, device), text = os.openpty(), bytearray()
    with open(device, "w") as file, open(screen, "rb", buffering=0) as shown, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", file)
        patch.setenv("TERM", "xterm")
        yield text
        print("end", file=file, flush=True)
        while b"end" not in text:
            text += shown.read(4096)


def test_a_terminal_is_shown_each_stage(monkeypatch):
    with terminal(monkeypatch) as text, LaunchProgress() as launch:
        launch.begin("starting Ray")
        launch.begin("loading the weights")
        launch.set_fraction(0.5)
    assert text.index(b"Starting Ray") < text.index(b"Loading the weights")


def test_a_terminal_is_shown_only_the_batches_that_are_slow(monkeypatch):
    with terminal(monkeypatch) as text, batch_progress.batch_progress(5) as quick:
        monkeypatch.setattr(batch_progress, "_DELAY", 0)
        with batch_progress.batch_progress(7) as slow:
            quick(1)
            slow(3)
    assert b"3/7" in text
    assert b"1/5" not in text


def test_elsewhere_only_a_long_stage_is_logged(monkeypatch, caplog, capsys):
    with LaunchProgress() as launch:
        launch.begin("starting Ray")
        monkeypatch.setattr(progress, "_LONG_WAIT", 0.01)
        launch.begin("loading the weights")
        wait_until(lambda: caplog.messages)
    assert (caplog.messages, capsys.readouterr().err) == (["the launch is still loading the weights"], "")
