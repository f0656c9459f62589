"""One of verl's rollout replicas: an engine on the GPUs of the replica's workers."""

import asyncio
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.utils.device import get_device_name
from verl.workers.rollout.replica import RolloutMode, RolloutReplica

from pdray.integrations.verl import options
from pdray.integrations.verl.launching import launch_settings
from pdray.integrations.verl.server import PdrayServer, server_name
from pdray.protocol.errors import SettingsError

# A call that waits for a resume holds a slot, so with Ray's usual 1,000 a large batch would lock the resume out.
_MAX_CALLS = 1 << 20


class PdrayReplica(RolloutReplica):
    """verl's base class passes each of the trainer's calls on to the server."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        options.require_supported_verl()
        super().__init__(*arguments, **keywords)
        if self.is_reward_model or self.is_teacher_model:
            role = "reward" if self.is_reward_model else "teacher"
            raise SettingsError(f"pdray serves only actor_rollout_ref.rollout; name another engine for a {role} model")
        options.check_rollout(self.config)

    async def launch_servers(self) -> None:
        places = await asyncio.gather(*(worker.__ray_call__.remote(_place) for worker in self.workers))
        is_shared = self.rollout_mode != RolloutMode.STANDALONE
        gpu_ids = [gpu for _, gpus in places for gpu in gpus]
        settings = launch_settings(self.config, get_device_name(), gpu_ids, is_shared=is_shared)
        actor: Any = ray.remote(PdrayServer)
        server = actor.options(
            name=server_name(self.replica_rank),
            num_cpus=0,
            max_concurrency=_MAX_CALLS,
            scheduling_strategy=NodeAffinitySchedulingStrategy(places[0][0], soft=False),
        ).remote(self.config, self.replica_rank, is_shared=is_shared)
        self._server_address = await server.launch.remote(self.model_config, settings)
        self.servers, self._server_handle = [server], server


def _place(_worker: object) -> tuple[str, list[str]]:
    """Its host's id, and its GPUs as `gpu_ids` spells them."""
    address = ray.util.get_node_ip_address()
    return ray.get_runtime_context().get_node_id(), [f"{address}:{gpu}" for gpu in ray.get_gpu_ids()]
