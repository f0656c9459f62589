"""Calls to the actor that keeps an engine's episodes."""

import asyncio
import secrets
from typing import ParamSpec, TypeVar

import numpy as np
from ray.exceptions import RayError, RayTaskError

from pdray.client.threads import in_thread
from pdray.protocol.deployment import EPISODES, Deployment
from pdray.protocol.episodes import KEY_PREFIX, Episode, PackedSegment, Segment, Trajectory, key_digest
from pdray.protocol.errors import EngineUnavailableError, InvalidRequestError, PdrayError
from pdray.protocol.results import VersionSpan
from pdray.protocol.values import short_text
from pdray.runtime.episode_api import EpisodeApi
from pdray.runtime.remote import Method, Remote

_PATIENCE = 60.0

P = ParamSpec("P")
R = TypeVar("R")


class EpisodeClient:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._remote: Remote[EpisodeApi] | None = None

    async def create(self, url: str | None = None) -> Episode:
        """`url` is the engine's, if the caller knows it by another."""
        episode_id, key = secrets.token_hex(16), KEY_PREFIX + secrets.token_urlsafe(24)
        await self.call(EpisodeApi.create, episode_id, key_digest(key))
        return Episode(episode_id, f"{url or self._deployment.url}/episodes/{episode_id}/v1", key)

    async def trajectory(self, episode: Episode | str) -> Trajectory:
        packed = await self.call(EpisodeApi.segments, episode_id := _id_of(episode))
        return Trajectory(episode_id, await in_thread(lambda: [_unpacked(segment) for segment in packed]))

    async def delete(self, episode: Episode | str) -> None:
        await self.call(EpisodeApi.delete, _id_of(episode))

    async def call(self, method: Method[EpisodeApi, P, R], /, *arguments: P.args, **keywords: P.kwargs) -> R:
        """It is never repeated, so no turn is recorded twice."""
        if self._deployment.url is None:
            raise InvalidRequestError("an episode is served over HTTP; launch the engine with a port (0 picks one)")
        self._remote = self._remote or await in_thread(Remote[EpisodeApi].find, self._deployment.name, EPISODES)
        try:
            return await asyncio.wait_for(self._remote.call(method, *arguments, **keywords), _PATIENCE)
        except RayTaskError as error:
            if isinstance(error.cause, PdrayError):
                raise error.cause from None
            raise
        except (RayError, TimeoutError):
            raise EngineUnavailableError("the process that keeps episodes does not answer") from None


def _id_of(episode: Episode | str) -> str:
    return episode.id if isinstance(episode, Episode) else short_text("the episode's id", episode)


def _unpacked(packed: PackedSegment) -> Segment:
    token_ids = np.frombuffer(packed.tokens, np.uint32)
    mask, logprobs, versions = np.zeros(len(token_ids), np.int8), np.zeros(len(token_ids), np.float32), []
    for turn, own_logprobs in zip(packed.turns, packed.logprobs, strict=True):
        mask[turn.start : turn.end], logprobs[turn.start : turn.end] = 1, np.frombuffer(own_logprobs, np.float32)
        versions += [
            VersionSpan(name, turn.start + start, turn.start + end) for name, start, end in turn.weight_versions
        ]
    return Segment(
        token_ids=token_ids.tolist(),
        mask=mask.tolist(),
        logprobs=logprobs.tolist(),
        weight_versions=versions,
        turns=packed.turns,
    )
