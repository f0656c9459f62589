"""Registers the rollout name `pdray`. Every process that imports verl imports this, and verl hides any error here."""

from typing import Any

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry


def _load_replica() -> Any:
    from pdray.integrations.verl.replica import PdrayReplica

    return PdrayReplica


RolloutReplicaRegistry.register("pdray", _load_replica)
_ROLLOUT_REGISTRY["pdray", "async"] = "pdray.integrations.verl.adapter.PdrayAdapter"
