"""Logs what a served engine is doing, for as long as it is busy."""

import contextlib
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pdray.client.engine import Engine
from pdray.metrics.rates import WINDOW_SECONDS
from pdray.protocol.errors import EngineUnavailableError


@contextlib.contextmanager
def logging_activity(engine: Engine, interval: float = WINDOW_SECONDS) -> Iterator[None]:
    def run() -> None:
        while not ended.wait(interval):
            with contextlib.suppress(EngineUnavailableError):
                if line := activity(engine.status()):
                    print(time.strftime("%X"), line, file=sys.stderr, flush=True)

    ended = threading.Event()
    thread = threading.Thread(target=run, name="pdray-activity", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(1)  # or it waits for a controller, and closing the engine ends that


def activity(status: dict[str, Any]) -> str | None:
    """None for an engine that is idle."""
    decode_nodes = [node for node in status["nodes"] if node["role"] == "decode"]
    queues = sum((Counter(node["queues"]) for node in decode_nodes), Counter[str]())
    if not (queues or any(status["rates"].values())):
        return None
    used, total = (sum(node[field] for node in decode_nodes) for field in ("pages_in_use", "pages_total"))
    parts = [
        describe_rates(status["rates"]),
        ", ".join(f"{depth} {queue}" for queue, depth in queues.items()) or "no samples",
        f"KV {used / (total or 1):.0%} full",
    ]
    return "; ".join(parts if status["gate"] == "open" else [*parts, describe_gate(status)])


def describe_rates(rates: dict[str, Any]) -> str:
    hits = "" if rates["cache_hit_rate"] is None else f", {rates['cache_hit_rate']:.0%} cache hits"
    return (
        f"{rates['output_tokens_per_second']:,.1f} output and {rates['prefill_tokens_per_second']:,.1f} prefill "
        f"tokens/s, {rates['samples_per_second']:,.1f} samples/s{hits}"
    )


def describe_types(dtype: str, quantization: str | None) -> str:
    return f"{dtype} with {quantization} weights" if quantization else dtype


def describe_gate(status: dict[str, Any]) -> str:
    waits = [f"asleep ({', '.join(status['asleep'])})"] if status["asleep"] else []
    if waits := waits + ["waiting for a full update"] * status["weights_dropped"]:
        return " and ".join(waits)
    gate = status["gate"]
    return {"open": "generating", "draining": "draining"}.get(gate, f"paused ({gate})")
