"""One process's part of a node: a device, with its share of the weights and its end of the handoff."""

import gc
from collections.abc import Callable, Mapping
from concurrent.futures import Future

import torch
from msgspec.structs import replace

from pdray.actors.node.runner_config import runner_config
from pdray.actors.node.work_meter import WorkMeter
from pdray.actors.weights.rank_weights import RankWeights
from pdray.model.memory import give_back, taking
from pdray.model.ranks import join
from pdray.model.runner import Runner
from pdray.model.sizing import bytes_to_wake
from pdray.policies.health import LONGEST_STEP
from pdray.protocol.cluster import Endpoint, NodeId, NodeResources
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import EngineUnavailableError
from pdray.protocol.events import Connect, Disconnect, LinkMoved, MemorySet, SetMemory, WritePages
from pdray.protocol.geometry import PoolGeometry
from pdray.protocol.plan import StepPlan, StepResult
from pdray.protocol.shard import Shard
from pdray.protocol.sleep import MEMORY, Tags
from pdray.transfer.addressing import memory_of
from pdray.transfer.agent import TransferError
from pdray.transfer.page_transport import PageTransport


class Rank:
    """Its methods are all that a node's loop can ask of a rank. They run on the thread that built it."""

    def __init__(
        self,
        node: NodeId,
        deployment: Deployment,
        resources: NodeResources,
        shard: Shard,
        rendezvous: str,
        on_progress: Callable[[LinkMoved], None],
    ) -> None:
        config = runner_config(deployment, resources, shard)
        group = None
        if shard.num_ranks > 1:
            group = join(shard, rendezvous, deployment.device, LONGEST_STEP, config.deterministic)
        self._repeats_leader = shard.rank > 0 and not shard.data_parallel  # so its results need not be sent
        self.runner = runner = Runner(config, group=group, asleep=True)
        self.work_meter = WorkMeter(lambda: runner.num_marks_passed)
        name = f"{node.name}.{node.incarnation}.{shard.rank}"
        self.weights = RankWeights(runner.weights, deployment, name)
        self.transport = PageTransport(
            name,
            deployment.device,
            runner.geometry,
            shard,
            deployment.spec.num_kv_heads,
            num_state_heads=deployment.spec.num_state_heads,
            loopback=deployment.loopback,
            writes=resources.role == "prefill",
            on_progress=on_progress,
        )
        self._released = MEMORY
        gc.freeze()  # or each full collection walks all that torch imported, in a stream or a sleep

    def geometry(self) -> PoolGeometry:
        return self.runner.geometry

    def set_memory(self, effect: SetMemory) -> MemorySet:
        """It needs no other rank, so one that fails leaves none waiting."""
        error = None
        try:
            self._release(effect)
            self._allocate(self._released - effect.released)
        except (EngineUnavailableError, TransferError) as failure:
            error = str(failure)
        give_back(self.runner.config.device)
        return MemorySet(self._released, effect.drops_weights, self.transport.endpoint, error)

    def prepare(self) -> None:
        self.runner.prepare()

    def launch(self, plan: StepPlan, threads: int) -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        self.runner.launch(replace(plan, route_reads=[]) if self._repeats_leader else plan)

    def sample(self, masks: Mapping[int, bytes]) -> None:
        self.runner.sample(masks)

    def collect(self) -> StepResult:
        result = self.runner.collect()
        return StepResult([], []) if self._repeats_leader else result

    def commit(self) -> None:
        self.weights.commit()
        if "weights" in self._released:
            give_back("cpu")

    def connect(self, effect: Connect) -> Future[bool]:
        return self.transport.connect(effect)

    def write(self, effect: WritePages) -> Future[bool]:
        return self.transport.write(effect)

    def disconnect(self, effect: Disconnect) -> None:
        self.transport.disconnect(effect)

    def fence(self) -> Endpoint:
        return self.transport.fence()

    def _release(self, effect: SetMemory) -> None:
        tags = effect.released - self._released
        if effect.drops_weights:
            self.weights.drop()
        if tags:
            self.runner.release_graphs()
        if "kv_cache" in tags:
            self.transport.close()
            self.runner.release_pool()
            self._released |= {"kv_cache"}
        if "weights" in tags:
            try:
                self.weights.park(effect.open_update)
            except RuntimeError as error:
                raise EngineUnavailableError(f"its host has no room for the weights; use level 2 ({error})") from None
            self._released |= {"weights"}

    def _allocate(self, tags: Tags) -> None:
        if not tags:
            return
        runner, device = self.runner, self.runner.config.device
        wanted = bytes_to_wake(runner.config, runner.geometry, tags, is_last=tags == self._released)
        # On a CPU, parked weights are in place already, and the pool takes memory only as it fills.
        parked = wanted.get("weights", 0) if runner.weights.is_allocated else 0
        with taking(device, wanted, spared=parked + wanted.get("KV cache", 0) if device == "cpu" else 0):
            if "weights" in tags:
                self.weights.unpark()
                self._released -= {"weights"}
            if "kv_cache" in tags:
                runner.allocate_pool()
                try:
                    self.transport.open(memory_of(runner.cache.memory))
                except TransferError:
                    runner.release_pool()
                    raise
                self._released -= {"kv_cache"}
