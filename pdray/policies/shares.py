"""How nodes divide the hardware that they share."""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from pdray.protocol.cluster import Role, Share
from pdray.protocol.deployment import Survey
from pdray.protocol.geometry import Device, DType

_USABLE_MEMORY = 0.9


def gpus_per_node(num_nodes: int, num_gpus: int) -> float:
    """A whole GPU each if there are enough, or else the largest fraction that lets all fit."""
    nodes_per_gpu = -(-num_nodes // num_gpus)
    return 10_000 // nodes_per_gpu / 10_000  # Ray counts in ten-thousandths


def divide(roles: Mapping[str, Role], surveys: Mapping[str, Survey]) -> dict[str, Share]:
    shares = {}
    for name, survey in surveys.items():
        sharers = [other for other in surveys.values() if (other.ray_node, other.gpu) == (survey.ray_node, survey.gpu)]
        memory_bytes = int(_USABLE_MEMORY * min(other.memory_bytes for other in sharers) / len(sharers))
        shares[name] = Share(roles[name], survey.ray_node, survey.gpu, memory_bytes=memory_bytes)
    return redivide_cores(shares, surveys)


def redivide_cores(shares: Mapping[str, Share], surveys: Mapping[str, Survey]) -> dict[str, Share]:
    """Threads that outnumber the cores spin against each other, so this follows every change of size."""
    on_host = Counter(share.ray_node for share in shares.values())
    return {
        name: replace(share, threads=1 if share.gpu else max(1, surveys[name].cores // on_host[share.ray_node]))
        for name, share in shares.items()
    }


def default_dtype(device: Device, checkpoint: DType, surveys: Iterable[Survey]) -> DType:
    if device == "cuda":
        return "bfloat16" if checkpoint == "float32" else checkpoint
    native = all(survey.native_bfloat16 for survey in surveys)
    return "bfloat16" if checkpoint == "bfloat16" and native else "float32"
