"""Finds the parts of an engine that Ray's memory monitor has killed. To their callers they had only restarted."""

import contextlib
import re
import time
from typing import Any

from ray._private.state import state
from ray.core.generated.common_pb2 import NODE_OUT_OF_MEMORY  # type: ignore[attr-defined]
from ray.core.generated.gcs_pb2 import WorkerTableData  # type: ignore[attr-defined]

from pdray.protocol.errors import EngineUnavailableError
from pdray.runtime.directory import find_actor, parts_of


def memory_kills(engine: str) -> list[str]:
    """A message for each part that has ended so, about the last time that it did."""
    parts = parts_of(engine)
    messages, killed = [], _killed_workers() if parts else {}
    for part in parts:
        with contextlib.suppress(EngineUnavailableError):
            if worker := killed.get(find_actor(engine, part)._actor_id.hex()):
                messages.append(
                    f"{part}: Ray's memory monitor killed it {time.time() - worker.end_time_ms / 1000:.0f} s ago, "
                    f"as {worker.worker_address.ip_address} ran low on memory; free some there, or start Ray "
                    "with a higher RAY_memory_usage_threshold, or with RAY_memory_monitor_refresh_ms=0"
                )
    return messages


def _killed_workers() -> dict[str, Any]:
    """The latest, by actor id. In older releases of Ray, only the monitor's report links a dead worker to its actor."""
    workers = map(WorkerTableData.FromString, state._connect_and_get_accessor().get_worker_table())
    killed = [worker for worker in workers if worker.exit_type == NODE_OUT_OF_MEMORY]
    return {
        actor_id: worker
        for worker in sorted(killed, key=lambda each: each.end_time_ms)
        for actor_id in re.findall(rf"Actor\((\w+)\).*{worker.worker_address.worker_id.hex()}", worker.exit_detail)
    }
