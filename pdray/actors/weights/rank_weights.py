"""One rank's part in loading, staging and committing weights."""

import contextlib
import uuid
from pathlib import Path

import psutil
from msgspec.structs import replace

from pdray.model.checkpoint import find_checkpoint
from pdray.model.staging import Staging
from pdray.model.weights import Weights
from pdray.protocol.cluster import Endpoint
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.updates import Writer
from pdray.transfer.addressing import memory_of
from pdray.transfer.agent import Agent, this_machine
from pdray.transfer.tensor_writer import TensorWriter


class RankWeights:
    """`commit` runs on the loop's thread. The other methods are slow, and run one at a time beside it."""

    def __init__(self, weights: Weights, deployment: Deployment, name: str) -> None:
        self.load_progress = 0.0
        self._weights, self._deployment, self._name = weights, deployment, name
        self._staging: Staging | None = None  # kept between updates: its room is set aside anyway
        self._exposed: tuple[Agent, Endpoint] | None = None
        self._update_id: str | None = None  # whose tensors the buffer holds
        self._writer: Writer | None = None
        self._quarantine: list[tuple[psutil.Process, Staging]] = []

    def load_checkpoint(self) -> None:
        folder = Path(self._deployment.checkpoint)
        if not folder.is_dir():  # this is not the host that launched the engine
            folder = find_checkpoint(self._deployment.settings.model)
        self._weights.load(folder, lambda fraction: setattr(self, "load_progress", fraction))

    def discard(self, next_update: str | None = None) -> None:
        """Forgets what has been staged. A buffer that a lost writer may still reach is never used again."""
        self._update_id = next_update
        writer, self._writer = self._writer, None
        if self._staging and writer:
            self._shut_out(writer, self._staging)
        elif self._staging:
            self._staging.names.clear()
        self._quarantine = [(process, staging) for process, staging in self._quarantine if _runs(process)]

    def read_checkpoint(self, folder: str) -> list[str]:
        staging = self._buffer()
        staging.read_checkpoint(folder)
        return list(staging.names)

    def open_to(self, writer: Writer) -> Endpoint:
        if self._exposed is None:
            agent = Agent(f"{self._name}.staging.{uuid.uuid4().hex}", loopback=self._deployment.loopback)
            endpoint = agent.expose(memory_of(self._buffer().buffer))
            self._exposed = agent, replace(endpoint, shard=self._weights.layout.shard)
        self._writer = writer
        return self._exposed[1]

    def writer_left(self, unfinished: list[str]) -> None:
        """The writer has given up. Unless it names this node's agent, all that it wrote here has landed."""
        if self._exposed and self._exposed[1].agent not in unfinished:
            self._writer = None

    def accept(self, names: list[str]) -> None:
        """Checks tensors whose writer has finished."""
        self._writer = None
        self._buffer().accept(names)

    def seal(self, update_id: str) -> None:
        if update_id != self._update_id:
            raise WeightUpdateError("a node was given other weights while it staged these; send them again")

    def commit(self) -> None:
        staging = self._buffer()
        self._weights.commit(staging)
        staging.names.clear()

    def send_to(self, endpoint: Endpoint) -> None:
        """Writes what this rank is the first to hold, so a node's ranks together send everything once."""
        layout = self._weights.layout
        patches = (
            (entry.name, entry.window, values)
            for entry, values in self._weights.export()
            if layout.shard.rank % entry.copies == 0
        )
        TensorWriter(layout.spec, self._deployment.dtype, loopback=self._deployment.loopback).write(patches, [endpoint])

    def install_from_peer(self) -> None:
        self.accept(list(self._weights.layout.shapes))
        self.commit()

    def checksum(self) -> str:
        """The node's checksum is the sum of its ranks', modulo 2**64."""
        return self._weights.checksum()

    def _buffer(self) -> Staging:
        if self._staging is None:
            try:
                weights, deployment = self._weights, self._deployment
                self._staging = Staging(weights.layout, deployment.dtype, deployment.device, weights.room_to_stage)
            except RuntimeError as error:
                raise WeightUpdateError(f"there is no room to stage the weights: {error}") from None
        return self._staging

    def _shut_out(self, writer: Writer, staging: Staging) -> None:
        if self._exposed:
            self._exposed[0].close()
        self._staging = self._exposed = None
        # Closing the agent does not stop a writer on this machine, so the memory must outlive it.
        if writer.machine == this_machine():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._quarantine.append((psutil.Process(writer.pid), staging))


def _runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
