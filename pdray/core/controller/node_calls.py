"""The controller's calls to the nodes' weight stores."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from pdray.core.controller.context import ControllerContext, RunTask
from pdray.core.controller.membership import Membership
from pdray.core.controller.operation import Steps
from pdray.protocol.cluster import NodeId
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.weight_tasks import WeightTask

TASK_TIMEOUT = 1800.0

R = TypeVar("R")


class NodeCalls:
    def __init__(self, context: ControllerContext, membership: Membership) -> None:
        self._context, self._membership = context, membership
        self._numbers = itertools.count()
        self._replies: dict[int, list[Any] | WeightUpdateError | None] = {}  # of the calls that are awaited

    def on_reply(self, number: int, reply: list[Any] | WeightUpdateError) -> None:
        if number in self._replies:
            self._replies[number] = reply

    def tell(self, nodes: Iterable[NodeId], task: WeightTask[None]) -> None:
        for node in sorted(set(nodes)):
            self._send(node, task)

    def ask(self, nodes: Sequence[NodeId], task: WeightTask[R]) -> Steps[dict[NodeId, list[R]]]:
        """Like `try_each`, but fails if every node is lost."""
        if not (results := (yield from self.try_each(nodes, task))):
            loss = self._membership.loss
            raise WeightUpdateError("; ".join(f"{node.name} was lost: {loss(node)}" for node in nodes))
        return results

    def try_each(self, nodes: Sequence[NodeId], task: WeightTask[R]) -> Steps[dict[NodeId, list[R]]]:
        """Each node's results, by rank. A node that is lost is left out, and one that refuses makes this fail."""
        loss, deadline = self._membership.loss, self._context.now + TASK_TIMEOUT
        numbers = {node: self._send(node, task) for node in nodes if not loss(node)}
        self._replies |= dict.fromkeys(numbers.values())
        while late := [node for node, number in numbers.items() if self._replies[number] is None and not loss(node)]:
            if self._context.now > deadline:
                self._replies[numbers[late[0]]] = WeightUpdateError(f"{late[0].name} took over {TASK_TIMEOUT:g} s")
            yield
        replies = {node: self._replies.pop(number) for node, number in numbers.items()}
        for node, reply in replies.items():
            if isinstance(reply, WeightUpdateError) and not loss(node):
                raise reply
        return {node: reply for node, reply in replies.items() if isinstance(reply, list)}

    def _send(self, node: NodeId, task: WeightTask[Any]) -> int:
        number = next(self._numbers)
        self._context.effects.append(RunTask(number, node, task))
        return number
