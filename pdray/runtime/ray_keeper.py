"""The program that runs a private Ray cluster for as long as its parent lives.

Ray's processes die with the thread that started them, take their settings from its environment, and leave agents
behind when they are killed. So they are started from here, not from the user's program. This imports nothing of pdray.
"""

import contextlib
import logging
import os
import signal
import site
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import ray
from ray._private import ray_constants


def main(parent: int, folder: str, reply_descriptor: int) -> None:
    """Replies with a line that is the cluster's address, or `!` and the reason that there is none."""
    with contextlib.ExitStack() as stack:
        with open(reply_descriptor, "w") as reply:
            try:
                stack.enter_context(_home_with_cluster_file(folder))
                print(stack.enter_context(_cluster(f"{folder}/ray")), file=reply)
            except Exception as error:
                print("!", *str(error).split(), file=reply)
                return
        while os.getppid() == parent:
            time.sleep(0.2)


@contextlib.contextmanager
def _home_with_cluster_file(folder: str) -> Iterator[None]:
    """Ray's head asks cloud metadata services where it is, unless its home has a cluster file."""
    with tempfile.TemporaryDirectory(prefix="home-", dir=folder) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        Path(home, ".ray").symlink_to(Path.home() / ".ray")  # for the token
        os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=home)
        yield


@contextlib.contextmanager
def _cluster(folder: str) -> Iterator[str]:
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True  # or SIGTERM, the usual end, prints a stack
    try:
        ray.init("local", include_dashboard=False, log_to_driver=False, logging_level=logging.WARNING, _temp_dir=folder)
        yield ray.get_runtime_context().gcs_address
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        family = psutil.Process().children(recursive=True)
        ray.shutdown()  # returns before its workers and agents have gone
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, timeout=5)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
