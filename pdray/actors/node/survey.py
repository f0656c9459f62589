"""Measures the hardware on which this process has been placed."""

import os

import psutil
import ray

from pdray.model.hardware import device_kind, free_gpu_bytes, has_native_bfloat16, total_gpu_bytes
from pdray.protocol.deployment import Survey
from pdray.protocol.geometry import Device
from pdray.runtime.environment import added_niceness


def survey(device: Device) -> Survey:
    ray_node = ray.get_runtime_context().get_node_id()
    # Ray's figures respect a container's limits, which the kernel's do not.
    resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == ray_node)
    core_counts = [
        len(os.sched_getaffinity(0)),
        psutil.cpu_count(logical=False),
        int(resources.get("CPU", 0)),
    ]
    host_bytes = min(psutil.virtual_memory().available, int(resources["memory"]))
    return Survey(
        ray_node=ray_node,
        gpu=os.environ["CUDA_VISIBLE_DEVICES"] if device == "cuda" else None,
        cores=min(count for count in core_counts if count),
        memory_bytes=free_gpu_bytes() if device == "cuda" else host_bytes,
        host_memory_bytes=host_bytes,
        native_bfloat16=has_native_bfloat16(),
        added_niceness=added_niceness(),
        total_memory_bytes=total_gpu_bytes() if device == "cuda" else int(resources["memory"]),
        device_kind=device_kind(device),
    )
