import os
import sys

from pdray.launcher import progress
from pdray.launcher.progress import LaunchProgress
from tests.engines import wait_until


def test_a_terminal_is_shown_each_stage(monkeypatch):
    screen, device = os.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(device, "w") as terminal, open(screen, "rb", buffering=0) as shown, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        with LaunchProgress() as launch:
            launch.begin("starting Ray")
            launch.begin("loading the weights")
            launch.set_fraction(0.5)
        assert sys.stderr is terminal
        print("end", file=terminal, flush=True)
        text = b""
        while b"end" not in text:
            text += shown.read(4096)
    assert text.index(b"Starting Ray") < text.index(b"Loading the weights")


def test_elsewhere_only_a_long_stage_is_logged(monkeypatch, caplog, capsys):
    with LaunchProgress() as launch:
        launch.begin("starting Ray")
        monkeypatch.setattr(progress, "_LONG_WAIT", 0.01)
        launch.begin("loading the weights")
        wait_until(lambda: caplog.messages)
    assert (caplog.messages, capsys.readouterr().err) == (["the launch is still loading the weights"], "")
