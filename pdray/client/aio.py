"""The async client, through which a program generates, pauses, sleeps and updates weights."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Iterable, Sequence
from typing import Any, Self, Unpack

from pdray.client.arguments import drain_seconds, node_counts, pause_mode, sleep_tags
from pdray.client.control import ControllerClient
from pdray.client.exporter import Exporter
from pdray.client.metrics_server import serving_metrics
from pdray.client.prompts import Params, Prompts
from pdray.client.reading import collect_async, pieces_async
from pdray.client.threads import in_thread
from pdray.client.weight_calls import WeightCalls
from pdray.metrics.rates import rates
from pdray.metrics.store import SNAPSHOT_KEY, MetricsSnapshot
from pdray.protocol.cluster import DRAIN_TIMEOUT, PauseMode
from pdray.protocol.episodes import Episode, Trajectory
from pdray.protocol.options import Options
from pdray.protocol.results import Result, has_news
from pdray.protocol.sleep import MEMORY, SCHEDULING, Dropping, Tags
from pdray.protocol.values import integer, short_text
from pdray.runtime.controller_api import ControllerApi
from pdray.runtime.directory import load
from pdray.runtime.gateway_problems import gateway_problems
from pdray.runtime.memory_kills import memory_kills


class AsyncEngine(WeightCalls):
    """`engine.aio`: every method of `Engine`, to be awaited. Any event loop may use it, and none is ever blocked."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncEngine, (self._handle,)

    async def close(self) -> None:
        """Aborts this handle's requests. The handle that `launch` returned also stops the engine."""
        await self._handle.intake.catch_up()
        await in_thread(self._handle.close)

    @property
    def name(self) -> str:
        return self._handle.name

    @property
    def url(self) -> str | None:
        """Where HTTP is served, if the engine was launched with a port."""
        return self._handle.url

    @property
    def weight_version(self) -> Awaitable[str]:
        """It asks the controller, so write `await engine.aio.weight_version`."""
        return self._weight_version()

    async def _weight_version(self) -> str:
        return (await (await self._handle.connected()).controller.call(ControllerApi.view)).version.name

    async def nodes(self) -> list[dict[str, Any]]:
        """A fresh snapshot of each live node."""
        return await (await self._handle.connected()).controller.call(ControllerApi.nodes)

    async def status(self) -> dict[str, Any]:
        """The nodes, with the engine's health, the reason for any trouble, and its rates over the last 10 s."""
        connection = await self._handle.connected()
        controller, info = connection.controller, connection.info
        nodes, view = await controller.call(ControllerApi.nodes), await controller.call(ControllerApi.view)
        snapshot = await in_thread(load, self.name, SNAPSHOT_KEY, MetricsSnapshot)
        causes = await in_thread(memory_kills, self.name) if view.problems else []
        of_gateways = await in_thread(gateway_problems, info.deployment)
        return {
            "name": self.name,
            "healthy": view.healthy and not of_gateways,
            "problems": [*view.problems, *causes, *of_gateways],
            "warnings": list(info.deployment.warnings),
            "gate": view.gate,
            "asleep": sorted(view.asleep),
            "weights_dropped": view.weights_dropped,
            "weight_version": view.version.name,
            "device": info.deployment.device,
            "dtype": info.deployment.dtype,
            "quantization": info.deployment.spec.quantization,
            "kv_tokens": info.pool_tokens,
            "rates": rates(snapshot.history if snapshot else []),
            "nodes": nodes,
        }

    async def metrics(self) -> str:
        """The whole cluster's metrics, as `/metrics` gives them. It waits for no node, nor for the controller."""
        await self._handle.connected()
        return await in_thread(lambda: Exporter(self.name).text())

    async def serve_metrics(self, port: int, host: str = "127.0.0.1") -> str:
        """Serves `metrics` from this process until this handle closes, and returns the URL. Port 0 picks one."""
        await self._handle.connected()
        serving = serving_metrics(self.name, Exporter(self.name).text, host, port)
        return await in_thread(self._handle.owned.enter_context, serving)

    async def scale(self, *, prefill: int | None = None, decode: int | None = None) -> None:
        """Returns when added nodes serve, and those that go have finished their work. None keeps a count."""
        counts = node_counts(prefill, decode)
        await (await self._handle.connected()).controller.call(ControllerApi.scale, *counts)

    # Generating

    async def generate(
        self, prompts: Prompts, params: Params | Sequence[Params] | None = None, **options: Unpack[Options]
    ) -> list[Result]:
        """Returns `n` results for each prompt, in the prompts' order. Cancelling it aborts its requests."""
        samples = await self._handle.prepare(prompts, params, options, stream=False)
        connection = await self._handle.connected()
        return await collect_async(connection.session, samples)

    async def stream(
        self, prompts: Prompts, params: Params | Sequence[Params] | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Result, None]:
        """Yields pieces of results as their tokens are made. Closing it aborts what is unfinished."""
        samples = await self._handle.prepare(prompts, params, options, stream=True)
        connection = await self._handle.connected()
        async with contextlib.aclosing(pieces_async(connection.session, samples)) as stream:
            async for arrived in stream:
                for piece in filter(has_news, arrived):
                    yield piece

    async def abort(self, rid: str) -> None:
        """Ends the requests that have this `rid`, whoever sent them. They return their tokens so far."""
        await self._abort(short_text("rid", rid))

    async def abort_all(self) -> None:
        await self._abort(None)

    async def _abort(self, rid: str | None) -> None:
        self._handle.aborts.add(rid, "aborted on request")
        await (await self._handle.connected()).session.abort(rid)

    # Episodes

    async def create_episode(self) -> Episode:
        """A base URL and a key for one run of an agent, whose calls are then recorded."""
        return await (await self._handle.connected()).episodes.create()

    async def get_trajectory(self, episode: Episode | str) -> Trajectory:
        """Every reply so far, as the tokens that the model saw. Raises EpisodeNotFoundError if it is gone."""
        return await (await self._handle.connected()).episodes.trajectory(episode)

    async def delete_episode(self, episode: Episode | str) -> None:
        """Frees its memory, and shuts its agent out. One that is already gone is no error."""
        await (await self._handle.connected()).episodes.delete(episode)

    # Pausing

    async def pause_generation(self, mode: PauseMode = "retract", *, drain_timeout: float = DRAIN_TIMEOUT) -> None:
        """Returns when no node runs a step or writes KV. New requests then wait."""
        mode, drain_timeout = pause_mode(mode), drain_seconds(drain_timeout)
        await (await self._before_pause(mode)).call(ControllerApi.pause, mode, drain_timeout)

    async def flush_cache(self) -> None:
        """Empties every prefix cache. Running requests keep their KV."""
        await (await self._handle.connected()).controller.call(ControllerApi.flush_cache)

    async def _before_pause(self, mode: PauseMode) -> ControllerClient:
        # Two of the modes must also reach the calls that are still being tokenised.
        if mode == "abort":
            self._handle.aborts.add(None, "aborted by a pause")
        elif mode == "drain":
            await self._handle.intake.catch_up()
        connection = await self._handle.connected()
        await connection.session.flush()
        return connection.controller

    # Sleeping

    async def sleep(self, level: int = 1, mode: PauseMode = "retract") -> None:
        """Pauses in `mode`, and frees the KV pool. Level 1 parks the weights in host memory, and level 2 drops them.

        Level 0 frees nothing. It returns when every node has given its memory back.
        """
        level = integer("level", level, 0, 2)
        await self._sleep(MEMORY if level else SCHEDULING, "yes" if level == 2 else "no", pause_mode(mode))

    async def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Takes back the memory of `weights`, of `kv_cache`, or by default of both. A pause stays in force."""
        woken = sleep_tags(tags)
        await (await self._handle.connected()).controller.call(ControllerApi.wake, woken)

    @property
    def is_sleeping(self) -> Awaitable[bool]:
        """It asks the controller, so write `await engine.aio.is_sleeping`."""
        return self._is_sleeping()

    async def _is_sleeping(self) -> bool:
        return bool((await (await self._handle.connected()).controller.call(ControllerApi.view)).asleep)

    async def _sleep(self, tags: Tags, dropping: Dropping, mode: PauseMode) -> None:
        await (await self._before_pause(mode)).call(ControllerApi.sleep, tags, dropping, mode)
