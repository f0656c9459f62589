"""Turns what a client receives into readings and log lines."""

import logging
from collections.abc import Hashable
from typing import Generic, TypeVar

from pdray.metrics import catalogue
from pdray.metrics.catalogue import NO_NODE
from pdray.metrics.tally import Tally
from pdray.protocol.cluster import NodeId
from pdray.protocol.errors import quote
from pdray.protocol.results import Result

logger = logging.getLogger(__name__)

T = TypeVar("T", bound=Hashable)

_DEPARTURES = {
    "refused": (catalogue.RETRIES, logging.DEBUG, "refused"),
    "lost": (catalogue.FAILOVERS, logging.WARNING, "the node was lost"),
    "busy": (catalogue.MOVES, logging.DEBUG, "moved"),
}


class RequestRecorder(Generic[T]):
    """A sample's figures go to the node that it was last sent to."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._node_of: dict[T, str] = {}

    def on_move(self, sample: T, rid: str, to: NodeId, previous: NodeId | None, cause: str) -> None:
        self._node_of[sample] = to.name
        if previous:
            metric, level, words = _DEPARTURES[cause]
            self._tally.add(metric, node=previous.name)
            _log(level, previous.name, rid, f"{words}; it goes on at {to.name}")

    def on_piece(self, sample: T, piece: Result) -> None:
        tally, node = self._tally, self._node_of.get(sample, NO_NODE)
        tally.add(catalogue.GENERATED_TOKENS, len(piece.token_ids), node=node)
        if piece.finish_reason:
            tally.add(catalogue.PROMPT_TOKENS, piece.prompt_tokens, node=node)
            tally.add(catalogue.CACHED_TOKENS, piece.cached_tokens, node=node)
            tally.observe(catalogue.REQUEST_TIME, piece.e2e_latency, node=node)
            if piece.weight_versions:
                tally.observe(catalogue.VERSIONS, len(piece.weight_versions), node=node)

    def on_end(self, sample: T, rid: str, outcome: str) -> None:
        node = self._node_of.pop(sample, NO_NODE)
        self._tally.add(catalogue.REQUESTS, node=node, label=outcome)
        _log(logging.DEBUG, node, rid, f"ended: {outcome}")


def _log(level: int, node: str, rid: str, what: str) -> None:
    if logger.isEnabledFor(level):
        logger.log(level, "node=%s rid=%s: %s", node, quote(rid), what)
