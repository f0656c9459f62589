"""The trainer's routes for episodes, and the guard of the agent's."""

from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from pdray.policies.access import bearer_key
from pdray.protocol.episodes import KEY_PREFIX, Segment, Turn, key_digest
from pdray.runtime.episode_api import EpisodeApi
from pdray.server.answering import note_arrival
from pdray.server.episode_call import EpisodeCall
from pdray.server.fields import Body, read_body
from pdray.server.http import engine_of, get, ignoring, reply
from pdray.server.json_parts import LazyArray, reply_in_parts
from pdray.server.version_json import kv_versions_json, spans_json

router = APIRouter()


async def guard_episode(request: Request, episode_id: str) -> None:
    """Only the episode's own key opens its routes, even on an engine that has no other."""
    if (key := bearer_key(request.headers)).startswith(KEY_PREFIX):
        note_arrival(request)
        engine = engine_of(request)
        if (so_far := await engine.episodes.call(EpisodeApi.open, episode_id, key_digest(key))) is not None:
            request.state.episode = EpisodeCall(engine, episode_id, so_far)
            return
    raise HTTPException(401, "this route needs the episode's key in the header 'Authorization: Bearer KEY'")


@router.post("/episodes", openapi_extra=ignoring(Body))
async def create_episode(request: Request) -> Response:
    await read_body(request, Body)
    return reply(await engine_of(request).episodes.create(str(request.base_url).rstrip("/")))


@get(router, "/episodes/{episode_id}")
async def get_trajectory(request: Request, episode_id: str) -> Response:
    trajectory = await engine_of(request).get_trajectory(episode_id)
    return reply_in_parts({"id": trajectory.id, "segments": LazyArray(trajectory.segments, _segment_json)})


@router.delete("/episodes/{episode_id}", openapi_extra=ignoring(Body))
async def delete_episode(request: Request, episode_id: str) -> Response:
    await read_body(request, Body)
    await engine_of(request).delete_episode(episode_id)
    return reply({"id": episode_id, "deleted": True})


def _segment_json(segment: Segment) -> dict[str, Any]:
    turns = [_turn_json(turn) for turn in segment.turns]
    return vars(segment) | {"weight_versions": spans_json(segment.weight_versions), "turns": turns}


def _turn_json(turn: Turn) -> dict[str, Any]:
    return vars(turn) | {
        "weight_versions": spans_json(turn.weight_versions),
        "kv_versions": kv_versions_json(turn.kv_versions),
    }
