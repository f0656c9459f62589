"""Gets this process into a Ray cluster: by default a private one that contacts nothing but loopback."""

import atexit
import contextlib
import logging
import os
import site
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import ray
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray.exceptions import RayError

from pdray.protocol.errors import LaunchError, quote
from pdray.runtime.local_engines import state_folder

_TOKEN_FILE = ".ray/auth_token"
_TUNING = {
    "RAY_worker_niceness": "0",  # at Ray's 15, any busy program on the host starves the nodes
    "RAY_gcs_rpc_server_reconnect_timeout_s": "10",  # how long Ray's agents outlive a launcher that is killed
    # The rest serves only Ray's dashboard or an autoscaler, and costs CPU in every idle process.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
}
_LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray asks a public DNS address for its own IP
}


class _Shared:
    """Ray allows a process one cluster, so all of its engines and handles share it."""

    lock = threading.Lock()
    users = 0
    stack = contextlib.ExitStack()


@contextlib.contextmanager
def ray_cluster(address: str | None, *, is_private: bool = False) -> Iterator[bool]:
    """Uses the Ray that this process is in, else joins `address`, else starts one. Yields whether it is on loopback.

    A cluster that was joined or started here is left when its last user is done.
    """
    with _Shared.lock:
        if not ray.is_initialized():
            _Shared.stack.enter_context(_started() if address is None else _joined(address, is_private))
            atexit.register(_Shared.stack.close)
        current = ray.get_runtime_context().gcs_address
        # One head goes by many host names, so only the port can tell two apart.
        if address not in (None, "auto") and "://" not in str(address) and _port(str(address)) != _port(current):
            raise LaunchError(f"this process is already in the Ray cluster at {current}, so it cannot join {address}")
        _Shared.users += 1
    try:
        yield current.startswith("127.")
    finally:
        with _Shared.lock:
            _Shared.users -= 1
            if not _Shared.users:
                _Shared.stack.close()


@contextlib.contextmanager
def _joined(address: str, is_private: bool) -> Iterator[None]:
    try:
        if address != "auto":  # Ray retries a wrong address for minutes, so this knocks first
            target = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((target.hostname, target.port or 0), timeout=5).close()
        with _loopback_only({}) if is_private else contextlib.nullcontext():
            _init(address=address)
    except (OSError, ValueError, RayError) as error:
        raise LaunchError(f"cannot join the Ray cluster at {quote(address)}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _port(address: str) -> str:
    return address.rpartition(":")[2]


@contextlib.contextmanager
def _started() -> Iterator[None]:
    ensure_token_if_auth_enabled()  # in the real home, where other processes look for it
    others = set(psutil.Process().children())
    try:
        workers_see = {"HOME": str(Path.home())}
        with _loopback_only({"HOME": str(_ray_home()), "PYTHONUSERBASE": site.getuserbase(), **_TUNING}):
            _init(address="local", include_dashboard=False, runtime_env={"env_vars": workers_see})
        yield
    finally:
        _shut_down(others)


def _ray_home() -> Path:
    """Ray's head asks cloud metadata services where it is, unless its home has a cluster file."""
    home = state_folder() / "ray-home"
    (home / _TOKEN_FILE).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with contextlib.suppress(FileExistsError):
        (home / _TOKEN_FILE).symlink_to(Path.home() / _TOKEN_FILE)
    return home


def _shut_down(others: set[psutil.Process]) -> None:
    """`ray.shutdown` returns before its workers and agents have gone, so this waits for them."""
    family: list[psutil.Process] = []
    package = str(Path(ray.__file__).parent)
    for child in set(psutil.Process().children()) - others:
        with contextlib.suppress(psutil.Error):
            if any(argument.startswith(package) for argument in child.cmdline()):
                family += [child, *child.children(recursive=True)]
    ray.shutdown()
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(family, timeout=5)


@contextlib.contextmanager
def _loopback_only(more: dict[str, str]) -> Iterator[None]:
    """Sets what Ray's processes inherit, and restores the program's own environment afterwards."""
    variables = _LOOPBACK_ONLY | more
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    # Ray reads its variable on import, which the program may have done first.
    multi_host, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = multi_host
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _init(**options: object) -> None:
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False  # or workers build a new environment, and hang
    ray.init(logging_level=logging.WARNING, **options)  # type: ignore[arg-type]
