"""Whether the user's model and pool fit the memory that the check's own nodes were given."""

import os
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from pdray.actors.node.runner_config import runner_config
from pdray.check.findings import Finding, failed, passed
from pdray.model.description import read_spec
from pdray.model.sizing import size_pool
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import LaunchError, quote
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.parallelism import require_fit
from pdray.protocol.settings import Settings


def local_spec(settings: Settings) -> ModelSpec | None:
    """None for a model on the Hub whose config is not in this host's cache."""
    folder = Path(os.path.expanduser(settings.model))
    if not folder.is_dir():
        try:
            cached = try_to_load_from_cache(settings.model, "config.json", revision=settings.revision)
        except HFValidationError:
            raise LaunchError(f"{quote(settings.model)} is not a folder, nor a name on the Hugging Face Hub") from None
        if not isinstance(cached, str):
            return None
        folder = Path(cached).parent
    spec = read_spec(folder, settings.context_length, settings.quantization)
    require_fit(spec, settings)
    return spec


def check_pools(deployment: Deployment) -> Finding:
    """Sizes each node's pool as a launch would, and allocates nothing."""
    pool_tokens = []
    for name, resources in deployment.node_resources.items():
        shard = deployment.settings.shards(resources.role)[-1]
        try:
            pool_tokens.append(size_pool(runner_config(deployment, resources, shard)).num_pages * PAGE_TOKENS)
        except LaunchError as error:
            why, _, advice = str(error).rpartition("; ")
            return failed(f"{name}: {why or advice}", advice if why else "")
    why = f"{deployment.settings.model} fits in {deployment.dtype}, with pools of {min(pool_tokens):,} tokens"
    if not deployment.settings.kv_tokens and min(pool_tokens) < deployment.spec.context_length:
        advice = f"no request can have the model's {deployment.spec.context_length:,} tokens; raise tp for longer ones"
        return Finding("passed", why, advice)
    return passed(why)
