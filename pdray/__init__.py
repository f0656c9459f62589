"""pdray: an LLM inference engine for RL rollouts."""

import os

from pdray.runtime import imports as _imports  # noqa: F401

# isort: split
from pdray.client.aio import AsyncEngine
from pdray.client.connect import connect
from pdray.client.engine import Engine
from pdray.protocol import settings as _settings
from pdray.protocol.episodes import Episode, Segment, Trajectory, Turn
from pdray.protocol.errors import (
    EngineUnavailableError,
    EpisodeNotFoundError,
    InvalidRequestError,
    LaunchError,
    PdrayError,
    QueueFullError,
    WeightUpdateError,
)
from pdray.protocol.params import SamplingParams
from pdray.protocol.requests import FinishReason
from pdray.protocol.results import Result, VersionSpan
from pdray.protocol.scores import TokenScore

__all__ = [
    "AsyncEngine",
    "Engine",
    "EngineUnavailableError",
    "Episode",
    "EpisodeNotFoundError",
    "FinishReason",
    "InvalidRequestError",
    "LaunchError",
    "PdrayError",
    "QueueFullError",
    "Result",
    "SamplingParams",
    "Segment",
    "TokenScore",
    "Trajectory",
    "Turn",
    "VersionSpan",
    "WeightUpdateError",
    "connect",
    "launch",
]


def launch(
    model: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    placement_group: object = None,
    **settings: object,
) -> Engine:
    """Starts an engine, and returns once every node serves. Keywords override the YAML file `config`.

    The settings are those of `pdray serve`, except that HTTP is served only if a `port` is given.
    With a Ray `placement_group`, the nodes share its GPUs with the trainer's workers that hold them.
    """
    checked = _settings.make_settings({"model": model, **settings}, config)
    from pdray.launcher.starting import start  # brings in torch and transformers, which `connect` does not need

    return start(checked, placement_group=placement_group)
