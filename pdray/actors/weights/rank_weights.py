"""One rank's part in loading, staging and committing weights."""

import contextlib
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from msgspec.structs import replace
from ray.exceptions import RayError
from torch import Tensor

from pdray.model.adapter import Adapter, assemble
from pdray.model.adapter_folder import read_adapter
from pdray.model.base_weights import BaseWeights
from pdray.model.checkpoint import download_weights, is_complete
from pdray.model.hub import HUB_KEY, HubSource
from pdray.model.staging import Staging
from pdray.model.weights import Weights
from pdray.protocol.adapter import AdapterShare, BaseSums, holds_adapter
from pdray.protocol.cluster import Endpoint
from pdray.protocol.deployment import Deployment
from pdray.protocol.digest import RankDigest
from pdray.protocol.errors import LaunchError, WeightUpdateError
from pdray.protocol.geometry import Device
from pdray.protocol.updates import GrantId, Writer
from pdray.protocol.weight_layout import EMBEDDING, Entry
from pdray.protocol.weight_tasks import CheckpointContent, WeightStore
from pdray.runtime import directory
from pdray.transfer.addressing import memory_of
from pdray.transfer.agent import Agent, this_machine
from pdray.transfer.tensor_writer import TensorWriter

_FETCH_SECONDS = 120.0


class _Quarantined(NamedTuple):
    """Closing an agent does not stop a writer on this machine, so the memory must outlive its write."""

    writer: Writer
    processes: list[psutil.Process]
    agent: str
    buffer: Tensor


class RankWeights(WeightStore):
    """`commit`, `drop`, `park` and `unpark` run on the loop's thread. The others run one at a time beside it."""

    def __init__(self, weights: Weights, deployment: Deployment, name: str) -> None:
        self.load_progress = 0.0
        self._weights, self._deployment, self._name = weights, deployment, name
        self._staging: Staging | None = None  # kept between updates if it is where its room is set aside
        self._base = BaseWeights(weights)
        self._adapter: Adapter | None = None  # staged, and yet to be merged
        self._is_displaced = False  # a sleep has put it somewhere else
        self._is_parked, self._is_dropped = True, False
        self._exposed: tuple[Agent, Endpoint] | None = None
        self._update_id: str | None = None  # whose tensors the buffer holds
        self._writers: dict[GrantId, Writer] = {}  # those that may still reach it
        self._quarantine: dict[GrantId, _Quarantined] = {}
        self._unreached: list[str] = []  # the agents that its own writes failed in

    def drop(self) -> None:
        """There is then no old version to protect, so the next update goes straight into place."""
        self._is_dropped = True
        self._base.drop()
        if self._is_parked and not self._is_in_place:
            self._weights.free()

    def park(self, open_update: str | None) -> None:
        """Leaves nothing on the device. What `open_update` has staged goes to the host too."""
        if self._update_id != open_update or self._writers:
            self._end_update()
        self._close_agent()
        if self._staging and not self._update_id and (self._deployment.device == "cpu" or self._staging.buffer.is_cuda):
            self._staging = None
        if self._is_dropped and not self._is_in_place:
            self._weights.free()
        self._relocate(self._weights.park, "cpu")
        self._is_parked = True

    def unpark(self) -> None:
        if self._writers:  # or the next sleep would park the weights in a buffer that they can still reach
            self._end_update()
        self._relocate(self._weights.unpark, self._deployment.device)
        self._is_parked = False

    def load_checkpoint(self) -> RankDigest:
        folder = Path(self._deployment.checkpoint)
        if not is_complete(folder) and (source := directory.load(self._deployment.name, HUB_KEY, HubSource)):
            try:
                folder = download_weights(source.model, source.commit, source.token)
            except LaunchError as error:
                raise WeightUpdateError(str(error)) from None
        self._base.drop()
        return self._weights.load(folder, lambda fraction: setattr(self, "load_progress", fraction))

    def confirm_load(self) -> None:
        pass

    def open(self, update_id: str) -> None:
        self._end_update()
        self._update_id = update_id

    def reopen(self, update_id: str) -> None:
        self._require(update_id)
        self.open(update_id)

    def read_checkpoint(self, update_id: str, folder: str) -> CheckpointContent:
        staging = self._buffer_of(update_id)
        if holds_adapter(folder):
            self._adapter, digest = read_adapter(Path(folder), self._weights.layout)
            return CheckpointContent([], digest, is_adapter=True)
        digest = staging.read_checkpoint(folder)
        return CheckpointContent(list(staging.names), digest)

    def admit(self, grant: GrantId, writer: Writer) -> Endpoint:
        staging = self._buffer_of(grant.update_id)
        if self._exposed is None:
            agent = Agent(f"{self._name}.staging.{uuid.uuid4().hex}", loopback=self._deployment.loopback)
            endpoint = agent.expose(memory_of(staging.buffer))
            self._exposed = agent, replace(endpoint, shard=self._weights.layout.shard)
        self._writers[grant] = writer
        return self._exposed[1]

    def accept(self, grant: GrantId, names: list[str], tied_head: bytes | None) -> None:
        self._writers.pop(grant, None)
        self._buffer_of(grant.update_id).accept(names, tied_head)

    def dismiss(self, grant: GrantId, unfinished: list[str]) -> None:
        if self._exposed and self._exposed[1].agent not in unfinished:
            self._writers.pop(grant, None)
        if (quarantined := self._quarantine.get(grant)) and quarantined.agent not in unfinished:
            self._quarantine.pop(grant, None)

    def relay(self, update_id: str, names: list[str], ranks: list[Endpoint]) -> None:
        self._send(self._buffer_of(update_id).export(names), ranks)

    def unfinished_relays(self) -> list[str]:
        return self._unreached

    def dismiss_relays(self, writers: list[Writer], unfinished: list[str]) -> None:
        quarantined = {grant: each.writer for grant, each in self._quarantine.copy().items()}
        for grant, writer in (self._writers | quarantined).items():
            if writer in writers:
                self.dismiss(grant, unfinished)

    def base_sums(self) -> BaseSums:
        return self._base.sums()

    def stage_adapter(self, update_id: str, shares: list[AdapterShare]) -> None:
        self._require(update_id)
        fetches = [share.reference.future() for share in shares]  # ray.get warns in an async actor
        try:
            parts = [fetch.result(_FETCH_SECONDS) for fetch in fetches]
        except (RayError, TimeoutError) as error:
            raise WeightUpdateError(f"the adapter could not be fetched from its trainer: {error!r}") from None
        self._adapter = assemble(parts, self._weights.layout)

    def seal(self, update_id: str) -> None:
        staging = self._buffer_of(update_id)
        with _finding_room():
            self._weights.allocate()
        self._weights.require_tied(staging, self._base.kept.get(EMBEDDING))
        if (adapter := self._adapter) is not None:
            self._adapter, staging.tied_head = None, None
            self._base.merge(adapter, staging)

    def commit(self) -> None:
        self._weights.allocate()
        self._weights.commit(self._buffer())
        self._base.commit()
        self._is_dropped = False
        self._end_update()

    def send_to(self, ranks: list[Endpoint]) -> None:
        self._send(self._weights.export(), ranks)

    def send_base_to(self, ranks: list[Endpoint]) -> list[str]:
        self._send(self._base.export(), ranks)
        return list(self._base.kept)

    def keep_base(self, grant: GrantId, names: list[str]) -> None:
        self.accept(grant, names, None)
        self._base.take(names, self._buffer())

    def install_from_peer(self, grant: GrantId) -> None:
        self.accept(grant, list(self._weights.layout.shapes), None)
        self.commit()

    def checksum(self) -> str:
        return self._weights.checksum()

    def _send(self, held: Iterable[tuple[Entry, Tensor]], ranks: list[Endpoint]) -> None:
        """Writes what this rank is the first to hold, so a node's ranks together send everything once."""
        layout = self._weights.layout
        patches = (
            (entry.name, entry.window, values) for entry, values in held if layout.shard.rank % entry.copies == 0
        )
        writer = TensorWriter(layout.spec, self._deployment.dtype, loopback=self._deployment.loopback)
        with contextlib.closing(writer):
            try:
                writer.write(patches, ranks)
            finally:
                self._unreached += writer.unreached
        for error in writer.unreached.values():
            raise WeightUpdateError(f"the node that needs the weights could not be written to: {error}")

    def _require(self, update_id: str) -> None:
        if update_id != self._update_id:
            raise WeightUpdateError("a node was given other weights while it staged these; send them again")

    def _buffer_of(self, update_id: str) -> Staging:
        self._require(update_id)
        return self._buffer()

    def _buffer(self) -> Staging:
        if self._staging is None:
            weights, dtype = self._weights, self._deployment.dtype
            with _finding_room():
                in_place = weights.allocate() if self._is_dropped else None
                self._staging = Staging(weights.layout, dtype, self._device, weights.room_to_stage, in_place)
            self._is_displaced = self._is_parked
        return self._staging

    @property
    def _device(self) -> Device:
        return "cpu" if self._is_parked else self._deployment.device

    @property
    def _is_in_place(self) -> bool:
        return self._staging is not None and self._staging.buffer is self._weights.buffer

    def _relocate(self, move_weights: Callable[[], None], device: Device) -> None:
        staging, is_in_place = self._staging, self._is_in_place
        if staging and staging.buffer.is_cuda and not is_in_place:
            staging.relocate(staging.buffer.cpu(), device)
            self._is_displaced = True
        move_weights()
        if staging and is_in_place and staging.buffer is not self._weights.buffer:
            self._close_agent()
        if staging:
            staging.relocate(self._weights.buffer if is_in_place else staging.buffer, device)

    def _end_update(self) -> None:
        """Leaves an empty buffer that no earlier writer can reach, or none."""
        writers, self._writers, self._update_id = self._writers, {}, None
        self._adapter = None
        self._base.discard()
        if self._staging and self._exposed:
            for grant, writer in writers.items():
                if writer.machine == this_machine():
                    processes, agent = list(_processes_of(writer)), self._exposed[1].agent
                    self._quarantine[grant] = _Quarantined(writer, processes, agent, self._staging.buffer)
        self._quarantine = {
            grant: each for grant, each in self._quarantine.copy().items() if any(map(_runs, each.processes))
        }
        is_in_place = self._is_in_place
        if is_in_place and writers.keys() & self._quarantine.keys():
            self._weights.free(may_reuse=False)
        if writers or is_in_place or self._is_displaced or self._is_dropped:
            self._close_agent()
            self._staging = None
        elif self._staging:
            self._staging.clear()

    def _close_agent(self) -> None:
        if self._exposed:
            self._exposed[0].close()
        self._exposed = None


@contextlib.contextmanager
def _finding_room() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WeightUpdateError(f"there is no room to stage the weights: {error}") from None


def _processes_of(writer: Writer) -> Iterator[psutil.Process]:
    for pid in writer.pid, *writer.follower_pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            yield psutil.Process(pid)


def _runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
