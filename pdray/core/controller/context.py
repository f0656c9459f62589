"""What the parts of the controller share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Concatenate, NamedTuple, ParamSpec

from msgspec.structs import replace

from pdray.protocol.cluster import ClusterState, NodeId
from pdray.protocol.weight_tasks import WeightTask

P = ParamSpec("P")


class Kill(NamedTuple):
    node: NodeId
    reason: str


class RunTask(NamedTuple):
    """The driver passes the node's answer to `Controller.on_reply`, under this number."""

    number: int
    node: NodeId
    task: WeightTask[Any]


class UpdateEnded(NamedTuple):
    committed: bool
    seconds: dict[str, float]  # by phase


ControllerEffect = Kill | RunTask | UpdateEnded


def _taking_fields_of(
    _: Callable[P, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate["ControllerContext", P], None]]:
    """Has mypy check a method's keywords against a record's fields."""
    return lambda method: method


@dataclass
class ControllerContext:
    term: int  # higher than that of every earlier controller
    state: ClusterState
    now: float = 0.0
    effects: list[ControllerEffect] = field(default_factory=list)
    _num_ids: int = 0

    def new_id(self) -> str:
        """One that no controller of this engine has given out."""
        self._num_ids += 1
        return f"{self.term:x}-{self._num_ids}"

    @_taking_fields_of(ClusterState)
    def publish(self, **changes: object) -> None:
        """Makes the next cluster state. The driver stores it, and then sends it to the nodes."""
        self.state = replace(self.state, **changes, serial=(self.term, self.state.serial[1] + 1))
