"""Finding an engine's actors by name."""

import pytest
import ray
from ray.experimental import internal_kv

from pdray.protocol.deployment import NAMESPACE, actor_name
from pdray.protocol.errors import EngineUnavailableError
from pdray.runtime.directory import find_actor


def test_an_actor_whose_job_is_ending_counts_as_gone(shared_ray):
    """Ray deletes a finished job's classes while its actors still have their names."""

    def classes():
        return set(internal_kv._internal_kv_list(b"ActorClass", namespace="fun"))

    @ray.remote(num_cpus=0)
    class Part:
        pass

    before = classes()
    actor = Part.options(name=actor_name("ending", "part"), namespace=NAMESPACE).remote()
    ray.get(actor.__ray_ready__.remote())
    (key,) = classes() - before
    internal_kv._internal_kv_del(key, namespace="fun")

    with pytest.raises(EngineUnavailableError):
        ray.get(ray.remote(num_cpus=0)(find_actor).remote("ending", "part"))
    ray.kill(actor)
