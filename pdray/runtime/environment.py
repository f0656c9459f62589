"""The surroundings in which an actor starts."""

import contextlib
import os
import resource
from typing import Any

import psutil
import ray
from ray._common.usage.usage_lib import is_ray_init_cluster
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pdray.transfer.interfaces import prefer_interface_of

# Ray logs an actor's variables, so the Hub's token is not among them: it travels apart.
_INHERITED = (
    *("UCX_", "NCCL_", "GOMP_", "HF_HUB_", "HF_XET_"),
    *("HF_HOME", "HF_ENDPOINT", "HF_TOKEN_PATH", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_OFFLINE"),
)
_FIXED = {
    # Each worker lowers its own priority by this much. At Ray's 15, any busy program on the host starves the nodes.
    "RAY_worker_niceness": "0",
    # Trainers set this to choose GPUs themselves, and actors inherit it. A rank must see only its own GPU.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "0",
}


def inherited_variables() -> dict[str, str]:
    """A Ray worker has none to add: Ray passes on those that it was given, and the rest describe its own host."""
    if ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
        return {}
    return {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}


def runtime_env(*, loopback: bool) -> dict[str, Any]:
    """Ray passes this on to the actors that an actor creates, and runs the hook on whichever host each one gets."""
    hook = prepare_for_loopback if loopback else prepare_for_network
    # The `worker_process_setup_hook` field works only for a whole job, which may be the user's.
    hooked = {WORKER_PROCESS_SETUP_HOOK_ENV_VAR: f"{__name__}.{hook.__name__}"}
    return {"env_vars": inherited_variables() | _FIXED | hooked}


def prepare_for_loopback() -> None:
    _prepare("127.0.0.1")


def prepare_for_network() -> None:
    _prepare(ray.util.get_node_ip_address())


def _prepare(address: str) -> None:
    prefer_interface_of(address)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # `ray start` leaves it at 1,024, as one client may open
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if added := added_niceness():  # `_system_config` overrides the variable, and only privilege can undo that
        niceness = os.nice(0) - added
        for thread in psutil.Process().threads():
            with contextlib.suppress(PermissionError, ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, thread.id, niceness)


def added_niceness() -> int:
    """How far this thread's priority lies below that of the raylet, which started its process."""
    return max(0, os.nice(0) - os.getpriority(os.PRIO_PROCESS, os.getppid()))


def is_one_host() -> bool:
    """Whether a plain `ray.init()` made this cluster, and no host has joined it. One from `ray start` expects more."""
    return is_ray_init_cluster(internal_kv_get_gcs_client()) and sum(node["Alive"] for node in ray.nodes()) == 1


def on_this_host() -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
