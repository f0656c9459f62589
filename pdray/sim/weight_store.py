"""A node's weights and staging buffer, in which each row holds the number of the weights that it came from."""

from functools import partial

from pdray.protocol.adapter import AdapterShare, BaseSums
from pdray.protocol.cluster import Endpoint
from pdray.protocol.digest import RankDigest
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.updates import GrantId, Writer
from pdray.protocol.weight_layout import Window
from pdray.protocol.weight_tasks import CheckpointContent, WeightStore
from pdray.sim import model
from pdray.sim.clock import Process
from pdray.sim.world import World

LAUNCH_FOLDER = "launch"
TENSORS = {name: Window(range(2), range(1)) for name in ("first", "second")}
ROWS = [(name, row) for name, window in TENSORS.items() for row in window.rows]


class NumberedWeights(WeightStore):
    def __init__(self, world: World, node: Process) -> None:
        self.weights: int | None = None  # None until they have been loaded, and while they are being replaced
        self._world, self._node = world, node
        self._update_id: str | None = None
        self._writers: dict[GrantId, Writer] = {}
        self._unreached: list[str] = []
        self._accepted: set[str] = set()
        self._is_dropped = False
        self._base: int | None = None  # under the adapter, if one is merged
        self._next_base: int | None = None
        self._adapter: list[AdapterShare] | None = None
        self._allocate()

    def drop(self) -> None:
        self.weights, self._base, self._is_dropped = None, None, True

    def move(self, open_update: str | None) -> None:
        """The weights go to the host or come back. The buffer goes with them, or else is freed."""
        staged = self._buffer if self._update_id == open_update and not self._writers else None
        self._allocate()
        if staged is None:
            self._update_id, self._writers, self._accepted = None, {}, set()
        self._buffer |= staged or {}

    def load_checkpoint(self) -> RankDigest:
        assert not self._is_dropped, "the launch checkpoint took the place of dropped weights"
        self.weights = self._world.checkpoints.get(LAUNCH_FOLDER, lambda: model.LAUNCH_WEIGHTS)()
        return RankDigest(b"", b"", self.weights)

    def confirm_load(self) -> None:
        assert self.weights is not None, "a node was told to serve weights that it had not loaded"

    def open(self, update_id: str) -> None:
        if self._writers:
            self._allocate()
        self._update_id, self._writers, self._accepted = update_id, {}, set()
        self._adapter = self._next_base = None

    def reopen(self, update_id: str) -> None:
        self._require(update_id)
        self.open(update_id)

    def read_checkpoint(self, update_id: str, folder: str) -> CheckpointContent:
        self._require(update_id)
        weights = self._world.checkpoints[folder]()
        self._buffer |= dict.fromkeys(ROWS, weights)
        self._accepted |= TENSORS.keys()
        return CheckpointContent(list(TENSORS), RankDigest(b"", b"", weights))

    def admit(self, grant: GrantId, writer: Writer) -> Endpoint:
        self._require(grant.update_id)
        self._writers[grant] = writer
        return Endpoint(self._agent, 0, b"", 0, "cpu", 0, 0, 0, "", False)

    def accept(self, grant: GrantId, names: list[str], tied_head: bytes | None) -> None:
        self._require(grant.update_id)
        self._writers.pop(grant, None)
        self._accepted.update(names)

    def dismiss(self, grant: GrantId, unfinished: list[str]) -> None:
        if self._agent not in unfinished:
            self._writers.pop(grant, None)

    def relay(self, update_id: str, names: list[str], ranks: list[Endpoint]) -> None:
        """Over a link that is cut, half lands at once. The write is then given up, and yet the rest lands later."""
        self._require(update_id)
        world, agent = self._world, ranks[0].agent
        rows, (target, _) = [item for item in self._buffer.items() if item[0][0] in names], world.buffers[agent]
        if target.alive and not world.network.is_cut(self._node, target):
            self._land(agent, rows)
            return
        self._land(agent, rows[::2])
        world.outside.after(world.random.choice([0.01, 0.5, 5]), partial(self._land, agent, rows[1::2]))
        self._unreached.append(agent)
        raise WeightUpdateError("the node that needs the weights could not be written to")

    def unfinished_relays(self) -> list[str]:
        return list(self._unreached)

    def dismiss_relays(self, writers: list[Writer], unfinished: list[str]) -> None:
        for grant in [grant for grant, writer in self._writers.items() if writer in writers]:
            self.dismiss(grant, unfinished)

    def base_sums(self) -> BaseSums:
        return dict.fromkeys(TENSORS, self._untouched())

    def stage_adapter(self, update_id: str, shares: list[AdapterShare]) -> None:
        self._require(update_id)
        self._adapter = shares

    def seal(self, update_id: str) -> None:
        """A share refers to two numbers: those of the merged weights, and of the base that they were trained on."""
        self._require(update_id)
        shares, self._adapter = self._adapter, None
        if shares is not None:
            bases = {self._buffer.get(row) if row[0] in self._accepted else self._untouched() for row in ROWS}
            merged, base = shares[0].reference if shares else (self._untouched(),) * 2
            assert bases == {base}, f"adapter {merged} was merged into {bases}, and not into its base {base}"
            self._buffer |= dict.fromkeys(ROWS, merged)
            self._accepted, self._next_base = set(TENSORS), base if shares else None

    def send_base_to(self, ranks: list[Endpoint]) -> list[str]:
        assert self._base is not None, "a node was asked for a base that it did not keep"
        self._world.buffers[ranks[0].agent][1].update(dict.fromkeys(ROWS, self._base))
        return list(TENSORS)

    def keep_base(self, grant: GrantId, names: list[str]) -> None:
        self.accept(grant, names, None)
        (self._next_base,) = {self._buffer[row] for row in ROWS}

    def send_to(self, ranks: list[Endpoint]) -> None:
        assert self.weights is not None, "a node gave another weights that it did not have"
        self._world.buffers[ranks[0].agent][1].update(dict.fromkeys(ROWS, self.weights))

    def install_from_peer(self, grant: GrantId) -> None:
        self.accept(grant, list(TENSORS), None)
        self.commit()

    def checksum(self) -> str:
        assert self.weights is not None, "a node was asked to sum weights that it did not have"
        return f"{self.weights:x}"

    def commit(self) -> None:
        assert self._accepted == TENSORS.keys(), "a node committed tensors that it had not checked"
        sources = {self._buffer.get(row) for row in ROWS}
        assert len(sources) == 1, f"a node committed a mix of weights: {self._buffer}"
        self.weights, self._base, self._is_dropped = sources.pop(), self._next_base, False

    def _untouched(self) -> int:
        base = self.weights if self._base is None else self._base
        assert base is not None, "a node needed a base that it did not have"
        return base

    def _land(self, agent: str, rows: list[tuple[tuple[str, int], int]]) -> None:
        assert not self._world.unlent[agent](), "a relay wrote into a buffer for which it had no grant"
        self._world.buffers[agent][1].update(rows)

    def _require(self, update_id: str) -> None:
        if update_id != self._update_id:
            raise WeightUpdateError("a node was given other weights while it staged these")

    def _allocate(self) -> None:
        self._agent = agent = f"staging-{next(self._world.numbers)}"
        self._buffer: dict[tuple[str, int], int] = {}
        self._world.buffers[self._agent] = self._node, self._buffer
        self._world.unlent[agent] = lambda: self._agent == agent and not self._writers
