"""Keeps every episode's turns, joined into segments."""

import hmac
from collections import OrderedDict
from dataclasses import dataclass, field

from pdray.protocol.episodes import EpisodeSoFar, NewTurn, PackedSegment, PastReply
from pdray.protocol.errors import EpisodeNotFoundError, InvalidRequestError, QueueFullError, quote

MAX_EPISODES = 1 << 17
MAX_TURNS = 1 << 12  # of one episode
MAX_EPISODE_TOKENS = 1 << 22  # in all of its segments
MAX_STORED_TOKENS = 1 << 28

_TOKEN_BYTES = 4
_TURN_TOKENS = 256  # what a turn's record weighs beside its tokens


@dataclass
class _Episode:
    key_digest: bytes
    used_at: float
    segments: list[PackedSegment] = field(default_factory=list)
    replies: list[PastReply] = field(default_factory=list)
    num_turns: int = 0
    num_tokens: int = 0

    @property
    def weight(self) -> int:
        return self.num_tokens + _TURN_TOKENS * self.num_turns


class EpisodeStore:
    """An episode is whole or gone: a turn that does not fit is refused, and nothing is evicted to make room."""

    def __init__(self, ttl: float) -> None:
        self._ttl = ttl
        self._episodes: OrderedDict[str, _Episode] = OrderedDict()  # the longest unused first
        self._weight = 0

    def create(self, episode_id: str, key_digest: bytes, now: float) -> None:
        self.expire(now)
        if len(self._episodes) >= MAX_EPISODES:
            raise _full(f"{MAX_EPISODES:,} episodes")
        self._episodes[episode_id] = _Episode(key_digest, now)

    def open(self, episode_id: str, key_digest: bytes, now: float) -> EpisodeSoFar | None:
        """None if the key is not the episode's, and that does not count as a use."""
        if episode_id in self._episodes and not hmac.compare_digest(self._episodes[episode_id].key_digest, key_digest):
            return None
        episode = self._use(episode_id, now)
        return EpisodeSoFar(
            episode.replies.copy(), MAX_TURNS - episode.num_turns, MAX_EPISODE_TOKENS - episode.num_tokens
        )

    def tokens_through(self, episode_id: str, segment: int, end: int, now: float) -> bytes:
        return bytes(self._use(episode_id, now).segments[segment].tokens[: end * _TOKEN_BYTES])

    def record(self, episode_id: str, turns: list[NewTurn], now: float) -> None:
        """All or none. A turn goes on with a segment only if its prompt begins with all of that segment's tokens."""
        episode = self._use(episode_id, now)
        places: list[int | None] = []
        for new in turns:
            index = _continued(episode.segments, new)
            places.append(None if index in places else index)
        known = sum(len(episode.segments[index].tokens) for index in places if index is not None)
        added = (sum(len(new.tokens) for new in turns) - known) // _TOKEN_BYTES
        if episode.num_turns + len(turns) > MAX_TURNS or episode.num_tokens + added > MAX_EPISODE_TOKENS:
            raise too_long()
        if self._weight + added + _TURN_TOKENS * len(turns) > MAX_STORED_TOKENS:
            raise _full(f"{MAX_STORED_TOKENS:,} tokens of episodes")

        self._weight += added + _TURN_TOKENS * len(turns)
        episode.num_turns += len(turns)
        episode.num_tokens += added
        for new, index in zip(turns, places, strict=True):
            if index is None:
                index = len(episode.segments)
                episode.segments.append(PackedSegment())
            segment = episode.segments[index]
            segment.tokens += new.tokens[len(segment.tokens) :]
            segment.logprobs.append(new.logprobs)
            segment.turns.append(new.turn)
            if new.reply:
                episode.replies.append(PastReply(new.reply, index, new.turn.end, new.node))

    def segments(self, episode_id: str, now: float) -> list[PackedSegment]:
        """Copies, which later turns leave as they are."""
        segments = self._use(episode_id, now).segments
        return [PackedSegment(each.tokens.copy(), each.logprobs.copy(), each.turns.copy()) for each in segments]

    def delete(self, episode_id: str) -> None:
        if episode := self._episodes.pop(episode_id, None):
            self._weight -= episode.weight

    def expire(self, now: float) -> None:
        while (oldest := next(iter(self._episodes), None)) and now - self._episodes[oldest].used_at > self._ttl:
            self.delete(oldest)

    def _use(self, episode_id: str, now: float) -> _Episode:
        self.expire(now)
        if (episode := self._episodes.get(episode_id)) is None:
            raise EpisodeNotFoundError(
                f"there is no episode {quote(episode_id)}: it was deleted, unused for {self._ttl:g} s (episode_ttl), "
                "lost with the process that kept it, or never created"
            )
        episode.used_at = now
        self._episodes.move_to_end(episode_id)
        return episode


def too_long() -> InvalidRequestError:
    limits = f"{MAX_TURNS:,} replies and {MAX_EPISODE_TOKENS:,} tokens"
    return InvalidRequestError(f"this call would take the episode past its limits of {limits}; begin another")


def _continued(segments: list[PackedSegment], new: NewTurn) -> int | None:
    prompt = new.tokens[: new.turn.start * _TOKEN_BYTES]
    fitting = [index for index, segment in enumerate(segments) if prompt.startswith(segment.tokens)]
    return max(fitting, key=lambda index: (len(segments[index].tokens), index), default=None)


def _full(limit: str) -> QueueFullError:
    return QueueFullError(f"the engine holds {limit}, which is the limit; delete those that the trainer has fetched")
