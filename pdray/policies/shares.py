"""How nodes divide the hardware that they share."""

from collections import Counter
from collections.abc import Iterable, Mapping

from pdray.protocol.cluster import Role, Share
from pdray.protocol.deployment import Survey
from pdray.protocol.geometry import Device, DType

_USABLE_MEMORY = 0.9


def gpus_per_node(num_nodes: int, num_gpus: int) -> float:
    """A whole GPU each if there are enough, or else the largest fraction that lets all fit."""
    nodes_per_gpu = -(-num_nodes // num_gpus)
    return 10_000 // nodes_per_gpu / 10_000  # Ray counts in ten-thousandths


def divide(roles: Mapping[str, Role], surveys: Mapping[str, Survey]) -> dict[str, Share]:
    on_host = Counter(survey.ray_node for survey in surveys.values())
    shares = {}
    for name, survey in surveys.items():
        sharers = [other for other in surveys.values() if (other.ray_node, other.gpu) == (survey.ray_node, survey.gpu)]
        memory_bytes = int(_USABLE_MEMORY * min(other.memory_bytes for other in sharers) / len(sharers))
        threads = 1 if survey.gpu else max(1, survey.cores // on_host[survey.ray_node])
        shares[name] = Share(roles[name], survey.ray_node, survey.gpu, threads, memory_bytes)
    return shares


def default_dtype(device: Device, checkpoint: DType, surveys: Iterable[Survey]) -> DType:
    if device == "cuda":
        return "bfloat16" if checkpoint == "float32" else checkpoint
    native = all(survey.native_bfloat16 for survey in surveys)
    return "bfloat16" if checkpoint == "bfloat16" and native else "float32"
