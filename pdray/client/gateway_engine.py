"""All that the gateway may ask of an engine."""

import asyncio
from contextlib import AbstractContextManager

from msgspec.structs import replace

from pdray.client.aborts import Mark
from pdray.client.aio import AsyncEngine
from pdray.client.arguments import Version, commit_for, folder_path, version_name
from pdray.client.call import GenerateCall
from pdray.client.control import RESTART_PATIENCE
from pdray.client.handle import Handle
from pdray.client.reading import collect_async
from pdray.client.sample import Sample
from pdray.client.threads import in_thread
from pdray.metrics.catalogue import Metric
from pdray.protocol.budget import Budget
from pdray.protocol.cluster import View
from pdray.protocol.errors import EngineUnavailableError, InvalidRequestError
from pdray.protocol.options import Options
from pdray.protocol.results import Result
from pdray.protocol.sleep import SCHEDULING, Tags
from pdray.protocol.updates import HTTP_OWNER, Broadcast, Commit
from pdray.protocol.values import short_text
from pdray.runtime.controller_api import ControllerApi
from pdray.runtime.directory import load, store


class GatewayEngine(AsyncEngine):
    """The async client, with what routes need and users do not. Making one blocks until the engine serves."""

    _shared_owner = HTTP_OWNER

    def __init__(self, handle: Handle) -> None:
        super().__init__(handle)
        connection = handle.connect()
        self._controller, self._session = connection.controller, connection.session
        self.deployment = connection.deployment
        self.reader = connection.reader  # the tokenizer and the chat template
        self.episodes = connection.episodes
        self.limits = connection.reader.limits

    @property
    def view(self) -> View:
        """The cluster as the controller last described it, which may be a moment old. It never waits."""
        return self._session.view

    @property
    def last_abort(self) -> Mark:
        """Given to `prepare` as `began_at`, it lets every later abort reach that call."""
        return self._handle.aborts.latest

    async def fresh_view(self) -> View:
        try:
            return await asyncio.wait_for(self._controller.call(ControllerApi.view), RESTART_PATIENCE)
        except TimeoutError:
            raise EngineUnavailableError(f"the controller did not answer within {RESTART_PATIENCE:g} s") from None

    def count(self, metric: Metric, label: str) -> None:
        self._session.count(metric, label)

    async def prepare(
        self, prompts: object, params: object, options: Options, *, stream: bool, budget: Budget, began_at: Mark | None
    ) -> list[Sample]:
        """Checks and tokenises a call. Nothing runs until its samples are given to `results` or `running`."""
        return await self._handle.prepare(prompts, params, options, stream=stream, budget=budget, began_at=began_at)

    async def results(self, samples: list[Sample]) -> list[Result]:
        return await collect_async(self._session, samples)

    def running(self, samples: list[Sample]) -> AbstractContextManager[GenerateCall]:
        """Unlike `stream`, the call gives the empty piece that says a sample is admitted too."""
        return self._session.running(GenerateCall(samples))

    async def release_memory(self, tags: Tags) -> None:
        """Puts some tags to sleep. As in SGLang, the weights are dropped unless a setting asks for a host copy."""
        await self._sleep(tags, "no" if self.deployment.settings.park_weights else "unless_asleep", "retract")

    async def retract_and_flush(self) -> None:
        """Empties every prefix cache, and has running requests compute their KV again. A pause stays in force."""
        await self._controller.call(ControllerApi.flush_cache, True)

    async def drop_weights(self) -> None:
        """Requests then wait for a full update. What was asleep stays so, and what was awake keeps its memory."""
        asleep = (await self.fresh_view()).asleep
        await self._sleep(frozenset(["weights"]), "yes", "retract")
        if "weights" not in asleep:
            await self.wake_up(["weights"])
            if asleep & SCHEDULING:  # any wake ends that
                await self.sleep(0)

    async def keep_checksum(self, checksum: str) -> None:
        """For every gateway of this engine, and its successors."""
        await in_thread(lambda: store(self.name, "kept-checksum", checksum))

    async def kept_checksum(self) -> str | None:
        return await in_thread(lambda: load(self.name, "kept-checksum", str))

    async def refuse_broadcast(self, group_name: str, broadcast: Broadcast, reason: str) -> None:
        """Receives a bucket only to fail its update, and raises `reason`."""
        await self._controller.call(ControllerApi.receive_broadcast, group_name, replace(broadcast, refusal=reason))

    async def begin_broadcast_update(self) -> None:
        await self._for_update()
        await self._controller.call(ControllerApi.begin_update, HTTP_OWNER)

    async def commit_broadcast_update(self, weight_version: Version | None, *, partial: bool) -> None:
        commit = commit_for(weight_version, partial, None)
        await self._for_update()
        await self._controller.call(ControllerApi.commit_update, [HTTP_OWNER], commit)

    async def load_adapter(self, name: str, folder: str, weight_version: Version | None) -> None:
        """Merges a folder's adapter, and has requests ask for it by this name."""
        if self._adapter_name(name) in (self.deployment.served_name, self.deployment.settings.model):
            raise InvalidRequestError("lora_name is the name of the base model; give the adapter another")
        # It is partial in that it can never take the place of the last node that holds the base.
        await self._stage(folder_path(folder), replace(commit_for(weight_version, True, None), adapter=name))

    async def unload_adapter(self, name: str) -> None:
        commit = Commit(partial=True, unloads=self._adapter_name(name))
        await self._for_update()
        await self._controller.call(ControllerApi.unload_adapter, HTTP_OWNER, commit)

    @staticmethod
    def _adapter_name(name: str) -> str:
        if not name:
            raise InvalidRequestError("lora_name is empty")
        return short_text("lora_name", name)

    async def rename_weights(self, weight_version: Version) -> None:
        """In the middle of a round of buckets, this names the weights that are being sent."""
        await self._controller.call(ControllerApi.rename, version_name(weight_version), HTTP_OWNER)
