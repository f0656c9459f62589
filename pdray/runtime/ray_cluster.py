"""Shares one Ray cluster, which is all that Ray allows a process, among its engines and handles."""

import atexit
import contextlib
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError

from pdray.protocol.errors import LaunchError, quote
from pdray.runtime.private_ray import LOOPBACK_ONLY, private_ray
from pdray.runtime.ray_driver import connected, is_connected


class _Shared:
    lock = threading.Lock()
    users: set[object] = set()
    stack = contextlib.ExitStack()


@contextlib.contextmanager
def ray_cluster(address: str | None, *, is_private: bool = False) -> Iterator[bool]:
    """Uses the Ray that this process is in, else joins `address`, else starts one. Yields whether it is private.

    A cluster that was joined or started here is left when its last user is done.
    """
    user = object()
    with _Shared.lock:
        if not is_connected():
            _Shared.stack.close()  # handles on a cluster that has died may still be open
            _Shared.users.clear()
            _Shared.stack.enter_context(_started() if address is None else _joined(address, is_private))
            atexit.register(_Shared.stack.close)
        current = ray.get_runtime_context().gcs_address
        # One head goes by many host names, so only the port can tell two apart.
        if address not in (None, "auto") and "://" not in str(address) and _port(str(address)) != _port(current):
            raise LaunchError(f"this process is already in the Ray cluster at {current}, so it cannot join {address}")
        _Shared.users.add(user)
    try:
        yield current.startswith("127.")
    finally:
        with _Shared.lock:
            _Shared.users.discard(user)
            if not _Shared.users:
                _Shared.stack.close()


@contextlib.contextmanager
def _started() -> Iterator[None]:
    workers_see = {"HOME": str(Path.home())}  # the cluster's own processes have another
    with private_ray() as address, connected(address, LOOPBACK_ONLY, runtime_env={"env_vars": workers_see}):
        yield


@contextlib.contextmanager
def _joined(address: str, is_private: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            if address != "auto":  # Ray retries a wrong address for minutes, so this knocks first
                target = urlsplit(address if "://" in address else f"//{address}")
                socket.create_connection((target.hostname, target.port or 0), timeout=5).close()
            stack.enter_context(connected(address, LOOPBACK_ONLY if is_private else None))
        except (OSError, ValueError, RayError) as error:
            raise LaunchError(f"cannot join the Ray cluster at {quote(address)}: {error}") from None
        yield


def _port(address: str) -> str:
    return address.rpartition(":")[2]
