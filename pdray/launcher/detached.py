"""Launches an engine from an actor, so that it outlives the command that asked for it."""

import contextlib
import os
import threading

import ray
from huggingface_hub import get_token
from msgspec.structs import replace
from ray.exceptions import RayError, RayTaskError

from pdray.client.engine import Engine
from pdray.launcher.activity_log import logging_activity
from pdray.launcher.progress import LaunchProgress
from pdray.protocol.deployment import LAUNCHER, NAMESPACE, actor_name
from pdray.protocol.errors import LaunchError, PdrayError, SettingsError
from pdray.protocol.settings import Settings
from pdray.runtime import directory
from pdray.runtime.environment import inherited_variables, on_this_host
from pdray.runtime.ray_cluster import ray_cluster
from pdray.runtime.remote import creator

_LINGER_SECONDS = 5.0  # for the error to reach a command that still waits


class LauncherActor:
    def __init__(self, settings: Settings, folder: str, hub_token: str | None) -> None:
        """Launches at once: the command may be killed before it makes a call, and the name is already taken."""
        from pdray.launcher.starting import start  # slow to import, and only this process needs it

        try:
            os.chdir(folder)  # the model may be a relative path
            if hub_token:
                os.environ["HF_TOKEN"] = hub_token
            engine = start(settings)
            self._logging = contextlib.ExitStack()  # for as long as this process lives
            self._logging.enter_context(logging_activity(engine))
            self._outcome: Engine | Exception = engine
        except Exception as error:
            self._outcome = error
            threading.Timer(_LINGER_SECONDS, ray.kill, [ray.get_runtime_context().current_actor]).start()

    def url(self) -> str | None:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome.url


def start_detached(settings: Settings) -> tuple[str, str | None]:
    """Returns the engine's name and URL once every node serves."""
    if settings.address is None:
        raise SettingsError("--detach needs --address, as a private Ray cluster ends with the command that starts it")
    name = settings.name or directory.new_name()
    with ray_cluster(settings.address):
        directory.require_unused(name)
        launcher = creator(
            LauncherActor,
            name=actor_name(name, LAUNCHER),
            namespace=NAMESPACE,
            lifetime="detached",
            num_cpus=0,
            scheduling_strategy=on_this_host(),
            runtime_env={"env_vars": inherited_variables()},
        )(replace(settings, name=name), os.getcwd(), get_token())
        try:
            with LaunchProgress() as progress:
                progress.begin("waiting for its nodes to serve")
                return name, _result(launcher.send(LauncherActor.url))
        except BaseException:
            ray.kill(launcher.handle)
            raise


def _result(call: "ray.ObjectRef[str | None]") -> str | None:
    try:
        return ray.get(call)
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, PdrayError):
            raise error.cause from None
        raise LaunchError(f"the launch failed: {error}") from None
