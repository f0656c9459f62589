"""The slow work on weights that the controller has a node's ranks do, beside their steps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Protocol, TypeVar

from pdray.protocol.adapter import AdapterShare, BaseSums
from pdray.protocol.cluster import Endpoint
from pdray.protocol.digest import RankDigest
from pdray.protocol.events import Staged, WeightsInstalled
from pdray.protocol.updates import GrantId, Writer

P = ParamSpec("P")
R = TypeVar("R")


class CheckpointContent(NamedTuple):
    names: list[str]
    digest: RankDigest
    is_adapter: bool = False


class WeightStore(Protocol):
    """One rank's weights, and the buffer in which the next are staged.

    The buffer belongs to one update at a time. A task for any other is refused, so a late one does no harm.
    """

    def load_checkpoint(self) -> RankDigest:
        """Reads the launch checkpoint straight into place."""

    def confirm_load(self) -> None:
        """What it read is what the engine was launched with. Only the node's loop has to hear of that."""

    def open(self, update_id: str) -> None:
        """Gives this update an empty buffer. One that an earlier writer may still reach is never used again."""

    def reopen(self, update_id: str) -> None:
        """Like `open`, for the update that has the buffer already."""

    def read_checkpoint(self, update_id: str, folder: str) -> CheckpointContent: ...

    def admit(self, grant: GrantId, writer: Writer) -> Endpoint:
        """Opens the buffer to a writer, until it is accepted or dismissed."""

    def accept(self, grant: GrantId, names: list[str], tied_head: bytes | None) -> None:
        """That writer has finished, and these tensors are now whole. Checks them."""

    def dismiss(self, grant: GrantId, unfinished: list[str]) -> None:
        """That writer has given up. Unless it names this rank's agent, all that it wrote here has landed."""

    def relay(self, update_id: str, names: list[str], ranks: list[Endpoint]) -> None:
        """Writes this rank's part of these staged tensors to the ranks of another node."""

    def unfinished_relays(self) -> list[str]:
        """The agents in which bytes that this rank relayed may yet land."""

    def dismiss_relays(self, writers: list[Writer], unfinished: list[str]) -> None:
        """Like `dismiss`, for every grant of these writers'."""

    def base_sums(self) -> BaseSums:
        """This rank's terms, for the committed weights without their adapter."""

    def stage_adapter(self, update_id: str, shares: list[AdapterShare]) -> None:
        """Fetches the adapter that is to replace the last one. With no shares, it changes nothing in the base."""

    def seal(self, update_id: str) -> None:
        """Confirms that the buffer still holds this update, checks any tied head, and merges any adapter into it."""

    def send_base_to(self, ranks: list[Endpoint]) -> list[str]:
        """Like `send_to`, for the base of the tensors that the adapter has changed. Returns their names."""

    def keep_base(self, grant: GrantId, names: list[str]) -> None:
        """Takes those out of the buffer, to keep with the weights that follow them."""

    def send_to(self, ranks: list[Endpoint]) -> None:
        """Writes this rank's part of the committed weights to the ranks of another node."""

    def install_from_peer(self, grant: GrantId) -> None: ...

    def checksum(self) -> str:
        """In hex. A node's checksum is the sum of its ranks', modulo 2**64."""


@dataclass(frozen=True)
class WeightTask(Generic[R]):
    """A call of one of those methods, on every rank of a node."""

    method: Callable[..., R]
    arguments: tuple[Any, ...]
    outcome: Staged | WeightsInstalled | None = None  # what the node's loop is told once every rank has done it

    def then(self, outcome: Staged | WeightsInstalled) -> "WeightTask[R]":
        return replace(self, outcome=outcome)

    def run(self, store: WeightStore) -> R:
        result: R = getattr(store, self.method.__name__)(*self.arguments)
        return result


def task(
    method: Callable[Concatenate[WeightStore, P], R], /, *arguments: P.args, **keywords: P.kwargs
) -> WeightTask[R]:
    assert not keywords
    return WeightTask(method, arguments)
