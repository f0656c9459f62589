"""What the tests do from inside the cluster's network. Their own process has no route to it."""

import logging.handlers
import os
import random
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import ray
from ray.core.generated.autoscaler_pb2 import AutoscalingState, PendingInstance
from ray.experimental.internal_kv import internal_kv_get_gcs_client

import pdray
from pdray.launcher import placement
from pdray.protocol.settings import Demand
from pdray.runtime import directory, environment

_engines = {}
_loads = []
_threads = ThreadPoolExecutor()


def join():
    ray.init(f"{os.environ['HEAD']}:6379")


def engine(name):
    if name not in _engines:
        _engines[name] = pdray.connect(name)
    return _engines[name]


def serving_nodes(name):
    return {node["name"]: node for node in engine(name).nodes() if node["state"] == "serving"}


def inside(name, part, function):
    return ray.get(directory.find_actor(name, part).__ray_call__.remote(lambda _: function()))


def variables(name, part):
    return inside(name, part, lambda: dict(os.environ))


def niceness():
    return {os.getpriority(os.PRIO_PROCESS, thread.id) for thread in psutil.Process().threads()}


def file_limits():
    return resource.getrlimit(resource.RLIMIT_NOFILE)


def listening():
    return [each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]


def launch_in_own_ray(name, model):
    """Its system config overrides the variable that keeps Ray from lowering its workers' priority."""
    ray.init("local", include_dashboard=False, _system_config={"worker_niceness": 7})
    _engines[name] = pdray.launch(model, name=name, prefill=0, device="cpu", kv_tokens=4096)
    return ray.get_runtime_context().gcs_address


def rates(name):
    return engine(name).status()["rates"]


def warnings(name):
    return engine(name).status()["warnings"]


def problems(name):
    return engine(name).status()["problems"]


def scale(name, prefill):
    engine(name).scale(prefill=prefill)


def update_weights(name, path):
    from safetensors.torch import load_file  # torch is slow to import, and only this needs it

    engine(name).update_weights(load_file(path))


def generate(name):
    prompts = [[random.randrange(3, 512) for _ in range(150)] for _ in range(3)]
    results = engine(name).generate(prompts, {"max_new_tokens": 8, "ignore_eos": True})
    return list(zip(prompts, results, strict=True))


def begin_load(name):
    def submit_without_rest():
        served = []
        while not stop.wait(0.1):
            served += generate(name)
        return served

    stop = threading.Event()
    _loads.extend((stop, _threads.submit(submit_without_rest)) for _ in range(2))


def end_load():
    for stop, _ in _loads:
        stop.set()
    return [pair for _ in range(len(_loads)) for pair in _loads.pop()[1].result(120)]


def holders():
    """The engines that have actors, and how many placement groups there are."""
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
    return sorted({name for name, _ in directory.actor_names()}), len(groups)


@ray.remote(num_cpus=0)
def _find_gpu():
    return ray.util.get_node_ip_address(), *ray.get_gpu_ids()


@ray.remote(num_cpus=0, num_gpus=1, label_selector={"pool": "decode"})
class _Rank:
    def visible_gpus(self):
        return os.environ.get("CUDA_VISIBLE_DEVICES")


@ray.remote(num_cpus=0, runtime_env={"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}})
def _trainer():
    ours = _Rank.options(runtime_env=environment.runtime_env(loopback=False))
    ranks = [_Rank.remote(), ours.remote(), ours.remote()]
    return ray.get([rank.visible_gpus.remote() for rank in ranks])


def gpus_seen_under_a_trainer():
    """By an actor of a trainer that chooses GPUs itself, and by two that start as an engine's do."""
    seen = ray.get(_trainer.remote())
    _release()
    return seen


def _placement():
    return placement.PlacementGroups(threading.Event(), may_grow=True)


def _release(*placements):
    for each in placements:
        for node in each.nodes():
            each.remove(node)
    while ray.available_resources().get("GPU") != ray.cluster_resources()["GPU"]:
        time.sleep(0.05)


def gpus_given(*launches):
    """Places several engines' nodes at once, and returns the host and the GPU of each rank of each node."""
    placements, found = [_placement() for _ in launches], {}
    for each, (demands, gpus) in zip(placements, launches, strict=True):
        each.add(demands, "cuda", gpus, {})
        for node, demand in demands.items():
            options = each.options(node)
            found[node] = []
            for rank in range(demand.num_ranks):
                options["scheduling_strategy"].placement_group_bundle_index = rank
                found[node].append(ray.get(_find_gpu.options(**options).remote()))
    _release(*placements)
    return found


@mock.patch.object(placement, "_NOTICE_SECONDS", 0.5)
def refusal(demand):
    refused = _placement()
    try:
        refused.add({"node": demand}, "cuda", None, {})
    except pdray.LaunchError as error:
        return str(error)
    finally:
        _release(refused)


@mock.patch.object(placement, "_NOTICE_SECONDS", 0.5)
def wait_for_autoscaler():
    """Returns whether a node that has no room was still waiting when it got some, and what was logged."""
    demands, first, second = {"node": Demand(3, (("pool", "decode"),))}, _placement(), _placement()
    first.add(demands, "cuda", None, {})
    log = logging.handlers.BufferingHandler(10)
    placement.logger.addHandler(log)
    _report_as_autoscaler([PendingInstance(instance_id="i-1", ray_node_type_name="decode")])
    waiting = _threads.submit(second.add, demands, "cuda", None, {})
    time.sleep(3)
    waited = not waiting.done()
    first.remove("node")
    waiting.result()
    _report_as_autoscaler([])
    _release(second)
    return waited, [record.getMessage() for record in log.buffer]


def _report_as_autoscaler(pending):
    state = AutoscalingState(autoscaler_state_version=time.time_ns(), pending_instances=pending)
    internal_kv_get_gcs_client().report_autoscaling_state(state.SerializeToString())
