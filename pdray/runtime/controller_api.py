"""The calls that an engine's controller answers."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from pdray.protocol.aborts import AbortInquiry, AbortNews
from pdray.protocol.adapter import BaseSums
from pdray.protocol.cluster import NodeResources, PauseMode, Readings, Role, View
from pdray.protocol.deployment import EngineInfo
from pdray.protocol.errors import PdrayError
from pdray.protocol.sleep import Dropping, Tags
from pdray.protocol.updates import Broadcast, Bucket, Commit, Grant, GrantId, JointCall, TrainerGroup, Writer, Written

F = TypeVar("F", bound=Callable[..., object])

SENT_ONCE: set[Callable[..., object]] = set()


def once(method: F) -> F:
    """Marks a call that is not safe to repeat, so it fails if the controller is lost while it runs."""
    SENT_ONCE.add(method)
    return method


class ControllerApi(Protocol):
    # Reading

    async def ping(self) -> None: ...

    async def info(self) -> EngineInfo: ...

    async def view(self, seen: View | None = None) -> View: ...

    async def nodes(self) -> list[dict[str, Any]]: ...

    async def record(self, client: str, number: int, readings: Readings, wait: bool) -> None: ...

    # Aborting

    async def abort(self, rid: str | None) -> None: ...

    async def read_aborts(self, inquiry: AbortInquiry) -> AbortNews: ...

    # Pausing

    async def pause(self, mode: PauseMode, drain_timeout: float) -> None: ...

    async def resume(self, owners: list[str]) -> None: ...

    async def flush_cache(self, retract: bool = False) -> None: ...

    # Sleeping

    async def sleep(self, tags: Tags, dropping: Dropping, mode: PauseMode) -> None: ...

    async def wake(self, tags: Tags) -> None: ...

    # Updating weights

    @once
    async def begin_update(self, owner: str) -> None: ...

    @once
    async def read_checkpoint(self, bucket: Bucket, folder: str) -> None: ...

    async def open_write(self, bucket: Bucket, writer: Writer) -> Grant: ...

    async def compare_base(self, grant: GrantId, joint: JointCall | None, sums: BaseSums) -> list[str]: ...

    async def renew_write(self, grant: GrantId, num_sent: int) -> None: ...

    @once
    async def finish_write(self, bucket: Bucket, grant: GrantId, written: Written) -> None: ...

    async def abandon_write(
        self, owner: str, grant: GrantId, unfinished: list[str], lost_trainer: str | None
    ) -> None: ...

    @once
    async def commit_update(self, owners: list[str], commit: Commit) -> None: ...

    @once
    async def discard_update(self, owner: str) -> None: ...

    @once
    async def commit_joint_call(self, call: JointCall, commit: Commit | None) -> None: ...

    @once
    async def unload_adapter(self, owner: str, commit: Commit) -> None: ...

    async def fail_joint_call(self, call: JointCall, reason: str) -> PdrayError: ...

    async def rename(self, weight_version: str, owner: str | None) -> None: ...

    async def checksums(self) -> dict[str, str]: ...

    @once
    async def join_group(self, group: TrainerGroup) -> None: ...

    @once
    async def receive_broadcast(self, group_name: str, broadcast: Broadcast) -> None: ...

    async def leave_group(self, group_name: str) -> None: ...

    # Resizing. A client calls `scale`, and the launcher's supervisor the rest.

    @once
    async def scale(self, prefill: int | None, decode: int | None) -> None: ...

    async def next_scale(self) -> tuple[str, dict[Role, int | None]] | None: ...

    async def finish_scale(self, wish: str, error: PdrayError | None) -> None: ...

    async def launch_progress(self, names: list[str]) -> float | None: ...

    async def resize(self, node_resources: dict[str, NodeResources]) -> None: ...

    async def drain_nodes(self, node_resources: dict[str, NodeResources], leaving: frozenset[str]) -> None: ...
