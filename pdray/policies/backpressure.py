"""How much may wait at a decode node, and how a client that waits for room finds it."""

from collections.abc import Iterable
from dataclasses import dataclass

from pdray.protocol.events import Event
from pdray.protocol.handoff import Job
from pdray.protocol.requests import Submit

UNSENT_LEASE_SECONDS = 12.0  # for which a node believes a client's count of the samples that wait for room

_BATCH_TOKENS = 1 << 17
_MESSAGE_TOKENS = 128  # stands for what any message costs
_BYTES_PER_TOKEN = 256  # of packed biases or a grammar, which are only copied


def queue_share(limit: int, *, rank: int, num_nodes: int) -> int:
    """The shares add up to the cluster's limit, so no request needs to ask the controller."""
    return limit // num_nodes + (rank < limit % num_nodes)


def is_unsent_count_due(*, count: int, told: int, seconds_ago: float) -> bool:
    """Whoever waits for an idle engine needs to hear of zero at once. Other changes are gathered, to save calls."""
    if not (count and told):
        return count != told
    return seconds_ago >= (UNSENT_LEASE_SECONDS / 6 if count == told else 0.1)


def batch_length(messages: Iterable[Event]) -> int:
    """How many go to a node in one call. Packing and unpacking hold the GIL, and a turn takes in all that has come."""
    count = cost = 0
    last_prompt = last_biases = last_lark = None
    for message in messages:
        if cost >= _BATCH_TOKENS:
            break
        count, cost = count + 1, cost + _MESSAGE_TOKENS
        if isinstance(message, Submit):
            prompt, biases = message.request.prompt, message.request.sampling.logit_bias
            cost += len(message.resumed) + (0 if prompt is last_prompt else len(prompt))  # pickle sends a list once
            cost += 0 if biases is last_biases else len(biases) // _BYTES_PER_TOKEN
            lark = grammar.text if (grammar := message.request.sampling.grammar) else ""
            cost += 0 if lark is last_lark else len(lark) // _BYTES_PER_TOKEN
            last_prompt, last_biases, last_lark = prompt, biases, lark
        elif isinstance(message, Job):
            cost += len(message.token_ids)
    return count


@dataclass
class SendWindow:
    """How many requests one client keeps at one node. A refusal shrinks it to fit; quiet ticks widen it again."""

    size: int = 512
    _growth: int = 512

    def on_refusal(self, outstanding: int) -> None:
        self.size, self._growth = outstanding, 1

    def on_tick(self, outstanding: int) -> None:
        if outstanding >= self.size:
            self.size += self._growth
            self._growth = min(2 * self._growth, 4096)
