"""The async client's calls that change the weights."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Union

from msgspec.structs import replace

from pdray.client.arguments import Version, broadcast_for, commit_for, folder_path, group_for, version_name
from pdray.client.handle import Connection, Handle
from pdray.client.own_update import OwnUpdate
from pdray.client.threads import in_thread
from pdray.protocol.adapter import holds_adapter
from pdray.protocol.cluster import PauseMode
from pdray.protocol.errors import InvalidRequestError
from pdray.protocol.updates import BROADCAST_OWNER, Bucket, Commit
from pdray.runtime.controller_api import ControllerApi

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

NamedTensors = Union["Module", Mapping[str, "Tensor"], Iterable[tuple[str, "Tensor"]]]
Folder = str | os.PathLike[str]

DEFAULT_GROUP = "weight_update_group"


class WeightCalls:
    """The base of `AsyncEngine`."""

    _shared_owner: ClassVar[str | None] = None  # owns every update of this client's, in place of its own handle

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._has_broadcast = False
        self._update = OwnUpdate()

    async def update_weights(
        self,
        named_tensors: NamedTensors,
        weight_version: Version | None = None,
        *,
        partial: bool = False,
        mode: PauseMode | None = None,
    ) -> None:
        """Stages and commits. With no pause in force, it pauses in `mode` and continues by itself.

        If any tensor is a `DTensor`, every rank of its mesh makes the same call, and sends only its own shards.
        Of a PEFT model it sends the adapter, and what differs from the engine's base.
        """
        await self._stage(named_tensors, commit_for(weight_version, partial, mode))

    async def update_weights_from_disk(
        self,
        path: Folder,
        weight_version: Version | None = None,
        *,
        partial: bool = False,
        mode: PauseMode | None = None,
        keep_pause: bool = False,
    ) -> None:
        """Like `update_weights`, from a model's or an adapter's folder that every node can read until it returns."""
        await self._stage(folder_path(path), commit_for(weight_version, partial, mode, keep_pause))

    async def stage_weights(self, source: NamedTensors | Folder) -> None:
        """Moves and checks some or all of the next weights while the engine generates. Calls add up."""
        await self._stage(source)

    async def commit_weights(
        self, mode: PauseMode | None = None, *, weight_version: Version | None = None, partial: bool = False
    ) -> None:
        """Switches every node to what this handle has staged, stopping them only for one local copy."""
        commit = commit_for(weight_version, partial, mode)
        connection = await self._for_update(commit)
        if joint := self._update.end():
            await connection.controller.call(ControllerApi.commit_joint_call, joint, commit)
        else:
            await connection.controller.call(ControllerApi.commit_update, self._owners(connection), commit)

    async def discard_weights(self) -> None:
        """Drops what this handle has staged."""
        connection = await self._for_update()
        joint = self._update.end()
        for owner in [joint.owner] if joint else self._owners(connection):
            await connection.controller.call(ControllerApi.discard_update, owner)

    async def continue_generation(self) -> None:
        """Commits an update that this handle has staged, and resumes even if that fails."""
        connection = await self._handle.connected()
        try:
            if joint := self._update.end():
                await connection.controller.call(ControllerApi.commit_joint_call, joint, None)
        finally:
            await connection.controller.call(ControllerApi.resume, self._owners(connection))

    async def rename_weights(self, weight_version: Version) -> None:
        """Gives the weights that serve a new name. No request is aborted."""
        name = version_name(weight_version)
        await (await self._handle.connected()).controller.call(ControllerApi.rename, name, None)

    async def weights_checksums(self) -> dict[str, str]:
        """A digest of each serving node's weights, by node."""
        return await (await self._handle.connected()).controller.call(ControllerApi.checksums)

    async def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = DEFAULT_GROUP,
        backend: str = "nccl",
    ) -> None:
        """Joins a trainer's process group as one rank. It returns once the group has formed."""
        group = group_for(master_address, master_port, rank_offset, world_size, group_name, backend)
        controller = (await self._for_update()).controller
        await controller.call(ControllerApi.join_group, group)
        # A trainer that died may have left buckets behind.
        await controller.call(ControllerApi.discard_update, self._shared_owner or BROADCAST_OWNER)
        self._has_broadcast = True

    async def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[object],
        shapes: Sequence[Sequence[int]],
        group_name: str = DEFAULT_GROUP,
        *,
        weight_version: Version | None = None,
        load_format: str | None = None,
    ) -> None:
        """Stages one bucket while rank 0 broadcasts it. A continue commits; with no pause, the last bucket does."""
        broadcast = broadcast_for(
            self._shared_owner or BROADCAST_OWNER, names, dtypes, shapes, load_format, weight_version
        )
        self._has_broadcast = True
        await (await self._handle.connected()).controller.call(ControllerApi.receive_broadcast, group_name, broadcast)

    async def destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> None:
        await (await self._handle.connected()).controller.call(ControllerApi.leave_group, group_name)

    async def _stage(self, source: NamedTensors | Folder, commit: Commit | None = None) -> None:
        connection = await self._for_update(commit)
        bucket = Bucket(self._owner(connection), commit)
        if isinstance(source, str | os.PathLike):
            if self._update.joint and not commit:
                raise InvalidRequestError("a folder cannot be added to sharded tensors; commit or discard them first")
            self._update.end()
            folder = folder_path(source)
            # A full update may replace a silent node that alone holds the weights, but an adapter needs them.
            bucket = replace(bucket, is_partial=await in_thread(holds_adapter, folder))
            await connection.controller.call(ControllerApi.read_checkpoint, bucket, folder)
            self._update.is_alone = not commit
            return

        def send() -> None:
            from pdray.client.tensor_update import send_tensors  # a client that only generates needs no torch

            send_tensors(connection, self._update, source, bucket, lambda: is_wanted)

        # A thread cannot be cancelled, so its tensors stop coming instead: the caller may be changing them by now.
        is_wanted = True
        try:
            await in_thread(send)
        finally:
            is_wanted = False

    def _owner(self, connection: Connection) -> str:
        return self._shared_owner or connection.session.id

    def _owners(self, connection: Connection) -> list[str]:
        """Those whose update this handle may commit or discard."""
        own = self._owner(connection)
        return [own, BROADCAST_OWNER] if self._has_broadcast and not self._shared_owner else [own]

    async def _for_update(self, commit: Commit | None = None) -> Connection:
        """The connection, once the nodes have the requests that were made before."""
        connection = await self._handle.connected()
        if commit and commit.mode in ("abort", "drain"):  # under the others, a late request runs on the new weights too
            await self._handle.intake.catch_up()
        await connection.session.flush()
        return connection
