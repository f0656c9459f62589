"""The gateways' port."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from pdray.protocol.errors import LaunchError, quote

_LISTENING = "0A"


@contextlib.contextmanager
def reserved_port(host: str, port: int, *, shared: bool) -> Iterator[int]:
    """Fails before anything slow has begun if the port is taken. Port 0 becomes a real one.

    Gateways that share a port would share it with another engine's too, so the launcher holds a name for it.
    """
    with listen(host, port, shared=False) as listener:
        address, port = listener.getsockname()[:2]
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            if shared:
                claim.bind(f"\0pdray/{address}/{port}")  # abstract, so it ends with this process
        except OSError:
            raise _cannot_listen(host, port, "it is in use by another pdray engine") from None
        yield port


def listen(host: str, port: int, *, shared: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, reuse_port=shared)
    except (OSError, TypeError) as error:
        raise _cannot_listen(host, port, error) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def count_listeners(listener: socket.socket) -> int:
    """How many sockets get its connections, itself included. Any program of this user can join a shared port."""
    table = Path("/proc/net/tcp6" if listener.family == socket.AF_INET6 else "/proc/net/tcp").read_text()
    port, inode = f":{listener.getsockname()[1]:04X} ", str(os.fstat(listener.fileno()).st_ino)
    rows = [row for line in table.splitlines() if port in line and (row := line.split())[3] == _LISTENING]
    own = {row[1] for row in rows if row[9] == inode}
    is_wildcard = listener.getsockname()[0] in ("0.0.0.0", "::")
    return sum(is_wildcard or row[1] in own for row in rows)


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _cannot_listen(host: str, port: int, reason: object) -> LaunchError:
    return LaunchError(f"cannot listen on host {quote(host)}, port {port}: {reason}")
