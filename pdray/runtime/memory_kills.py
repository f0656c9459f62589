"""Finds the parts of an engine that Ray's memory monitor has killed. To their callers they had only restarted."""

import contextlib
import time

import ray
from ray._private.state import state
from ray.core.generated.common_pb2 import NODE_OUT_OF_MEMORY  # type: ignore[attr-defined]
from ray.core.generated.gcs_pb2 import ActorTableData, WorkerTableData  # type: ignore[attr-defined]

from pdray.protocol.errors import EngineUnavailableError
from pdray.runtime.directory import find_actor, parts_of


def memory_kills(engine: str) -> list[str]:
    """A message for each part whose previous process ended so."""
    messages = []
    for part in parts_of(engine):
        with contextlib.suppress(EngineUnavailableError):
            actor_id, tables = find_actor(engine, part)._actor_id, state._connect_and_get_accessor()
            actor = ActorTableData.FromString(tables.get_actor_info(actor_id) or b"")
            for incarnation in actor.previous_incarnations[-1:]:
                row = tables.get_worker_info(ray.WorkerID(incarnation.worker_id))
                worker = WorkerTableData.FromString(row or b"")
                if worker.exit_type == NODE_OUT_OF_MEMORY:
                    messages.append(
                        f"{part}: Ray's memory monitor killed it {time.time() - worker.end_time_ms / 1000:.0f} s ago, "
                        f"as {worker.worker_address.ip_address} ran low on memory; free some there, or start Ray "
                        "with a higher RAY_memory_usage_threshold, or with RAY_memory_monitor_refresh_ms=0"
                    )
    return messages
