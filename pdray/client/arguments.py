"""Checks the arguments of control calls before they leave the caller's process."""

import math
import os
from collections.abc import Iterable, Sequence
from typing import SupportsIndex

from pdray.protocol.cluster import PAUSE_MODES, PauseMode
from pdray.protocol.errors import InvalidRequestError, quote, unknown_name
from pdray.protocol.foreign_names import PAUSE_MODE_HINTS
from pdray.protocol.sleep import MEMORY, TAGS, Tags
from pdray.protocol.updates import Broadcast, Commit, TrainerGroup
from pdray.protocol.values import flag, integer, number, plain, short_text, valid_text

Version = str | SupportsIndex


def pause_mode(mode: PauseMode) -> PauseMode:
    if mode not in PAUSE_MODES:
        raise InvalidRequestError(unknown_name("pause mode", mode, PAUSE_MODES, PAUSE_MODE_HINTS))
    return mode


def sleep_tags(tags: Iterable[str] | None) -> Tags:
    """None, or none at all, means all."""
    if isinstance(tags, str) or not isinstance(tags, Iterable | None):
        raise InvalidRequestError(f"tags must be a list, such as ['weights'], not {quote(tags)}")
    given = list(tags or ())
    for tag in given:
        if tag not in TAGS:
            raise InvalidRequestError(unknown_name("tag", tag, TAGS))
    return frozenset(tag for tag in TAGS if tag in given) or MEMORY


def drain_seconds(drain_timeout: float) -> float:
    return number("drain_timeout", drain_timeout, 0, math.inf)


def version_name(version: Version) -> str:
    name = plain(version)
    if isinstance(name, bool) or not isinstance(name, str | int):
        raise InvalidRequestError(f"weight_version must be a string or an integer, not {quote(version)}")
    return short_text("weight_version", name if isinstance(name, str) else str(name))


def _optional_name(version: Version | None) -> str | None:
    return None if version is None else version_name(version)


def folder_path(folder: str | os.PathLike[str]) -> str:
    if not isinstance(folder, str | os.PathLike):
        raise InvalidRequestError(f"the checkpoint's path must be a string or a Path, not {quote(folder)}")
    path = valid_text("the checkpoint's path", os.fspath(folder))
    if "\0" in path:
        raise InvalidRequestError(f"the checkpoint's path holds a NUL character: {quote(path)}")
    return os.path.abspath(os.path.expanduser(path))


def commit_for(version: Version | None, partial: bool, mode: PauseMode | None, keep_pause: bool = False) -> Commit:
    return Commit(
        _optional_name(version),
        flag("partial", partial),
        None if mode is None else pause_mode(mode),
        flag("keep_pause", keep_pause),
    )


def group_for(address: str, port: int, rank: int, world_size: int, name: str, backend: str) -> TrainerGroup:
    if backend not in ("gloo", "nccl"):
        raise InvalidRequestError(unknown_name("backend", backend, ("gloo", "nccl")))
    world_size = integer("world_size", world_size, 2, 1 << 20)
    return TrainerGroup(
        master_address=short_text("master_address", address),
        master_port=integer("master_port", port, 1, 65535),
        rank=integer("rank_offset", rank, 1, world_size - 1),
        world_size=world_size,
        name=short_text("group_name", name),
        backend=backend,
    )


def broadcast_for(
    owner: str,
    names: Sequence[str],
    dtypes: Sequence[object],
    shapes: Sequence[Sequence[int]],
    load_format: str | None,
    version: Version | None,
) -> Broadcast:
    if not len(names) == len(dtypes) == len(shapes):
        raise InvalidRequestError(
            f"names, dtypes and shapes must be equally long, not {len(names)}, {len(dtypes)} and {len(shapes)}"
        )
    if load_format not in (None, "flattened_bucket"):
        raise InvalidRequestError(f"load_format must be null or 'flattened_bucket', not {quote(load_format)}")
    return Broadcast(
        owner=owner,
        names=[short_text("names", name) for name in names],
        dtypes=[str(dtype) for dtype in dtypes],
        shapes=[[integer("a size in shapes", size, 0, 2**40) for size in shape] for shape in shapes],
        flattened=load_format is not None,
        weight_version=_optional_name(version),
    )


def node_counts(prefill: int | None, decode: int | None) -> tuple[int | None, int | None]:
    return (
        None if prefill is None else integer("prefill", prefill, 0, 1024),
        None if decode is None else integer("decode", decode, 1, 1024),
    )
