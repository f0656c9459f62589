"""An agent's episode: what is kept of each of its calls, and what a trainer gets."""

import hashlib
from dataclasses import dataclass, field

from msgspec import Struct

from pdray.protocol.results import KVVersions, VersionSpan

KEY_PREFIX = "pdray-episode-"


@dataclass(frozen=True)
class Episode:
    """Give the agent `base_url` and `api_key`, and keep `id`."""

    id: str
    base_url: str
    api_key: str = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One reply, which is tokens `start` up to `end` of its segment. All that comes before was its prompt."""

    rid: str
    start: int
    end: int
    finish_reason: str
    cached_tokens: int
    weight_versions: list[VersionSpan]  # as in its `Result`, so they count from `start`
    kv_versions: list[KVVersions]
    temperature: float
    is_truncated: bool  # by top-k, top-p or min-p, before which its logprobs were taken
    is_adjusted: bool  # by a grammar, penalties, biases or a least length, after which they were


@dataclass(frozen=True, kw_only=True)
class Segment:
    """One sequence that the model saw. Each of the first three lists has an entry for each token."""

    token_ids: list[int]
    mask: list[int]  # 1 where a turn of this segment sampled the token
    logprobs: list[float]  # 0 where the mask is
    weight_versions: list[VersionSpan]  # of the sampled tokens
    turns: list[Turn]


@dataclass(frozen=True)
class Trajectory:
    id: str
    segments: list[Segment]


class ReplyText(Struct, frozen=True):
    """What a later call is compared with, to find the reply that it goes on from."""

    prompt_chars: int
    prompt_digest: bytes
    text: str  # of all its tokens, but for an end token
    has_end_token: bool
    message_digest: bytes = b""  # of a chat's reply, as the agent got it
    calls_start: int | None = None  # if it has calls: where its answer begins in the text
    has_reasoning: bool = False  # which may be empty


class NewTurn(Struct, frozen=True):
    turn: Turn
    tokens: bytes  # of the prompt and the reply, as uint32
    logprobs: bytes  # of the reply, as float32
    reply: ReplyText | None  # None if the prompt was not text
    node: str = ""  # which has its KV


class PastReply(Struct, frozen=True):
    reply: ReplyText
    segment: int
    end: int
    node: str


class EpisodeSoFar(Struct, frozen=True):
    """What a gateway needs for a new call."""

    replies: list[PastReply]
    turns_left: int
    tokens_left: int


class PackedSegment(Struct):
    tokens: bytearray = bytearray()
    logprobs: list[bytes] = []  # for each turn
    turns: list[Turn] = []


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
