"""The surroundings in which an actor starts."""

import os
from typing import Any

import ray
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pdray.transfer.interfaces import prefer_interface_of

_INHERITED = ("UCX_", "HF_HUB_", "NCCL_", "GOMP_")


def inherited_variables() -> dict[str, str]:
    """A Ray worker has none to add: Ray passes on those that it was given, and the rest describe its own host."""
    if ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
        return {}
    return {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}


def runtime_env() -> dict[str, Any]:
    """Ray passes this on to the actors that an actor creates, and runs the hook on whichever host each one gets."""
    # The `worker_process_setup_hook` field works only for a whole job, which may be the user's.
    return {"env_vars": inherited_variables() | {WORKER_PROCESS_SETUP_HOOK_ENV_VAR: f"{__name__}.use_ray_interface"}}


def use_ray_interface() -> None:
    prefer_interface_of(ray.util.get_node_ip_address())


def on_this_host() -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
