"""What a run of verl loads: its reward, and a callback that writes down what the engines hold."""

import json
import zlib
from pathlib import Path

import ray
from verl.checkpoint_engine import CheckpointEngineManager
from verl.trainer.ppo.checkpoint_callback import CheckpointCallback


def compute_score(solution_str, **_):
    """It differs within a group, so every step has a gradient."""
    return zlib.crc32(solution_str.encode()) / 2**32


class Observer(CheckpointCallback):
    """verl has no hook after an update or a sleep, so this wraps both in the trainer's process."""

    def __init__(self, config):
        self._file = Path(config.trainer.default_local_dir).with_name("engines.jsonl")
        for call in "update_weights", "sleep_replicas":
            setattr(CheckpointEngineManager, call, self._observed(call, getattr(CheckpointEngineManager, call)))

    def _observed(self, call, original):
        def observed(manager, *arguments):
            result = original(manager, *arguments)
            for replica in manager.replicas:
                with ray.get(replica.server_handle.engine.remote()) as engine, self._file.open("a") as file:
                    status = engine.status()
                    seen = {name: status[name] for name in ("asleep", "weights_dropped", "weight_version")}
                    seen["checksums"] = [] if status["weights_dropped"] else list(engine.weights_checksums().values())
                    print(json.dumps({"call": call, "replica": replica.replica_rank, **seen}), file=file)
            return result

        return observed
