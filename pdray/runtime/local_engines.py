"""A record of the engines on this user's private clusters, for other processes to find them by."""

import contextlib
import os
from collections.abc import Iterator
from typing import Annotated

import msgspec
import psutil

from pdray.protocol.errors import LaunchError
from pdray.runtime.folders import records_folder, writing_to


class _Record(msgspec.Struct):
    address: str
    pid: Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
    started: float  # tells the launcher from a later process with its pid


@contextlib.contextmanager
def listed(name: str, address: str) -> Iterator[None]:
    if name in addresses():
        raise LaunchError(f"an engine named {name!r} is already running; choose another name")
    folder = records_folder()
    path, draft = folder / f"{name}.json", folder / f"{name}.{os.getpid()}"
    with writing_to(folder, "XDG_CACHE_HOME"), contextlib.ExitStack() as stack:
        stack.callback(draft.unlink, missing_ok=True)
        draft.write_bytes(msgspec.json.encode(_Record(address, os.getpid(), psutil.Process().create_time())))
        draft.replace(path)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def addresses() -> dict[str, str]:
    """The Ray address of each engine whose launcher still runs."""
    found = {}
    with contextlib.suppress(OSError):
        for path in records_folder().glob("*.json"):
            with contextlib.suppress(OSError, ValueError):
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
    except psutil.Error:
        return False
