"""One rank's part in loading, staging and committing weights."""

import contextlib
import uuid
from collections.abc import Iterable
from pathlib import Path

import psutil
from msgspec.structs import replace

from pdray.model.checkpoint import download_weights, is_complete
from pdray.model.hub import HUB_KEY, HubSource
from pdray.model.staging import Staging
from pdray.model.weights import Weights
from pdray.protocol.cluster import Endpoint
from pdray.protocol.deployment import Deployment
from pdray.protocol.digest import RankDigest
from pdray.protocol.errors import LaunchError, WeightUpdateError
from pdray.protocol.updates import GrantId, Writer
from pdray.protocol.weight_tasks import CheckpointContent, WeightStore
from pdray.runtime import directory
from pdray.transfer.addressing import memory_of
from pdray.transfer.agent import Agent, this_machine
from pdray.transfer.tensor_writer import TensorWriter


class RankWeights(WeightStore):
    """`commit` runs on the loop's thread. The other methods are slow, and run one at a time beside it."""

    def __init__(self, weights: Weights, deployment: Deployment, name: str) -> None:
        self.load_progress = 0.0
        self._weights, self._deployment, self._name = weights, deployment, name
        self._staging: Staging | None = None  # kept between updates: its room is set aside anyway
        self._exposed: tuple[Agent, Endpoint] | None = None
        self._update_id: str | None = None  # whose tensors the buffer holds
        self._writers: dict[GrantId, Writer] = {}  # those that may still reach it
        self._quarantine: list[tuple[psutil.Process, Staging]] = []

    def load_checkpoint(self) -> RankDigest:
        folder = Path(self._deployment.checkpoint)
        if not is_complete(folder) and (source := directory.load(self._deployment.name, HUB_KEY, HubSource)):
            try:
                folder = download_weights(source.model, source.commit, source.token)
            except LaunchError as error:
                raise WeightUpdateError(str(error)) from None
        return self._weights.load(folder, lambda fraction: setattr(self, "load_progress", fraction))

    def confirm_load(self) -> None:
        pass

    def open(self, update_id: str) -> None:
        self._update_id = update_id
        writers, self._writers = self._writers, {}
        if self._staging and writers:
            self._shut_out(writers.values(), self._staging)
        elif self._staging:
            self._staging.clear()
        self._quarantine = [(process, staging) for process, staging in self._quarantine if _runs(process)]

    def read_checkpoint(self, update_id: str, folder: str) -> CheckpointContent:
        staging = self._buffer_of(update_id)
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

    def seal(self, update_id: str) -> None:
        self._weights.require_tied(self._buffer_of(update_id))

    def commit(self) -> None:
        staging = self._buffer()
        self._weights.commit(staging)
        staging.clear()

    def send_to(self, ranks: list[Endpoint]) -> None:
        """Writes what this rank is the first to hold, so a node's ranks together send everything once."""
        layout = self._weights.layout
        patches = (
            (entry.name, entry.window, values)
            for entry, values in self._weights.export()
            if layout.shard.rank % entry.copies == 0
        )
        writer = TensorWriter(layout.spec, self._deployment.dtype, loopback=self._deployment.loopback)
        with contextlib.closing(writer):
            writer.write(patches, ranks)
        for error in writer.unreached.values():
            raise WeightUpdateError(f"the node that needs the weights could not be written to: {error}")

    def install_from_peer(self, grant: GrantId) -> None:
        self.accept(grant, list(self._weights.layout.shapes), None)
        self.commit()

    def checksum(self) -> str:
        return self._weights.checksum()

    def _buffer_of(self, update_id: str) -> Staging:
        if update_id != self._update_id:
            raise WeightUpdateError("a node was given other weights while it staged these; send them again")
        return self._buffer()

    def _buffer(self) -> Staging:
        if self._staging is None:
            try:
                weights, deployment = self._weights, self._deployment
                self._staging = Staging(weights.layout, deployment.dtype, deployment.device, weights.room_to_stage)
            except RuntimeError as error:
                raise WeightUpdateError(f"there is no room to stage the weights: {error}") from None
        return self._staging

    def _shut_out(self, writers: Iterable[Writer], staging: Staging) -> None:
        if self._exposed:
            self._exposed[0].close()
        self._staging = self._exposed = None
        # Closing the agent does not stop a writer on this machine, so the memory must outlive it.
        for pid in {writer.pid for writer in writers if writer.machine == this_machine()}:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._quarantine.append((psutil.Process(pid), staging))


def _runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
