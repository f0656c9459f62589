"""One incarnation of a node, driven as the node actor drives it."""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from pdray.core.node.node import Node
from pdray.core.node.residency import memory_at_start
from pdray.protocol.cluster import HEARTBEAT_SECONDS, ClusterState, Counters, NodeId, Report, Role, Status
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.events import (
    CommitWeights,
    DropMatcher,
    Effect,
    Event,
    MemorySet,
    Send,
    SetMemory,
    StartMatcher,
    Step,
    StepEnded,
    WeightsInstalled,
)
from pdray.protocol.handoff import Job
from pdray.protocol.plan import RowKind, StepPlan
from pdray.protocol.requests import NodeReply, Version
from pdray.protocol.sleep import MEMORY
from pdray.protocol.weight_tasks import WeightTask
from pdray.sim.audit import Audit
from pdray.sim.clock import Process, Script
from pdray.sim.fabric import Transport
from pdray.sim.matchers import CountingMatchers
from pdray.sim.runner import HashRunner
from pdray.sim.weight_store import NumberedWeights
from pdray.sim.world import World

_IDLE_TURN_SECONDS = 0.5

R = TypeVar("R")


class NodeProcess(Process):
    def __init__(self, world: World, name: str, role: Role) -> None:
        super().__init__(world.clock, name)
        self.id, self.role = NodeId(name, next(world.numbers)), role
        self.status, self.counters, self.cluster_state = Status(), Counters(), ClusterState()
        self.runners = [HashRunner(world.setup.geometry) for _ in range(world.setup.num_dp_ranks)]
        self.steps: list[Step] = []  # all that it has launched
        self.steps_in_flight = 0
        self.released = MEMORY
        self.is_suspect = False  # a fault has touched it, so it may be evicted
        self._world, self._audit = world, Audit(world)
        self._transport = Transport(
            world.fabric,
            self.id,
            self,
            self.runners,
            self.post,
            machine=world.random.choice("ab") if world.setup.transport == "mixed" else "a",
            tcp_only=world.setup.transport == "tcp",
        )
        self._transport.close()
        self._node: Node | None = None
        self._inbox: list[Event] = []
        self._results: deque[StepEnded] = deque()
        self._store = NumberedWeights(world, self)
        self._matchers = CountingMatchers(self, self.post)
        self._term = 0
        self._send_report: Callable[[Report], None] = lambda report: None
        self._device_free_at = 0.0
        self._busy = True
        self._collecting = False
        world.nodes[self.id] = self, self.post
        self.spawn(self._keep_time())

    @property
    def weights(self) -> int | None:
        return self._store.weights

    @property
    def plans(self) -> list[StepPlan]:
        return [plan for step in self.steps for plan in step.plans]

    def stop(self) -> None:
        self.is_suspect = True
        super().stop()

    def report(self) -> Report:
        return Report(self.id, self.role, self.status, self.counters, pid=self.id.incarnation)

    def enlist(self, term: int, send_report: Callable[[Report], None]) -> None:
        if term >= self._term:
            self._term, self._send_report = term, send_report

    def obey(self, cluster_state: ClusterState) -> None:
        if not self._term or cluster_state.serial[0] < self._term:
            return
        # Unlike the actor this passes on stale states too, which the state machine must bear.
        self.cluster_state = max(self.cluster_state, cluster_state, key=lambda cluster_state: cluster_state.serial)
        self.post(cluster_state)
        if self._node is None and cluster_state.resources_of(self.id):
            self._set_memory(memory_at_start(cluster_state), may_fail=False)
            config = self._world.setup.node_config(self.id, self.role)
            self._node = Node(config, self._transport.endpoint, self._world.clock.now, self.released)
            self.after(self._world.random.uniform(0.01, 0.2), self._turn)

    def post(self, event: Event) -> None:
        self._inbox.append(event)
        self._wake()

    def run_weight_task(self, term: int, task: WeightTask[R]) -> R:
        if term < self._term:
            raise WeightUpdateError("the controller was replaced")
        result = task.run(self._store)
        if task.outcome:
            self.post(task.outcome)
        return result

    def _commit(self, version: Version) -> None:
        self._store.commit()
        self.post(WeightsInstalled(version))

    def _set_memory(self, effect: SetMemory, *, may_fail: bool = True) -> MemorySet:
        world, released, error = self._world, effect.released, None
        assert not self.steps_in_flight, "memory moved under a running step"
        assert not (self.released - released) & world.lent, f"{self.id} took the trainer's memory"
        if may_fail and world.short_of.get(self.name) in self.released - released:
            released, error = self.released | (released - {"weights"}), "it found too little memory"
        if effect.drops_weights:
            self._store.drop()
        moved, self.released = self.released ^ released, released
        if "weights" in moved:
            self._store.move(effect.open_update)
        if "kv_cache" in moved:
            self._transport.close() if "kv_cache" in released else self._transport.open()
        for runner in self.runners if moved else ():
            runner.lose_memory() if "kv_cache" in moved else runner.lose_slots()
        return MemorySet(released, effect.drops_weights, self._transport.endpoint, error)

    def _keep_time(self) -> Script:
        while True:
            self._send_report(self.report())
            for _ in range(round(HEARTBEAT_SECONDS / _IDLE_TURN_SECONDS)):
                yield _IDLE_TURN_SECONDS
                self._wake()

    def _wake(self) -> None:
        if not self._busy:
            self._busy = True
            self.after(0.0005, self._turn)

    def _turn(self) -> None:
        assert self._node is not None
        # Some events arrive only after the queues have advanced.
        split = self._world.random.randint(0, len(self._inbox)) if self._world.random.random() < 0.3 else None
        events, self._inbox = self._inbox, []
        batches = iter([events, []] if split is None else [events[:split], events[split:]])

        def take_events() -> list[Event]:
            self._audit.on_events(batch := next(batches))
            return batch

        effects = self._node.turn(take_events, self._world.clock.now)
        self._node.take_notes()
        self._audit.on_effects(effects, self.steps_in_flight)
        previous, self.status, self.counters = self.status, self._node.status(), self._node.counters()
        launched = any(isinstance(effect, Step) for effect in effects)
        self._audit.on_snapshot(self.status, self.counters, self.steps_in_flight + launched)
        if self.status != previous:
            self._send_report(self.report())
        self._perform(effects)
        assert self.counters.load or not self._matchers, "a matcher has no owner"

        if self.steps_in_flight == self._world.setup.steps_in_flight or (self.steps_in_flight and not launched):
            self._collect()
        elif effects or events or self._inbox or self._node.was_cut_short:
            self.after(0.0005, self._turn)
        else:
            self._busy = False

    def _perform(self, effects: list[Effect]) -> None:
        world = self._world
        replies: defaultdict[str, list[NodeReply]] = defaultdict(list)
        for effect in effects:
            match effect:
                case Step():
                    self._launch(effect)
                case _ if isinstance(effect, NodeReply):
                    replies[effect.client].append(effect)
                case Send(to, message):
                    if isinstance(message, Job):
                        self.runners[message.dp_rank].lend(message)
                    peer, post = world.nodes[to]
                    world.network.send(self, peer, partial(post, message))
                case StartMatcher() | DropMatcher():
                    self._matchers.perform(effect)
                case CommitWeights(version):
                    self._store.weights = None
                    self.after(world.setup.step_seconds, partial(self._commit, version))
                case SetMemory():
                    seconds = world.random.choice([0.001, 0.05, 0.5])
                    self.after(seconds, partial(lambda change: self.post(self._set_memory(change)), effect))
                case _:
                    self._transport.perform(effect)
        for name, batch in replies.items():
            client, receive = world.clients[name]
            world.network.send_in_order(self, client, partial(receive, batch))

    def _launch(self, step: Step) -> None:
        world, version = self._world, self.status.version
        assert version is not None and self.weights == world.history.weights[version.epoch], "wrong weights"
        assert version.epoch >= world.history.confirmed_epoch, "a step ran on weights that had been replaced"
        assert not self.released, "a step ran on memory that had been freed"
        for plan in step.plans:
            self._matchers.check(plan)
        self.steps.append(step)
        self.steps_in_flight += 1
        num_drafts = max(plan.kinds.count(RowKind.DRAFT) for plan in step.plans)
        seconds = (world.setup.step_seconds + num_drafts * world.setup.draft_seconds) * world.random.uniform(0.5, 1.5)
        self._device_free_at = max(self._device_free_at, world.clock.now) + seconds
        # A step touches its pages at the last moment, which is the worst for any that were freed too soon.
        world.clock.schedule(self._device_free_at, self, partial(self._run_step, step, seconds))

    def _run_step(self, step: Step, seconds: float) -> None:
        assert self.weights is not None, "a step ran on partial weights"
        results = [runner.run(plan, self.weights) for runner, plan in zip(self.runners, step.plans, strict=True)]
        for runner, plan, result in zip(self.runners, step.plans, results, strict=True):
            self._matchers.accept(plan, result, runner.num_prompt_tokens)
        self._results.append(StepEnded(results, seconds))
        if self._collecting:
            self._collect()

    def _collect(self) -> None:
        """Blocks the loop until the oldest step has ended."""
        self._collecting = not self._results
        if self._results:
            self.steps_in_flight -= 1
            self._inbox.append(self._results.popleft())
            self.after(0, self._turn)
