"""pdray never ends, hangs or alters the program that uses it."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

from tests.engines import in_background
from tests.serving import assert_all_end


@contextlib.contextmanager
def owner(*arguments, **variables):
    command = [sys.executable, "-m", "tests.process.owner", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, env=os.environ | variables, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def hear(process, timeout=200):
    return in_background(process.stdout.readline).result(timeout).strip()


def test_a_launcher_and_its_client_are_left_as_they_were_and_the_client_outlives_it(checkpoints):
    name = uuid.uuid4().hex
    with owner("launch", name, checkpoints[0].folder) as launcher:
        assert hear(launcher) == "launched []"  # by a thread that has ended
        family = psutil.Process(launcher.pid).children(recursive=True)
        (raylet,) = (process for process in family if process.name() == "raylet")
        assert raylet.environ()["RAY_memory_monitor_refresh_ms"] == "0"
        (folder,) = (Path(word.partition("=")[2]) for word in raylet.cmdline() if word.startswith("--temp_dir="))
        assert folder.parent.stat().st_mode & 0o777 == 0o700

        os.killpg(launcher.pid, signal.SIGTERM)
        assert hear(launcher) == "saved"
        print(file=launcher.stdin)
        assert hear(launcher) == "served []"

        # Left to itself, Ray would end the client one second after its cluster, and not sixty.
        with owner("connect", name, RAY_gcs_rpc_server_reconnect_timeout_s="1") as client:
            assert [hear(client), hear(client)] == ["connected []", "paused"]
            launcher.kill()
            assert hear(client, timeout=30) == "told []"
            assert_all_end(family, timeout=30)
            time.sleep(3)
            print(file=client.stdin)
            assert hear(client, timeout=60) == "closed []"
            assert client.wait(30) == 0
