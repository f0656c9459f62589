"""How much work the cluster holds, counted on its decode nodes, which know of every request."""

from typing import NamedTuple

from pdray.client.gateway_engine import GatewayEngine
from pdray.protocol.geometry import PAGE_TOKENS


class ClusterLoad(NamedTuple):
    num_requests: int
    num_running: int
    tokens_held: int  # in whole pages
    tokens_waiting: int

    @property
    def num_waiting(self) -> int:
        return self.num_requests - self.num_running


async def load_of(engine: GatewayEngine) -> ClusterLoad:
    nodes = [node for node in await engine.nodes() if node["role"] == "decode"]
    return ClusterLoad(
        num_requests=sum(node["load"] + node["queues"].get("unsent", 0) for node in nodes),
        num_running=sum(node["queues"].get("running", 0) for node in nodes),
        tokens_held=sum(node["pages_in_use"] for node in nodes) * PAGE_TOKENS,
        tokens_waiting=sum(node["tokens_waiting"] for node in nodes),
    )
