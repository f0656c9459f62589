"""Starts a Ray cluster of this process's own, which contacts nothing but loopback."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pdray.protocol.errors import LaunchError
from pdray.runtime.folders import ray_folder, records_folder, require_room

LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray asks a public DNS address for its own IP
    "RAY_AUTH_MODE": "token",  # or, in older releases, any user of this host could run code in the cluster
}
_TUNING = {
    "RAY_memory_monitor_refresh_ms": "0",  # or a trainer's spike has Ray kill the nodes, and with them the weights
    "RAY_gcs_rpc_server_reconnect_timeout_s": "10",  # how long Ray's agents outlive a keeper that is killed
    # The rest serves only Ray's dashboard or an autoscaler, and costs CPU in every idle process.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
}
_KEEPER = Path(__file__).with_name("ray_keeper.py")
_EXIT_PATIENCE = 30.0


@contextlib.contextmanager
def private_ray() -> Iterator[str]:
    """Yields its address. Nothing of it is left after the block, or after this process, however that ends."""
    require_folders()
    folder = ray_folder()
    reading, writing = os.pipe()
    with open(reading) as replies, contextlib.ExitStack() as stack:
        with open(writing, "w"):
            keeper = subprocess.Popen(
                [sys.executable, "-P", _KEEPER, str(os.getpid()), folder, str(writing)],
                stdin=subprocess.DEVNULL,
                env=os.environ | LOOPBACK_ONLY | _TUNING,
                pass_fds=[writing],
                start_new_session=True,  # a signal to the program's group is for the program to act on
            )
        stack.callback(_end, keeper)
        reply = replies.readline().strip() or "! its process ended"
        if reply.startswith("!"):
            raise LaunchError(f"Ray could not start in {folder}, which RAY_TMPDIR moves: {reply[2:]}")
        yield reply


def require_folders() -> None:
    """Fails at once, where Ray would take half a minute."""
    require_room(records_folder(), "XDG_CACHE_HOME")
    require_room(ray_folder(), "RAY_TMPDIR")
    try:
        _ensure_token(Path.home() / ".ray/auth_token")  # in the real home, where other processes look for it
    except OSError as error:
        raise LaunchError(f"cannot keep Ray's token in {Path.home() / '.ray'}: {error}") from None


def _ensure_token(path: Path) -> None:
    """Older releases of Ray would make one that every user can read."""
    if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH") or path.exists():
        return
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        print(secrets.token_hex(32), end="", file=draft, flush=True)
        os.link(draft.name, path)  # of two launches at once, both get the first one's


def _end(keeper: "subprocess.Popen[bytes]") -> None:
    keeper.terminate()
    try:
        keeper.wait(_EXIT_PATIENCE)
    except subprocess.TimeoutExpired:
        keeper.kill()
        keeper.wait()
