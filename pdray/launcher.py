"""Starts an engine's actors, and stops them again."""

import atexit
import contextlib
import os
import secrets
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tqdm import tqdm

from pdray.actors.controller import ControllerActor
from pdray.actors.node_actor import DecodeActor, PrefillActor
from pdray.client import local_engines
from pdray.client.directory import engine_names, published_tokenizer
from pdray.client.engine import Engine
from pdray.client.ray_cluster import ray_cluster
from pdray.model.description import describe
from pdray.policies.shares import default_dtype, divide, gpus_per_node
from pdray.protocol.cluster import Role
from pdray.protocol.deployment import CONTROLLER, NAMESPACE, Deployment, actor_name
from pdray.protocol.errors import LaunchError, PdrayError
from pdray.protocol.geometry import Device
from pdray.protocol.settings import Settings
from pdray.server.gateway import GatewayActor, free_port, url_of

_PLACEMENT_TIMEOUT = 180.0
_INHERITED = ("UCX_", "HF_HUB_")
_MAX_CONCURRENT_CALLS = 100_000  # every client keeps a poll open


def start(settings: Settings) -> Engine:
    """The launching process owns every actor, so none outlives it, however it ends."""
    port = None if settings.port is None else free_port(settings.host, settings.port)
    model = describe(settings.model)
    name = settings.name or f"pdray-{secrets.token_hex(3)}"
    roles: dict[str, Role] = {f"prefill-{index}": "prefill" for index in range(settings.prefill)}
    roles |= {f"decode-{index}": "decode" for index in range(settings.decode)}

    with contextlib.ExitStack() as stack:
        embedded = stack.enter_context(ray_cluster(settings.address))
        if name in engine_names():
            raise LaunchError(f"an engine named {name!r} is already running; choose another name")
        if embedded:
            stack.enter_context(local_engines.listed(name, ray.get_runtime_context().gcs_address))
        create = _creator(name, stack)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        device, num_gpus = _choose_device(settings, len(roles))

        placement = {"num_gpus": num_gpus, "scheduling_strategy": "DEFAULT" if num_gpus else "SPREAD"}
        nodes = [
            create(PrefillActor if role == "prefill" else DecodeActor, node, (name, node), **placement)
            for node, role in roles.items()
        ]
        if port is not None:
            gateway = create(
                GatewayActor,
                "gateway",
                (name, settings.host, port),
                scheduling_strategy=here,
                max_concurrency=1,
            )
        surveys = dict(zip(roles, _get([node.survey.remote(device) for node in nodes]), strict=True))
        automatic = default_dtype(device, model.spec.checkpoint_dtype, surveys.values())
        deployment = Deployment(
            name=name,
            settings=settings,
            spec=model.spec,
            checkpoint=str(model.folder),
            device=device,
            dtype=automatic if settings.dtype == "auto" else settings.dtype,
            loopback=embedded,
            shares=divide(roles, surveys),
            url=None if port is None else url_of(settings.host, port),
        )
        stack.enter_context(published_tokenizer(name, model.tokenizer_json))
        controller = create(ControllerActor, CONTROLLER, (deployment,), scheduling_strategy=here)
        with tqdm(total=100, desc="Loading", bar_format="{l_bar}{bar}| {elapsed}", leave=False, disable=None) as bar:
            while (progress := _get(controller.launch_progress.remote())) is not None:
                bar.update(round(100 * progress) - bar.n)
        if port is not None:
            _get(gateway.ready.remote())

        teardown = contextlib.ExitStack()
        engine = Engine(name, on_close=teardown.close)
        teardown.push(stack.pop_all())
        atexit.register(engine.close)
        teardown.callback(atexit.unregister, engine.close)
        return engine


def _creator(engine: str, stack: contextlib.ExitStack) -> Callable[..., Any]:
    inherited = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}

    def create(actor_class: type, part: str, arguments: tuple[object, ...], **options: object) -> Any:
        remote_class: Any = ray.remote(actor_class)
        actor = remote_class.options(
            name=actor_name(engine, part),
            namespace=NAMESPACE,
            num_cpus=0,  # so that the program's own Ray tasks still run
            max_restarts=-1,
            runtime_env={"env_vars": inherited},
            enable_task_events=False,
            **{"max_concurrency": _MAX_CONCURRENT_CALLS, **options},
        ).remote(*arguments)
        stack.callback(lambda: ray.is_initialized() and ray.kill(actor))
        return actor

    return create


def _choose_device(settings: Settings, num_nodes: int) -> tuple[Device, float]:
    """The device, with the GPUs that each node reserves."""
    total = int(ray.cluster_resources().get("GPU", 0))
    if settings.device == "cpu" or (settings.device == "auto" and not total):
        return "cpu", 0
    free = int(ray.available_resources().get("GPU", 0))
    if not free:
        raise LaunchError(
            f"too few GPUs: the nodes need at least 1, and Ray has {total} with none free; "
            "free one, or choose the device 'cpu'"
        )
    return "cuda", gpus_per_node(num_nodes, free)


def _get(calls: Any) -> Any:
    try:
        return ray.get(calls, timeout=_PLACEMENT_TIMEOUT)
    except RayTaskError as error:
        own = isinstance(error.cause, PdrayError)
        raise LaunchError(str(error.cause) if own else f"an actor could not start: {error.cause!r}") from None
    except TimeoutError:
        raise LaunchError(f"Ray did not start the actors within {_PLACEMENT_TIMEOUT:g} s; see `ray status`") from None
    except RayError as error:
        raise LaunchError(f"an actor died as it started: {error}") from None
