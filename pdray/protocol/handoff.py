"""The messages between a decode node and a prefill node."""

from typing import NamedTuple

from msgspec import Struct

from pdray.protocol.cluster import Endpoint, NodeId
from pdray.protocol.plan import ScoreRun
from pdray.protocol.requests import Span


class Attempt(NamedTuple):
    """One try at one handoff, between two incarnations."""

    decode: NodeId
    prefill: NodeId
    number: int


class Job(Struct, frozen=True):
    """Compute KV for `token_ids`, and write its last `len(pages)` pages into `pages` at `endpoint`."""

    attempt: Attempt
    settled_below: int  # the decode node is done with every attempt numbered lower
    token_ids: list[int]
    cache_salt: str
    pages: list[int]
    endpoint: Endpoint
    scoring: ScoreRun | None = None
    dp_rank: int = 0  # whose pages those are
    state: int | None = None  # where to write the recurrent state that has taken in all of the tokens
    num_output_tokens: int = 0  # the last of the tokens, which the other samples of its prompt do not have
    priority: int = 0


class Cancel(Struct, frozen=True):
    attempt: Attempt


class Settled(Struct, frozen=True):
    """No write for this attempt is under way, and none will start."""

    attempt: Attempt
    done: bool
    spans: list[Span] = []
    num_cached_tokens: int = 0
    scores: list[bytes] = []


class Stalled(Struct, frozen=True):
    """A write will not end. Only the receiver can stop it, so this asks for a fence and settles nothing."""

    attempt: Attempt


PeerMessage = Job | Cancel | Settled | Stalled
