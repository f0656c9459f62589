"""The handle through which a program generates, pauses and updates weights."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, Unpack

from pdray.client.arguments import broadcast_for, commit_for, folder_path, group_for, node_counts, pause_mode
from pdray.client.control import ControllerClient
from pdray.client.exporter import Exporter
from pdray.client.prompts import Options, Params, PromptReader, Prompts
from pdray.client.reading import collect, collect_async, pieces, pieces_async
from pdray.client.sample import Sample
from pdray.client.session import Session
from pdray.core.controller.coordinator import DRAIN_TIMEOUT
from pdray.protocol.cluster import PauseMode
from pdray.protocol.deployment import EngineInfo, TokenizerSpec
from pdray.protocol.results import Result, has_news
from pdray.protocol.updates import BROADCAST_OWNER, Bucket
from pdray.protocol.validation import short_text
from pdray.runtime.directory import load

if TYPE_CHECKING:
    from torch import Tensor

    from pdray.client.weight_sender import WeightSender

NamedTensors = Mapping[str, "Tensor"] | Iterable[tuple[str, "Tensor"]]
Folder = str | os.PathLike[str]

DEFAULT_GROUP = "weight_update_group"


class Engine:
    """Made by `launch` or `connect`. It is safe to share among threads, and can be passed to Ray tasks."""

    def __init__(self, name: str) -> None:
        self._control = ControllerClient(name)
        info: EngineInfo = self._control.call("info")
        self._deployment = info.deployment
        self._reader = PromptReader(info, load(name, "tokenizer", TokenizerSpec))
        self._session = Session(self._control)
        self._owned = contextlib.ExitStack()
        self._staged: str | None = None  # the update that `stage_weights` adds to
        weakref.finalize(self, self._session.abandon)  # Ray tasks seldom close the handles that they are given

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.name,)

    def close(self) -> None:
        """Ends this handle's requests. The handle that `launch` returned also stops the engine."""
        try:
            self._session.close()
        finally:
            self._owned.close()

    @property
    def name(self) -> str:
        return self._deployment.name

    @property
    def url(self) -> str | None:
        """Where HTTP is served, if the engine was launched with a port."""
        return self._deployment.url

    @property
    def weight_version(self) -> str:
        return str(self._control.call("view").version.name)

    def nodes(self) -> list[dict[str, Any]]:
        """A fresh snapshot of each live node."""
        return list(self._control.call("nodes"))

    def status(self) -> dict[str, Any]:
        """The nodes, with the engine's health and the reason for any trouble."""
        nodes, view = self.nodes(), self._control.call("view")
        return {
            "name": self.name,
            "healthy": view.healthy,
            "problems": list(view.problems),
            "gate": view.gate,
            "weight_version": view.version.name,
            "nodes": nodes,
        }

    def metrics(self) -> str:
        """The whole cluster's metrics, as `/metrics` gives them. It waits for no node, nor for the controller."""
        return Exporter(self.name).text()

    def serve_metrics(self, port: int, host: str = "127.0.0.1") -> str:
        """Serves `metrics` from this process until this handle closes, and returns the URL. Port 0 picks one."""
        return self._owned.enter_context(Exporter(self.name).serving(host, port))

    def scale(self, *, prefill: int | None = None, decode: int | None = None) -> None:
        """Returns when added nodes serve, and those that go have finished their work. None keeps a count."""
        self._control.call("scale", *node_counts(prefill, decode), repeatable=False)

    # Generating

    def generate(
        self, prompts: Prompts, params: Params | Sequence[Params] | None = None, **options: Unpack[Options]
    ) -> list[Result]:
        """Returns `n` results for each prompt, in the prompts' order."""
        samples = self._reader.read(prompts, params, options, stream=False)
        return collect(self._session, samples)

    async def generate_async(
        self, prompts: Prompts, params: Params | Sequence[Params] | None = None, **options: Unpack[Options]
    ) -> list[Result]:
        """Like `generate`. Cancelling it aborts its requests."""
        samples = await asyncio.to_thread(self._reader.read, prompts, params, options, stream=False)
        return await collect_async(self._session, samples)

    def stream(
        self, prompts: Prompts, params: Params | Sequence[Params] | None = None, **options: Unpack[Options]
    ) -> Generator[Result, None, None]:
        """Yields pieces of results as their tokens are made. Closing it aborts what is unfinished."""
        return self._stream(self._reader.read(prompts, params, options, stream=True))

    async def stream_async(
        self, prompts: Prompts, params: Params | Sequence[Params] | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Result, None]:
        """Like `stream`."""
        samples = await asyncio.to_thread(self._reader.read, prompts, params, options, stream=True)
        async with contextlib.aclosing(pieces_async(self._session, samples)) as stream:
            async for piece in stream:
                if has_news(piece):
                    yield piece

    def abort(self, rid: str) -> None:
        """Ends the requests that have this `rid`, whoever sent them. They return their tokens so far."""
        self._session.abort(short_text("rid", rid))

    def abort_all(self) -> None:
        self._session.abort(None)

    # Pausing

    def pause_generation(self, mode: PauseMode = "retract", *, drain_timeout: float = DRAIN_TIMEOUT) -> None:
        """Returns when no node runs a step or writes KV. New requests then wait."""
        self._session.flush()
        self._control.call("pause", pause_mode(mode), float(drain_timeout))

    def continue_generation(self) -> None:
        """Commits an update that has been staged, and resumes even if that fails."""
        self._staged = None
        self._control.call("resume")

    def flush_cache(self) -> None:
        """Empties every prefix cache. Running requests keep their KV."""
        self._control.call("flush_cache")

    # Updating weights

    def update_weights(
        self,
        named_tensors: NamedTensors,
        weight_version: str | int | None = None,
        *,
        partial: bool = False,
        mode: PauseMode | None = None,
    ) -> None:
        """Stages and commits. With no pause in force, it pauses in `mode` and continues by itself."""
        self._stage(named_tensors, Bucket(self._session.id, commit_for(weight_version, partial, mode)))

    def update_weights_from_disk(
        self,
        path: Folder,
        weight_version: str | int | None = None,
        *,
        partial: bool = False,
        mode: PauseMode | None = None,
        keep_pause: bool = False,
    ) -> None:
        """Like `update_weights`, from safetensors that every node can read. They may be deleted afterwards."""
        self._stage(path, Bucket(self._session.id, commit_for(weight_version, partial, mode, keep_pause)))

    def stage_weights(self, source: NamedTensors | Folder) -> None:
        """Moves and checks some or all of the next weights while the engine generates. Calls add up."""
        adds_to, self._staged = self._staged, None
        self._staged = self._stage(source, Bucket(self._session.id, adds_to=adds_to))

    def commit_weights(
        self, mode: PauseMode | None = None, *, weight_version: str | int | None = None, partial: bool = False
    ) -> None:
        """Switches every node to what this handle has staged, stopping them only for one local copy."""
        self._update("commit", self._session.id, commit_for(weight_version, partial, mode))

    def discard_weights(self) -> None:
        """Drops what this handle has staged."""
        self._update("discard", self._session.id)

    def weights_checksums(self) -> dict[str, str]:
        """A digest of each serving node's weights, by node."""
        return dict(self._control.call("update", "checksums"))

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = DEFAULT_GROUP,
        backend: str = "nccl",
    ) -> None:
        """Joins a trainer's process group as one rank. It blocks until the group has formed."""
        group = group_for(master_address, master_port, rank_offset, world_size, group_name, backend)
        self._control.call("group", "join", group, repeatable=False)
        self._update("discard", BROADCAST_OWNER)  # what a trainer that died left behind

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[object],
        shapes: Sequence[Sequence[int]],
        group_name: str = DEFAULT_GROUP,
        *,
        weight_version: str | int | None = None,
        load_format: str | None = None,
    ) -> None:
        """Stages one bucket while rank 0 broadcasts it. A continue commits; with no pause, the last bucket does."""
        broadcast = broadcast_for(names, dtypes, shapes, load_format, weight_version)
        self._control.call("group", "receive", group_name, broadcast, repeatable=False)

    def destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> None:
        self._control.call("group", "leave", group_name)

    def _stream(self, samples: list[Sample]) -> Generator[Result, None, None]:
        """A method, so that the stream keeps this handle alive."""
        with contextlib.closing(pieces(self._session, samples)) as stream:
            yield from filter(has_news, stream)

    def _stage(self, source: NamedTensors | Folder, bucket: Bucket) -> str:
        if isinstance(source, str | os.PathLike):
            return str(self._update("stage_from_disk", bucket, folder_path(source)))
        self._session.flush()
        self._staged = None
        return self._sender.send(source.items() if isinstance(source, Mapping) else source, bucket)

    def _update(self, task: str, *arguments: object) -> object:
        self._session.flush()
        self._staged = None
        return self._control.call("update", task, *arguments, repeatable=False)

    @cached_property
    def _sender(self) -> "WeightSender":
        from pdray.client.weight_sender import WeightSender  # a client that only generates needs no torch

        return WeightSender(self._control, self._deployment)
