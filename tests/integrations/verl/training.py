"""A small model and task for verl, and a way to run its entry point."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import psutil
from hydra import compose, initialize_config_module

from pdray.runtime.private_ray import LOOPBACK_ONLY
from tests.models import save_random_model
from tests.pages import ROOT
from tests.trained_tokenizers import save_tokenizer

HERE = "tests.integrations.verl"
ROLLOUT = "actor_rollout_ref.rollout"
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SMALL_RUN = f"""
algorithm.adv_estimator=grpo data.train_batch_size=4 data.max_prompt_length=64 data.max_response_length=8
data.dataloader_num_workers=0 data.filter_overlong_prompts=False
actor_rollout_ref.model.use_remove_padding=False +actor_rollout_ref.model.override_config.attn_implementation=sdpa
actor_rollout_ref.actor.strategy=fsdp2 actor_rollout_ref.actor.optim.lr=1e-2
actor_rollout_ref.actor.ppo_mini_batch_size=4 actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8
actor_rollout_ref.actor.use_torch_compile=False actor_rollout_ref.actor.fsdp_config.use_torch_compile=False
+actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype=fp32
actor_rollout_ref.actor.checkpoint.save_contents=[model,hf_model]
{ROLLOUT}.n=4 {ROLLOUT}.log_prob_micro_batch_size_per_gpu=8 {ROLLOUT}.agent.num_workers=1
reward.num_workers=1 reward.custom_reward_function.path={Path(__file__).with_name("observer.py")}
transfer_queue.backend.SimpleStorage.num_data_storage_units=1
trainer.device=cpu trainer.logger=[console] trainer.total_training_steps=3 trainer.val_before_train=False
trainer.save_freq=1 trainer.checkpoint_callback_class={HERE}.observer.Observer
+ray_kwargs.ray_init.address=local +ray_kwargs.ray_init.include_dashboard=False
+ray_kwargs.ray_init.num_gpus=2 ray_kwargs.ray_init.num_cpus=16 +ray_kwargs.ray_init.object_store_memory=200000000
""".split()
_VARIABLES = LOOPBACK_ONLY | {
    "VERL_USE_EXTERNAL_MODULES": f"{HERE}.cpu_platform",
    "VERL_ENGINE_DEVICE": "cuda",  # the name under which verl registers its FSDP engine
    "PYTHONPATH": str(ROOT),
    "GLOO_SOCKET_IFNAME": "lo",
    "RES_OPTIONS": "attempts:0",  # or torch's store asks DNS for the name of loopback
    "HF_HUB_OFFLINE": "1",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}


def save_model(folder, family):
    save_random_model(folder, family)
    save_tokenizer(folder, "byte_level", chat_template=_TEMPLATE, eos_token="<|im_end|>", pad_token="<|im_end|>")
    return folder


def overrides_for(model):
    return [
        f"{ROLLOUT}.name=pdray",
        f"actor_rollout_ref.model.path={model}",
        f"{ROLLOUT}.dtype=float32",
        f"+{ROLLOUT}.engine_kwargs.pdray.kv_tokens=8192",
    ]


def configured(model, *overrides):
    """verl's own configuration, as its command line would give it."""
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", [*overrides_for(model), *overrides])


def train(folder, model, *overrides):
    """Returns each step's metrics, and what `Observer` saw."""
    row = {"data_source": "test", "reward_model": {"ground_truth": ""}}
    rows = [row | {"prompt": [{"role": "user", "content": f"say {i}"}], "extra_info": {"index": i}} for i in range(32)]
    pd.DataFrame(rows).to_parquet(data := folder / "prompts.parquet")
    paths = [f"data.train_files={data}", f"data.val_files={data}", f"trainer.default_local_dir={folder}/checkpoints"]
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *overrides_for(model), *_SMALL_RUN, *paths, *overrides]
    # Ray's head asks cloud metadata services where it is, unless its home has a cluster file.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    log = folder / "verl.log"
    with tempfile.TemporaryDirectory() as short, log.open("w") as output:  # Ray's sockets need a short path
        cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))  # which has the compiled kernels
        variables = os.environ | _VARIABLES | {"HOME": str(folder), "RAY_TMPDIR": short, "XDG_CACHE_HOME": cache}
        process = psutil.Popen(command, cwd=folder, env=variables, stdout=output, stderr=subprocess.STDOUT)
        try:
            assert process.wait() == 0, log.read_text()[-6000:]
        finally:
            for each in [*process.children(recursive=True), process] if process.is_running() else ():
                each.kill()
    lines = re.findall(r"step:\d+ - (.*actor/grad_norm.*)", log.read_text())
    number = r"(\S+?):(?:np\.\w+\()?(-?[\d.]+(?:e[-+]\d+)?)"
    metrics = [{name: float(value) for name, value in re.findall(number, line)} for line in lines]
    return metrics, [json.loads(line) for line in (folder / "engines.jsonl").read_text().splitlines()]
