"""Drives AReaL's RemoteSGLangEngine as its trainer does, with one call for each line of JSON on stdin.

It runs in the clients' environment: `python areal_trainer.py SCRATCH HOST:PORT...`.
"""

import asyncio
import json
import os
import shutil
import socket
import sys
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from areal.api import ModelAllocation, ModelRequest, ParamSpec, WeightUpdateMeta
from areal.api.cli_args import GenerationHyperparameters, InferenceEngineConfig, NameResolveConfig
from areal.engine.core.distributed import init_custom_process_group
from areal.engine.sglang_remote import RemoteSGLangEngine
from areal.utils import name_resolve, names
from safetensors.torch import load_file


class Trainer:
    def __init__(self, scratch, addresses):
        self.scratch = Path(scratch)
        name_resolve.reconfigure(NameResolveConfig(nfs_record_root=str(self.scratch / "names")))
        self.config = InferenceEngineConfig(
            backend=f"sglang:d{len(addresses)}",
            experiment_name="pdray",
            trial_name="test",
            request_retries=1,  # a retry would hide a failure
            request_timeout=120,
        )
        self.rollout = RemoteSGLangEngine(self.config)
        self.rollout.initialize(addr=addresses)
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def submit(self, prompts, sampling):
        requests = [ModelRequest(input_ids=ids, gconfig=GenerationHyperparameters(**sampling)) for ids in prompts]
        self.pending = [asyncio.run_coroutine_threadsafe(self.rollout.agenerate(one), self.loop) for one in requests]

    def collect(self):
        fields = ("input_tokens", "output_tokens", "output_logprobs", "output_versions", "stop_reason")
        return [{field: getattr(response.result(), field) for field in fields} for response in self.pending]

    def join_group(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        allocation = ModelAllocation.from_str(self.config.backend)
        self.broadcast_meta = WeightUpdateMeta(
            type="xccl",
            gen_allocation=allocation,
            nccl_master_address="127.0.0.1",  # AReaL's trainer would find its address by a route to a public host
            nccl_master_port=port,
            nccl_group_name="update_weight_group",
        )
        joined = self.rollout.init_weights_update_group(self.broadcast_meta)
        self.group = init_custom_process_group(
            backend="gloo",
            init_method=f"tcp://127.0.0.1:{port}",
            world_size=allocation.parallel.world_size + 1,
            rank=0,
            group_name=self.broadcast_meta.nccl_group_name,
            timeout=timedelta(seconds=120),
        )
        joined.result()

    def update_from_disk(self, folder):
        path = shutil.copytree(folder, self.scratch / "weight_update")  # AReaL deletes it once it is loaded
        loaded = self.rollout.update_weights_from_disk(WeightUpdateMeta(type="disk", path=str(path)))
        config, version = self.config, self.rollout.get_version()
        name = names.update_weights_from_disk(config.experiment_name, config.trial_name, version)
        name_resolve.add(name, str(time.time()), replace=True)
        loaded.result()

    def update_by_broadcast(self, folder):
        items = list(load_file(Path(folder) / "model.safetensors").items())
        for bucket in (items[0::3], items[1::3], items[2::3]):
            specs = [ParamSpec(name, tuple(tensor.shape), "float32") for name, tensor in bucket]
            received = self.rollout.update_weights_from_distributed(self.broadcast_meta, specs)
            for _, tensor in bucket:
                dist.broadcast(tensor, 0, group=self.group)
            received.result()

    def __getattr__(self, name):
        return getattr(self.rollout, name)


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # AReaL logs to stdout
    trainer = Trainer(sys.argv[1], sys.argv[2:])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            answer = {"value": getattr(trainer, method)(*arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print("answer", json.dumps(answer), file=answers, flush=True)
    trainer.destroy()


if __name__ == "__main__":
    main()
