"""Ends an engine that another process launched."""

import contextlib
import time
from collections.abc import Callable

import ray
from ray.exceptions import RayError

from pdray.client.connect import located
from pdray.protocol.deployment import CONTROLLER, GATEWAY, LAUNCHER
from pdray.protocol.errors import EngineUnavailableError
from pdray.runtime import directory, local_engines
from pdray.runtime.controller_api import ControllerApi
from pdray.runtime.remote import Remote

_DRAIN_SECONDS = 60.0
_COLLECT_SECONDS = 1.0  # for clients to fetch their last outputs, and to hear of the abort
_LAST_REPLIES_SECONDS = 5.0
_PATIENCE = 30.0


def stop(name: str | None, address: str | None, *, drain: bool) -> str:
    """Returns the engine's name. The launching process, if it has one, gives up the hardware as the controller dies."""
    with located(name, address, parts=(CONTROLLER, LAUNCHER)) as name:
        if drain:
            finish_requests(name)
        parts = directory.parts_of(name)
        is_listed = local_engines.addresses().get(name) == ray.get_runtime_context().gcs_address
        for part in sorted(parts, key=lambda part: part == CONTROLLER):
            with contextlib.suppress(EngineUnavailableError):
                ray.kill(directory.find_actor(name, part))
        if LAUNCHER in parts or not is_listed:  # a private cluster may be ending by now, and cannot be asked
            _wait_for_end(name, lambda: not directory.parts_of(name))
        if LAUNCHER in parts:
            directory.clear(name)
    if is_listed:
        _wait_for_end(name, lambda: name not in local_engines.addresses())
    return name


def finish_requests(name: str) -> None:
    """Admits no more, and gives those under way a minute. The rest return their tokens so far, as aborts.

    An engine that is too ill for that is not waited for.
    """
    deadline = time.monotonic() + _DRAIN_SECONDS
    with contextlib.suppress(RayError, EngineUnavailableError):
        _close_gateways(name, _DRAIN_SECONDS)  # first, as a pause would hold what they have accepted and not yet sent
        controller = Remote[ControllerApi].find(name, CONTROLLER)
        left = max(0.0, deadline - time.monotonic())
        ray.wait([controller.send(ControllerApi.pause, "drain", left)], timeout=left + _PATIENCE / 2)
        ray.get(controller.send(ControllerApi.pause, "abort", 0.0), timeout=_PATIENCE / 2)
        time.sleep(_COLLECT_SECONDS)
        _close_gateways(name, _LAST_REPLIES_SECONDS)


def _close_gateways(name: str, timeout: float) -> None:
    """Returns when they have answered every request, or at the timeout."""
    if parts := [part for part in directory.parts_of(name) if part.startswith(GATEWAY)]:
        from pdray.server.gateway import GatewayActor  # slow to import, and --help does not need it

        calls = [Remote[GatewayActor].find(name, part).send(GatewayActor.stop_listening, timeout) for part in parts]
        ray.wait(calls, num_returns=len(calls), timeout=timeout + _PATIENCE / 2)


def _wait_for_end(name: str, has_ended: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not has_ended():
        if time.monotonic() > deadline:
            raise EngineUnavailableError(f"{name!r} was told to stop, but part of it is left after {_PATIENCE:g} s")
        time.sleep(0.1)
