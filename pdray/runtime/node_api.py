"""What clients and peers may ask of a node's actor."""

from typing import Protocol

from pdray.protocol.events import Event
from pdray.protocol.requests import NodeReply


class NodeApi(Protocol):
    async def deliver(self, incarnation: int, sender: str, number: int, messages: list[Event]) -> None:
        """Takes a sender's numbered batch. A call that seemed to fail is made again, so one may come twice."""


class DecodeNodeApi(NodeApi, Protocol):
    async def attach(self, client: str, cursor: int) -> int:
        """Opens an outbox that counts from `cursor`, unless one is open. Returns the node's incarnation."""

    async def poll(self, client: str, cursor: int) -> tuple[int, list[NodeReply]] | None:
        """The next cursor, and the replies from this one on.

        None means that the node holds nothing of the client's: it has restarted, or the client's lease ran out.
        """
