"""The controller's state machine: reports, replies and calls go in, and a cluster state and effects come out."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, TypeVar

from pdray.core.controller.broadcast import BroadcastRounds
from pdray.core.controller.context import ControllerContext, ControllerEffect, Kill
from pdray.core.controller.coordinator import Coordinator
from pdray.core.controller.holders import Holders
from pdray.core.controller.joining import Joining
from pdray.core.controller.joint_calls import JointCalls
from pdray.core.controller.leases import LEASE_SECONDS
from pdray.core.controller.membership import Membership, NodeRecord
from pdray.core.controller.node_calls import NodeCalls
from pdray.core.controller.operation import Operation, Steps
from pdray.core.controller.transaction import Transaction
from pdray.protocol.aborts import ON_REQUEST, AbortInquiry, AbortNews
from pdray.protocol.adapter import BaseSums
from pdray.protocol.cluster import (
    DRAIN_TIMEOUT,
    HEARTBEAT_SECONDS,
    PAUSE_MODES,
    ClusterState,
    NodeResources,
    PauseMode,
    Report,
    Role,
    View,
)
from pdray.protocol.errors import EngineUnavailableError, WeightUpdateError
from pdray.protocol.sleep import Dropping, Tags
from pdray.protocol.updates import Bucket, Commit, Grant, GrantId, JointCall, Writer, Written
from pdray.protocol.weight_layout import Window
from pdray.protocol.weight_tasks import WeightStore, task

T = TypeVar("T")


class Controller:
    """A driver, real or simulated, hands each call to `start`, and calls `advance` whenever anything has happened."""

    def __init__(
        self,
        roles: Mapping[str, Role],
        state: ClusterState,
        tensors: Mapping[str, Window],
        *,
        term: int,
        node_timeout: float,
    ) -> None:
        """`roles` names the nodes that can be asked for their state. `state` stands if none has a later one."""
        self.term, self.recovered = term, False
        self._context = context = ControllerContext(term, state)
        self.membership = Membership(context, roles, node_timeout)
        self.holders = Holders(context, self.membership)
        self._calls = NodeCalls(context, self.membership)
        joining = Joining(context, self.membership, self.holders, self._calls)
        self._coordinator = Coordinator(context, self.membership, self.holders, joining)
        self.transaction = Transaction(context, self.membership, self._coordinator, self._calls, tensors)
        self._broadcasts = BroadcastRounds(context, self.transaction)
        self.joint_calls = JointCalls(context, self.transaction)
        self._recalled: set[str] = set()
        self._operations: list[Operation[Any]] = []

    @property
    def state(self) -> ClusterState:
        return self._context.state

    # Events

    def recall(self, name: str, state: ClusterState) -> None:
        """Takes the state that a node had when it first heard from this controller."""
        self._recalled.add(name)
        if not self.recovered and state.serial > self.state.serial:
            self._context.state = state

    def on_report(self, report: Report) -> None:
        self.membership.on_report(report)

    def on_gone(self, name: str) -> None:
        if record := self.membership.records.get(name):
            record.gone = True

    def on_reply(self, number: int, reply: list[Any] | WeightUpdateError) -> None:
        self._calls.on_reply(number, reply)

    def start(self, call: Steps[T]) -> Operation[T]:
        self._operations.append(operation := Operation(call))
        return operation

    def advance(self, elapsed: float) -> list[ControllerEffect]:
        context = self._context
        # If the controller itself was stopped or starved, that says nothing about nodes or writers.
        context.now += min(elapsed, 1.0)
        if self.recovered or self._recover():
            self.holders.review()
            self.transaction.revoke_lapsed()
            while self._step_all():
                pass
            context.effects += [Kill(each.id, self.problem(each) or "") for each in self.membership.take_victims()]
        effects, context.effects = context.effects, []
        return effects

    # What it knows

    def view(self, loads: dict[str, int]) -> View:
        state, records = self.state, self.membership.records
        problems = {name: problem for name, record in records.items() if (problem := self.problem(record))}
        decode_nodes = tuple(
            each.id for each in state.members if each.role == "decode" and each.id.name not in problems
        )
        if self.transaction.leases.is_stalled:
            problems["update"] = f"its trainer has sent no tensor for over {LEASE_SECONDS:g} s"
        return View(
            decode_nodes=decode_nodes,
            leaving=state.leaving,
            loads=loads,
            version=state.version,
            model_path=state.model_path,
            gate=state.gate,
            asleep=state.asleep,
            weights_dropped=state.weights_dropped,
            last_abort=self._coordinator.aborts.last,
            healthy=state.launched and bool(decode_nodes),
            problems=tuple(f"{name}: {problem}" for name, problem in problems.items()),
        )

    def problem(self, record: NodeRecord) -> str | None:
        if problem := self.membership.fault(record) or record.join_error:
            return problem
        if record.status.state == "joining" and self.state.version.epoch and not self.state.members:
            return "no node holds the committed weights; send a full update"
        if record.status.state not in ("serving", "draining"):
            return record.status.state
        return "evicted, and being replaced" if self.state.is_evicted(record.id) else None

    # Calls

    def pause(self, mode: PauseMode, drain_timeout: float) -> Steps[None]:
        yield from self._coordinator.pause(mode, drain_timeout).wait()

    def resume(self, owners: Collection[str]) -> Steps[None]:
        for owner in owners:
            self._broadcasts.forget(owner)
        yield from self.transaction.resume(owners)

    def sleep(self, tags: Tags, dropping: Dropping, mode: PauseMode) -> Steps[None]:
        yield from self.transaction.between_writes(partial(self._coordinator.sleep, tags, dropping, mode))

    def wake(self, tags: Tags) -> Steps[None]:
        yield from self.transaction.between_writes(partial(self._coordinator.wake, tags))

    def abort(self, rid: str | None) -> Steps[None]:
        """For the samples that clients hold. It waits for no other operation, since a drain may be waiting for it."""
        self._coordinator.aborts.add(rid, ON_REQUEST)
        yield from ()

    def read_aborts(self, inquiry: AbortInquiry) -> Steps[AbortNews]:
        yield from ()
        return self._coordinator.aborts.read(inquiry)

    def flush_cache(self, retract: bool = False) -> Steps[None]:
        yield from self._coordinator.flush_cache(retract).wait()

    def rename(self, weight_version: str, owner: str | None = None) -> Steps[None]:
        """Names the update that `owner` is sending, or else the weights that are served."""
        if owner is None or not self._broadcasts.name_pending(owner, weight_version):
            yield from self._coordinator.rename(weight_version).wait()

    def begin_update(self, owner: str) -> Steps[None]:
        yield from self._broadcasts.begin(owner)

    def read_checkpoint(self, bucket: Bucket, folder: str) -> Steps[None]:
        yield from self.transaction.read_checkpoint(bucket, folder)

    def open_write(self, bucket: Bucket, writer: Writer) -> Steps[Grant]:
        if bucket.joint:
            return (yield from self.joint_calls.open_write(bucket.joint, bucket.commit, writer))
        return (yield from (self._broadcasts if bucket.is_broadcast else self.transaction).open_write(bucket, writer))

    def compare_base(self, grant: GrantId, joint: JointCall | None, sums: BaseSums) -> Steps[list[str]]:
        if joint:
            return (yield from self.joint_calls.compare_base(joint, grant, sums))
        return (yield from self.transaction.compare_base(grant, sums))

    def renew_write(self, grant: GrantId, num_sent: int) -> None:
        self.transaction.leases.renew(grant, num_sent)

    def finish_write(self, bucket: Bucket, grant: GrantId, written: Written) -> Steps[None]:
        if bucket.joint:
            yield from self.joint_calls.finish_write(bucket.joint, bucket.commit, grant, written)
        elif bucket.is_broadcast:
            yield from self._broadcasts.finish_write(bucket, grant, written)
        else:
            yield from self.transaction.finish_write(bucket, grant, written)

    def abandon_write(self, owner: str, grant: GrantId, unfinished: list[str], lost_trainer: str | None) -> Steps[None]:
        self.transaction.abandon_write(owner, grant, unfinished, lost_trainer)
        yield from ()

    def commit_update(self, owners: list[str], commit: Commit) -> Steps[None]:
        yield from self.transaction.commit(next(filter(self.transaction.owned_by, owners), owners[0]), commit)

    def discard_update(self, owner: str) -> Steps[None]:
        self.transaction.discard(owner)
        self._broadcasts.forget(owner)
        yield from ()

    def checksums(self) -> Steps[dict[str, str]]:
        sums: dict[str, str] = {}

        def collect() -> Steps[None]:
            if self.state.weights_dropped:
                raise EngineUnavailableError("the weights have been dropped; send a full update")
            if nodes := [record.id for record in self.holders.sound()]:
                for node, ranks in (yield from self._calls.ask(nodes, task(WeightStore.checksum))).items():
                    sums[node.name] = f"{sum(int(rank, 16) for rank in ranks) % 2**64:016x}"

        yield from self._coordinator.between_commits(collect()).wait()
        return sums

    def resize(self, resources: dict[str, NodeResources]) -> Steps[None]:
        yield from self._coordinator.resize(resources).wait()

    def drain_nodes(self, resources: dict[str, NodeResources], leaving: frozenset[str]) -> Steps[None]:
        """Returns when those nodes may be killed. A request that is still on one then goes on elsewhere."""
        yield from self._coordinator.resize(resources, leaving).wait()
        context, records = self._context, self.membership.records
        known_at = context.now + HEARTBEAT_SECONDS  # by then, clients send them no more

        def is_drained(record: NodeRecord) -> bool:
            is_idle = record.heard_at >= known_at and not record.load
            return is_idle or self.state.gate in PAUSE_MODES or self.membership.loss(record.id) is not None

        while context.now < known_at + DRAIN_TIMEOUT and not all(
            is_drained(records[name]) for name in leaving & records.keys()
        ):
            yield
        if not self.state.weights_dropped and all(record.id.name in leaving for record in self.holders.sound()):
            yield from self.resize(resources)
            raise EngineUnavailableError("the nodes that would leave are the only ones that hold the weights")

    def _recover(self) -> bool:
        """Carries on from the latest state that any node has, once all have answered or proved silent."""
        membership = self.membership
        is_heard = all(name in self._recalled or record.gone for name, record in membership.records.items())
        if is_heard or (self.state.launched and self._context.now > membership.timeout):
            self.recovered = True
            membership.adopt()
            self._context.publish()
            self._coordinator.recover()
        return self.recovered

    def _step_all(self) -> bool:
        """Returns whether anything happened that another operation may be waiting for."""
        before = len(self._operations), self._coordinator.num_enqueued
        self._operations = [operation for operation in self._operations if not operation.step()]
        return self._coordinator.advance() or before != (len(self._operations), self._coordinator.num_enqueued)
