"""Runs `pdray serve` as a user does."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import httpx
import psutil

from tests.engines import wait_until

PDRAY = [sys.executable, "-m", "pdray"]


@contextlib.contextmanager
def serving(*arguments, command=PDRAY, **options):
    """Yields at the first 200 from /health. `family` is every process that the server had started by then."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", [*command, "serve", *map(str, arguments), "--port", str(port)]

    def is_healthy():
        assert process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return client.get(f"{url}/health").status_code == 200

    # A test run in the background inherits a shell's deafness to Ctrl-C.
    options |= {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, **options) as process, httpx.Client() as client:
        try:
            wait_until(is_healthy, timeout=200)
            yield SimpleNamespace(url=url, process=process, family=psutil.Process(process.pid).children(recursive=True))
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGINT)
                process.wait(60)


def assert_all_end(family, timeout=5):
    def has_ended(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(family) > 4
    wait_until(lambda: all(map(has_ended, family)), timeout)
