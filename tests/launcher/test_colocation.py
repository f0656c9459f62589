"""Which GPUs the nodes take beside a trainer, on a Ray that has been told of four."""

import os
import subprocess
import sys
import threading

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pdray.actors.node.actor import DecodeActor
from pdray.launcher.colocation import colocation_for
from pdray.protocol.errors import SettingsError
from pdray.protocol.settings import Demand, make_settings
from pdray.runtime.ray_cluster import ray_cluster
from pdray.runtime.remote import creator


@pytest.mark.parametrize(
    ("settings", "group", "message"),
    [
        ({"gpu_ids": [0, 1], "gpus": 2}, None, "gpu_ids .* cannot be combined with gpus"),
        ({"gpu_ids": 0, "device": "cpu"}, None, "device cpu"),
        ({"gpu_ids": "0"}, object(), "placement_group .* cannot be combined with gpu_ids"),
        ({}, "a name", "must be what ray.util.placement_group returned"),
    ],
)
def test_settings_that_contradict_the_placement_are_refused(settings, group, message):
    with pytest.raises(SettingsError, match=message):
        colocation_for(make_settings({"model": "m"} | settings), group)


@pytest.mark.long
def test_ranks_get_the_gpus_of_a_group_however_much_of_each_the_trainer_holds():
    variables = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 4}', "CUDA_VISIBLE_DEVICES": "4,5,6,7"}
    subprocess.run([sys.executable, "-m", __name__], env=os.environ | variables, check=True, timeout=200)


def visible(actor):
    return os.environ["CUDA_VISIBLE_DEVICES"]


def main():
    outsider = ray.util.placement_group([{"GPU": 1}])
    assert outsider.wait(30)
    group, worker = ray.util.placement_group([{"GPU": 1}] * 3), ray.remote(type("Worker", (), {}))
    workers = [
        worker.options(num_gpus=share, num_cpus=0, scheduling_strategy=PlacementGroupSchedulingStrategy(group, index))
        for index, share in ((0, 1), (1, 0.4))
    ]
    workers = [each.remote() for each in workers]
    held = ray.get([each.__ray_call__.remote(visible) for each in workers])
    settings = make_settings({"model": "m", "tp": 3})
    colocation = colocation_for(settings, group)
    colocation.add({"decode-0": Demand(3)}, "cuda", None, {})
    gpus = colocation.gpus("decode-0")
    assert gpus[:2] == held and sorted(gpus) == ["5", "6", "7"], (gpus, held)

    create = creator(DecodeActor, num_cpus=0, **colocation.options("decode-0"))
    node = create("engine", "decode-0", settings.shards("decode"), gpus).handle
    others = ray.get(node.__ray_call__.remote(lambda actor: [each.remote.handle for each in actor._followers]))
    assert ray.get([rank.__ray_call__.remote(visible) for rank in (node, *others)]) == gpus

    address = ray.nodes()[0]["NodeManagerAddress"]
    listed = colocation_for(make_settings({"model": "m", "gpu_ids": [7, f"{address}:5"]}), None)
    listed.add({"prefill-0": Demand(), "decode-0": Demand()}, "cuda", None, {})
    assert (listed.gpus("prefill-0"), listed.gpus("decode-0")) == (["7"], ["5"])

    # A worker that has only just been asked for, in any bundle, never leaves its constructor, and holds one GPU of two.
    ray.util.remove_placement_group(group)
    group = ray.util.placement_group([{"GPU": 2}])
    assert group.wait(30)
    loading = ray.remote(type("Loading", (), {"__init__": lambda self: threading.Event().wait()}))
    anywhere = PlacementGroupSchedulingStrategy(group)
    workers = [loading.options(num_gpus=1, num_cpus=0, scheduling_strategy=anywhere).remote()]
    colocation = colocation_for(settings, group)
    colocation.add({"decode-0": Demand(2)}, "cuda", None, {})
    assert len(set(colocation.gpus("decode-0")) & {"5", "6", "7"}) == 2


if __name__ == "__main__":
    with ray_cluster(None):
        main()
