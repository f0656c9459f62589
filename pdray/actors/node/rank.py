"""One process's part of a node: a device, with its share of the weights and its end of the handoff."""

from collections.abc import Callable
from concurrent.futures import Future

import torch
from msgspec.structs import replace

from pdray.actors.node.runner_config import runner_config
from pdray.actors.node.work_meter import WorkMeter
from pdray.actors.weights.rank_weights import RankWeights
from pdray.model.ranks import join
from pdray.model.runner import Runner
from pdray.policies.health import LONGEST_STEP
from pdray.protocol.cluster import Endpoint, NodeId, NodeResources
from pdray.protocol.deployment import Deployment
from pdray.protocol.events import Connect, Disconnect, LinkMoved, WritePages
from pdray.protocol.geometry import PoolGeometry
from pdray.protocol.plan import StepPlan, StepResult
from pdray.protocol.shard import Shard
from pdray.transfer.addressing import memory_of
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
        group = join(shard, rendezvous, deployment.device, LONGEST_STEP) if shard.num_ranks > 1 else None
        self._repeats_leader = shard.rank > 0 and not shard.data_parallel  # so its results need not be sent
        self.runner = runner = Runner(config, group=group)
        self.work_meter = WorkMeter(lambda: runner.num_marks_passed)
        name = f"{node.name}.{node.incarnation}.{shard.rank}"
        self.weights = RankWeights(runner.weights, deployment, name)
        self.transport = PageTransport(
            name,
            memory_of(runner.kv),
            runner.geometry,
            shard,
            deployment.spec.num_kv_heads,
            loopback=deployment.loopback,
            writes=resources.role == "prefill",
            on_progress=on_progress,
        )

    def pool(self) -> tuple[PoolGeometry, Endpoint]:
        return self.runner.geometry, self.transport.endpoint

    def launch(self, plan: StepPlan, threads: int) -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        self.runner.launch(replace(plan, route_reads=[]) if self._repeats_leader else plan)

    def collect(self) -> StepResult:
        result = self.runner.collect()
        return StepResult([], []) if self._repeats_leader else result

    def commit(self) -> None:
        self.weights.commit()

    def connect(self, effect: Connect) -> Future[bool]:
        return self.transport.connect(effect)

    def write(self, effect: WritePages) -> Future[bool]:
        return self.transport.write(effect)

    def disconnect(self, effect: Disconnect) -> None:
        self.transport.disconnect(effect)

    def fence(self) -> Endpoint:
        return self.transport.fence()
