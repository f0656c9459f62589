"""Which node gets a prompt."""

from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pdray.protocol.cluster import NodeId

_BLOCK_TOKENS = 64
_RECENT_PROMPTS = 16


@dataclass
class PrefixRouter:
    """Picks the least loaded node, with a discount for the share of the prompt that it was sent before."""

    affinity: float  # the load that a fully known prompt outweighs
    max_blocks: int = 1 << 16
    _sent_to: OrderedDict[int, NodeId] = field(default_factory=OrderedDict)
    _recent: deque[tuple[Sequence[int], list[int]]] = field(default_factory=lambda: deque(maxlen=_RECENT_PROMPTS))

    def choose(
        self,
        token_ids: Sequence[int],
        loads: Mapping[NodeId, int],
        *,
        all_are_full: bool = False,
        holder: NodeId | None = None,
    ) -> NodeId:
        """A prompt too short for a block follows its equals only if it must wait anyway: they show how long it is.

        A `holder` is known to have more of the prompt than any other node.
        """
        if len(loads) == 1:
            return next(iter(loads))
        blocks = self._blocks_of(token_ids)
        if not (blocks or holder):
            whole = hash(tuple(token_ids))
            home = self._sent_to.get(whole) if all_are_full else None
            chosen = min(loads, key=lambda node: loads[node] - self.affinity * (node == home))
            self._remember([whole], chosen)
            return chosen
        known = {self._sent_to.get(block): (depth + 1) / len(blocks) for depth, block in enumerate(blocks)}
        known = {holder: 1.0} if holder else known
        chosen = min(loads, key=lambda node: loads[node] - self.affinity * known.get(node, 0))
        self._remember(blocks, chosen)
        return chosen

    def remember(self, prompt: Sequence[int], node: NodeId) -> None:
        """The prompt has gone there by another's choice."""
        self._remember(self._blocks_of(prompt), node)

    def learn(self, prompt: Sequence[int], output: Sequence[int], node: NodeId) -> None:
        """The node has come to hold the output's blocks by generating them."""
        if len(rest := [*prompt[len(prompt) - len(prompt) % _BLOCK_TOKENS :], *output]) >= _BLOCK_TOKENS:
            blocks = self._blocks_of(prompt)
            self._remember(_block_hashes(rest, after=blocks[-1] if blocks else 0), node)

    def _blocks_of(self, prompt: Sequence[int]) -> list[int]:
        """A prompt's samples share one list, which is hashed once."""
        for known, blocks in self._recent:
            if known is prompt:
                return blocks
        self._recent.appendleft((prompt, _block_hashes(prompt)))
        return self._recent[0][1]

    def _remember(self, blocks: list[int], node: NodeId) -> None:
        for block in blocks:
            self._sent_to[block] = node
            self._sent_to.move_to_end(block)
        while len(self._sent_to) > self.max_blocks:
            self._sent_to.popitem(last=False)


class RankOffer(NamedTuple):
    """What one data-parallel rank offers a sequence."""

    load: int
    known: float  # the share of the sequence's full pages that the rank has, or is about to have
    has_room: bool


def choose_rank(offers: Sequence[RankOffer], *, decodes: bool, hint: int | None = None) -> int:
    """Weighs load against a known prefix as the routers do. A prefill is far more load than a decode."""
    affinity, hinted = 16 if decodes else 2, None if hint is None else hint % len(offers)

    def cost(rank: int) -> tuple[bool, bool, float]:
        return not offers[rank].has_room, rank != hinted, offers[rank].load - affinity * offers[rank].known

    return min(range(len(offers)), key=cost)


def _block_hashes(token_ids: Sequence[int], after: int = 0) -> list[int]:
    hashes = [after]
    for end in range(_BLOCK_TOKENS, len(token_ids) + 1, _BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], *token_ids[end - _BLOCK_TOKENS : end])))
    return hashes[1:]
