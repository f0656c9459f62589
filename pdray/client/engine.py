"""The blocking client, which wraps the async one."""

import contextlib
import functools
from collections.abc import Callable, Coroutine, Generator, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from pdray.client.aio import AsyncEngine
from pdray.client.handle import Connection, Handle
from pdray.client.prompts import Params, Prompts
from pdray.client.reading import collect, pieces
from pdray.client.sample import Sample
from pdray.client.threads import block_on
from pdray.protocol.errors import unknown_name
from pdray.protocol.foreign_names import METHOD_HINTS
from pdray.protocol.options import Options
from pdray.protocol.results import Result, has_news

P = ParamSpec("P")
R = TypeVar("R")


def _blocking(
    method: Callable[Concatenate[AsyncEngine, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate["Engine", P], R]:
    def blocking(self: "Engine", /, *arguments: P.args, **keywords: P.kwargs) -> R:
        session = self._handle.connect().session
        return block_on(method(self.aio, *arguments, **keywords), session.start)

    functools.update_wrapper(blocking, method)
    return blocking


class Engine:
    """Made by `launch` or `connect`. It is safe to share among threads, and can be passed to Ray tasks and actors.

    `aio` is the same handle for async code.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self.aio = AsyncEngine(handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self._handle,)

    if not TYPE_CHECKING:  # or mypy would let any name pass

        def __getattr__(self, name: str) -> Any:
            known = [name for name in dir(self) if not name.startswith("_")]
            raise AttributeError(unknown_name("method of Engine", name, known, METHOD_HINTS))

    def close(self) -> None:
        """Aborts this handle's requests. The handle that `launch` returned also stops the engine."""
        self._handle.close()

    @property
    def name(self) -> str:
        return self.aio.name

    @property
    def url(self) -> str | None:
        """Where HTTP is served, if the engine was launched with a port."""
        return self.aio.url

    @property
    def weight_version(self) -> str:
        return self._weight_version()

    @property
    def is_sleeping(self) -> bool:
        """True until every tag is awake."""
        return self._is_sleeping()

    # These two read on the caller's own thread, as a hop through an event loop would be paid for every token.

    def generate(
        self, prompts: Prompts, params: Params | Sequence[Params] | None = None, **options: Unpack[Options]
    ) -> list[Result]:
        """Returns `n` results for each prompt, in the prompts' order."""
        samples = self._handle.read(prompts, params, options)
        return collect(self._handle.connect().session, samples)

    def stream(
        self, prompts: Prompts, params: Params | Sequence[Params] | None = None, **options: Unpack[Options]
    ) -> Generator[Result, None, None]:
        """Yields pieces of results as their tokens are made. Closing it aborts what is unfinished."""
        connection = self._handle.connect()
        samples = connection.reader.read(prompts, params, options, stream=True)
        return _stream(connection, connection.require_adapter(samples))

    abort = _blocking(AsyncEngine.abort)
    abort_all = _blocking(AsyncEngine.abort_all)

    create_episode = _blocking(AsyncEngine.create_episode)
    get_trajectory = _blocking(AsyncEngine.get_trajectory)
    delete_episode = _blocking(AsyncEngine.delete_episode)

    pause_generation = _blocking(AsyncEngine.pause_generation)
    continue_generation = _blocking(AsyncEngine.continue_generation)
    flush_cache = _blocking(AsyncEngine.flush_cache)

    sleep = _blocking(AsyncEngine.sleep)
    wake_up = _blocking(AsyncEngine.wake_up)
    _is_sleeping = _blocking(AsyncEngine._is_sleeping)

    update_weights = _blocking(AsyncEngine.update_weights)
    update_weights_from_disk = _blocking(AsyncEngine.update_weights_from_disk)
    stage_weights = _blocking(AsyncEngine.stage_weights)
    commit_weights = _blocking(AsyncEngine.commit_weights)
    discard_weights = _blocking(AsyncEngine.discard_weights)
    rename_weights = _blocking(AsyncEngine.rename_weights)
    weights_checksums = _blocking(AsyncEngine.weights_checksums)
    init_weights_update_group = _blocking(AsyncEngine.init_weights_update_group)
    update_weights_from_distributed = _blocking(AsyncEngine.update_weights_from_distributed)
    destroy_weights_update_group = _blocking(AsyncEngine.destroy_weights_update_group)

    nodes = _blocking(AsyncEngine.nodes)
    status = _blocking(AsyncEngine.status)
    metrics = _blocking(AsyncEngine.metrics)
    serve_metrics = _blocking(AsyncEngine.serve_metrics)
    scale = _blocking(AsyncEngine.scale)
    _weight_version = _blocking(AsyncEngine._weight_version)


def _stream(connection: Connection, samples: list[Sample]) -> Generator[Result, None, None]:
    """It holds the connection, so a stream outlives a handle that is dropped."""
    with contextlib.closing(pieces(connection.session, samples)) as stream:
        for arrived in stream:
            yield from filter(has_news, arrived)
