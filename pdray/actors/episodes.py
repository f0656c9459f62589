"""The actor that keeps episodes, so that they outlast any gateway and stay off the controller."""

import time

from pdray.core.episode_store import EpisodeStore
from pdray.protocol.episodes import EpisodeSoFar, NewTurn, PackedSegment
from pdray.runtime.episode_api import EpisodeApi


class EpisodeActor(EpisodeApi):
    def __init__(self, ttl: float) -> None:
        self._store = EpisodeStore(ttl)

    async def create(self, episode_id: str, key_digest: bytes) -> None:
        self._store.create(episode_id, key_digest, time.monotonic())

    async def open(self, episode_id: str, key_digest: bytes) -> EpisodeSoFar | None:
        return self._store.open(episode_id, key_digest, time.monotonic())

    async def tokens_through(self, episode_id: str, segment: int, end: int) -> bytes:
        return self._store.tokens_through(episode_id, segment, end, time.monotonic())

    async def record(self, episode_id: str, turns: list[NewTurn]) -> None:
        self._store.record(episode_id, turns, time.monotonic())

    async def segments(self, episode_id: str) -> list[PackedSegment]:
        return self._store.segments(episode_id, time.monotonic())

    async def delete(self, episode_id: str) -> None:
        self._store.delete(episode_id)
