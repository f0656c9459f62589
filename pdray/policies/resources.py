"""How nodes divide the hardware that they share."""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from pdray.protocol.cluster import NodeResources, Role
from pdray.protocol.deployment import Survey
from pdray.protocol.geometry import Device, DType

_USABLE_MEMORY = 0.9
_WEIGHTS_PER_THREAD = 1 << 20


def divide(
    roles: Mapping[str, Role], surveys: Mapping[str, Survey], fraction: float | None = None
) -> dict[str, NodeResources]:
    """A share is that of each of the node's ranks, so it is the least that any of them has.

    A `fraction` is of all of a device's memory, since a trainer may be holding what the engine is to get.
    """
    ranks = [rank for survey in surveys.values() for rank in survey.ranks]

    def memory_bytes(rank: Survey) -> int:
        sharers = [other for other in ranks if (other.ray_node, other.gpu) == (rank.ray_node, rank.gpu)]
        if fraction:
            return int(fraction * rank.total_memory_bytes / len(sharers))
        return int(_USABLE_MEMORY * min(other.memory_bytes for other in sharers) / len(sharers))

    on_host = ranks_by_host(surveys.values())
    node_resources = {
        name: NodeResources(
            roles[name],
            survey.ray_node,
            survey.gpu,
            memory_bytes=min(map(memory_bytes, survey.ranks)),
            host_memory_bytes=int(_USABLE_MEMORY * survey.host_memory_bytes / on_host[survey.ray_node]),
        )
        for name, survey in surveys.items()
    }
    return redivide_cores(node_resources, surveys)


def ranks_by_host(surveys: Iterable[Survey]) -> Counter[str]:
    return Counter(rank.ray_node for survey in surveys for rank in survey.ranks)


def redivide_cores(
    node_resources: Mapping[str, NodeResources], surveys: Mapping[str, Survey]
) -> dict[str, NodeResources]:
    """Threads that outnumber the cores spin against each other, so this follows every change of size."""
    on_host = ranks_by_host(surveys[name] for name in node_resources)
    return {
        name: replace(
            resources, threads=1 if resources.gpu else max(1, surveys[name].cores // on_host[resources.ray_node])
        )
        for name, resources in node_resources.items()
    }


def useful_threads(num_weights: int) -> int:
    """With less to do, threads mostly wait for each other, and far longer when other processes want the cores."""
    return max(1, num_weights // _WEIGHTS_PER_THREAD)


def default_dtype(device: Device, checkpoint: DType, surveys: Iterable[Survey]) -> DType:
    if device == "cuda":
        return "bfloat16" if checkpoint == "float32" else checkpoint
    native = all(survey.native_bfloat16 for survey in surveys)
    return "bfloat16" if checkpoint == "bfloat16" and native else "float32"
