"""Starts an engine, and stops it again."""

import atexit
import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Any

import ray
from msgspec.structs import replace

from pdray.actors.controller.actor import ControllerActor
from pdray.actors.episodes import EpisodeActor
from pdray.client.control import ControllerClient
from pdray.client.engine import Engine
from pdray.client.handle import Handle
from pdray.launcher.activity_log import describe_types
from pdray.launcher.chat_settings import read_template, with_chat_settings
from pdray.launcher.colocation import Colocation, colocation_for
from pdray.launcher.progress import LaunchProgress
from pdray.launcher.supervisor import Supervisor, started
from pdray.model.hub import HUB_KEY, HubSource
from pdray.policies.access import ACCESS_KEY, Access
from pdray.policies.resources import default_dtype
from pdray.protocol.cluster import Role
from pdray.protocol.deployment import CONTROLLER, EPISODES, LAUNCHER, Deployment, Survey, gateway_parts
from pdray.protocol.errors import LaunchError, SettingsError
from pdray.protocol.geometry import Device
from pdray.protocol.parallelism import require_fit
from pdray.protocol.settings import Settings
from pdray.runtime import directory, local_engines
from pdray.runtime.controller_api import ControllerApi
from pdray.runtime.environment import is_one_host, on_this_host
from pdray.runtime.private_ray import require_folders
from pdray.runtime.ray_cluster import ray_cluster
from pdray.runtime.ray_driver import is_connected
from pdray.runtime.remote import Remote
from pdray.server.gateway import GatewayActor
from pdray.server.listening import reserved_port, url_of

logger = logging.getLogger(__name__)


class _Parts(contextlib.ExitStack):
    """What an engine holds in its cluster. A thread that closes this second waits for the first to finish."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()

    def __exit__(self, *details: Any) -> bool | None:
        with self._lock:
            return super().__exit__(*details)


def start(settings: Settings, on_end: Callable[[], object] = lambda: None, placement_group: object = None) -> Engine:
    """The launching process owns every actor, so none outlives it, however it ends."""
    access = Access.of(settings)
    settings = replace(settings, api_key=None, admin_key=None)
    if settings.port is not None and (reason := access.why_unsafe()):
        raise SettingsError(reason)
    if settings.port is None and settings.gateways > 1:
        raise SettingsError("gateways needs a port to serve on; 0 picks a free one")
    if settings.dp_attention > 1 and settings.interval_chunked_only:
        logger.warning("interval_chunked_only has no effect: with dp_attention, the cadence is always the fixed one")
    if settings.address is None and not is_connected():
        require_folders()
    template = read_template(settings)
    name = settings.name or directory.new_name()

    with LaunchProgress() as progress, contextlib.ExitStack() as stack:
        reservation, port = stack.enter_context(contextlib.ExitStack()), settings.port
        if port is not None:
            port = reservation.enter_context(reserved_port(settings.host, port, shared=settings.gateways > 1))
        progress.begin("reading the model")
        from pdray.model.description import describe  # importing transformers is a good part of the wait

        model = describe(
            settings.model,
            settings.revision,
            settings.context_length,
            settings.quantization,
            has_weights=settings.load_weights,
        )
        require_fit(model.spec, settings)
        tokenizer = with_chat_settings(model.tokenizer, settings, template)
        progress.begin("starting Ray")
        is_private = stack.enter_context(ray_cluster(settings.address))
        loopback = is_private or is_one_host()
        directory.require_unused(name, besides=LAUNCHER)
        parts = stack.enter_context(_Parts())
        parts.push(reservation.pop_all())
        if is_private:
            parts.enter_context(local_engines.listed(name, ray.get_runtime_context().gcs_address))
        directory.clear(name)  # a launcher of this name may have been killed
        parts.callback(directory.clear, name)
        directory.store(name, ACCESS_KEY, access)
        if tokenizer:  # so that clients need neither the model's folder nor transformers
            directory.store(name, "tokenizer", tokenizer)
        if model.commit:
            directory.store(name, HUB_KEY, HubSource.with_own_token(settings.model, model.commit))
        colocation = colocation_for(settings, placement_group)
        supervisor = parts.enter_context(contextlib.closing(Supervisor(name, settings, colocation, loopback=loopback)))
        progress.begin("starting the nodes")
        here = on_this_host()
        gateways = [] if port is None else _start_gateways(supervisor, name, settings, access, port)

        device = device_for(settings, colocation)
        counts: dict[Role, int] = {"prefill": settings.prefill, "decode": settings.decode}
        roles = [role for role in counts for _ in range(counts[role])]
        node_resources, surveys = supervisor.add_nodes(roles, device, settings.gpus)
        if device == "cpu" and device_for(settings) == "cuda":  # an autoscaler may have started them for these nodes
            raise LaunchError(
                "device 'auto' chose the CPU as the cluster had no GPU, but hosts with GPUs have joined since; "
                "launch again with device set to cuda or cpu"
            )
        automatic = default_dtype(device, model.spec.checkpoint_dtype, surveys)
        deployment = Deployment(
            name=name,
            settings=settings,
            spec=model.spec,
            checkpoint=str(model.folder),
            device=device,
            dtype=automatic if settings.dtype == "auto" else settings.dtype,
            loopback=loopback,
            node_resources=node_resources,
            url=None if port is None else url_of(settings.host, port),
            warnings=_warnings(settings, surveys),
        )
        for warning in deployment.warnings:
            logger.warning(warning)
        progress.begin("loading the weights" if settings.load_weights else "starting the controller")
        supervisor.creator(ControllerActor, CONTROLLER, scheduling_strategy=here)(deployment)
        controller, names = ControllerClient(name), list(node_resources)
        while (fraction := started(controller.remote.send(ControllerApi.launch_progress, names))[0]) is not None:
            progress.set_fraction(fraction)
        started(*(gateway.send(GatewayActor.ready) for gateway in gateways))
        supervisor.watch(controller)

        handle = Handle.open(name)
        pools = f"KV pools of {handle.connect().info.pool_tokens:,} tokens"
        progress.say(
            f"{name} runs in {describe_types(deployment.dtype, model.spec.quantization)} on {device}, with {pools}"
        )
        threading.Thread(target=_await_end, args=(supervisor, parts, on_end), name="pdray-end", daemon=True).start()
        handle.owned.push(stack.pop_all())
        atexit.register(handle.close)
        handle.owned.callback(atexit.unregister, handle.close)
        return Engine(handle)


def _start_gateways(
    supervisor: Supervisor, engine: str, settings: Settings, access: Access, port: int
) -> list[Remote[GatewayActor]]:
    supervisor.creator(EpisodeActor, EPISODES, scheduling_strategy=on_this_host())(settings.episode_ttl)
    gateways = []
    for part in gateway_parts(settings):
        create = supervisor.creator(GatewayActor, part, scheduling_strategy=on_this_host(), max_concurrency=1)
        gateways.append(create(engine, part, access, port, settings.gateways))
    return gateways


def _await_end(supervisor: Supervisor, parts: _Parts, on_end: Callable[[], object]) -> None:
    """After `pdray stop`, the hardware and the name are given up at once, though this process may go on."""
    supervisor.wait()
    parts.close()
    on_end()


def device_for(settings: Settings, colocation: Colocation | None = None) -> Device:
    if settings.device != "auto":
        return settings.device
    has_gpus = colocation.has_gpus if colocation else settings.gpu_ids or ray.cluster_resources().get("GPU")
    return "cuda" if has_gpus else "cpu"


def _warnings(settings: Settings, surveys: list[Survey]) -> tuple[str, ...]:
    ranks, warnings = [rank for survey in surveys for rank in survey.ranks], []
    if niceness := max(rank.added_niceness for rank in ranks):
        warnings.append(
            f"Ray lowered the nodes' priority by {niceness}, so any busy program on their hosts starves them; "
            "start Ray with RAY_worker_niceness=0, and no worker_niceness in its system config"
        )
    if settings.deterministic and len(kinds := sorted({rank.device_kind for rank in ranks})) > 1:
        warnings.append(
            f"deterministic holds only on one kind of device, but the nodes have {' and '.join(kinds)}; "
            "keep them to one with prefill_labels and decode_labels"
        )
    return tuple(warnings)
