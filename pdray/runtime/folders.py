"""The folders that a launch writes to."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ray._common.utils import get_default_system_temp_dir

from pdray.protocol.cache_folder import cache_folder
from pdray.protocol.errors import LaunchError

_ROOM_BYTES = 1 << 20


def records_folder() -> Path:
    """One for each host, as hosts may share a home."""
    return cache_folder() / os.uname().nodename


@contextlib.contextmanager
def writing_to(folder: Path, variable: str) -> Iterator[None]:
    """`variable` is the one that moves the folder."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise LaunchError(
            f"cannot write to {folder}: {error.strerror}; make room or allow it, or set {variable} to another folder"
        ) from None


def ray_folder() -> Path:
    """For private clusters' sockets and logs. Ray opens its own folders to all, so this shuts them in."""
    folder = Path(get_default_system_temp_dir(), f"pdray-{os.geteuid()}").absolute()
    with writing_to(folder, "RAY_TMPDIR"):
        if folder.lstat().st_uid != os.geteuid():
            raise LaunchError(f"{folder} belongs to another user; set RAY_TMPDIR to another folder")
        folder.chmod(0o700)
    return folder


def require_room(folder: Path, variable: str) -> None:
    with writing_to(folder, variable), tempfile.TemporaryFile(dir=folder) as probe:
        probe.write(bytes(_ROOM_BYTES))
