"""A record of the engines on this user's private clusters, for other processes to find them by."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil

from pdray.protocol.errors import LaunchError


class _Record(msgspec.Struct):
    address: str
    pid: int
    started: float  # tells the launcher from a later process with its pid


@contextlib.contextmanager
def listed(name: str, address: str) -> Iterator[None]:
    if name in addresses():
        raise LaunchError(f"an engine named {name!r} is already running; choose another name")
    path, draft = state_folder() / f"{name}.json", state_folder() / f"{name}.{os.getpid()}"
    draft.write_bytes(msgspec.json.encode(_Record(address, os.getpid(), psutil.Process().create_time())))
    draft.replace(path)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def addresses() -> dict[str, str]:
    """The Ray address of each engine whose launcher still runs."""
    found = {}
    for path in state_folder().glob("*.json"):
        with contextlib.suppress(FileNotFoundError):
            record = msgspec.json.decode(path.read_bytes(), type=_Record)
            if _runs(record):
                found[path.stem] = record.address
            else:
                path.unlink()  # its launcher was killed
    return found


def _runs(record: _Record) -> bool:
    try:
        launcher = psutil.Process(record.pid)
        return abs(launcher.create_time() - record.started) < 5 and launcher.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def state_folder() -> Path:
    folder = Path.home() / ".cache" / "pdray" / os.uname().nodename
    folder.mkdir(parents=True, exist_ok=True)
    return folder
