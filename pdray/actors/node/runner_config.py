"""Derives one rank's runner from what was decided at launch."""

from pdray.model.config import RunnerConfig
from pdray.protocol.cluster import NodeResources
from pdray.protocol.deployment import Deployment
from pdray.protocol.shard import Shard


def runner_config(deployment: Deployment, resources: NodeResources, shard: Shard) -> RunnerConfig:
    settings, spec = deployment.settings, deployment.spec
    return RunnerConfig(
        spec=spec,
        device=deployment.device,
        dtype=deployment.dtype,
        logits_dtype=deployment.logits_dtype,
        max_sequences=settings.max_running_requests,
        max_step_tokens=deployment.chunk_tokens(resources.role) + settings.max_running_requests,
        context_length=spec.context_length,
        memory_bytes=resources.memory_bytes,
        kv_tokens=resources.kv_tokens or settings.kv_tokens,
        threads=resources.threads,
        decodes=resources.role == "decode",
        host_cache_tokens=settings.host_cache_tokens,
        recurrent_states=settings.recurrent_states,
        host_cache_states=settings.host_cache_states,
        host_memory_bytes=resources.host_memory_bytes,
        shares_device=settings.memory_fraction is not None,
        deterministic=settings.deterministic,
        speculation=settings.speculation and resources.role == "decode",
        keeps_base=settings.enable_lora,
        shard=shard,
    )
