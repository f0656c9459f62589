"""Each of verl's rollout options reaches the engine, or is refused by name."""

import dataclasses
import re

import pytest
import verl
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import RolloutConfig
from verl.workers.rollout.replica import get_rollout_replica_class

from pdray.integrations.verl import options
from pdray.integrations.verl.launching import launch_settings
from pdray.protocol.errors import SettingsError
from pdray.protocol.settings import make_settings
from tests.integrations.verl.training import ROLLOUT, configured
from tests.pages import ROOT

pytestmark = pytest.mark.clients

GPUS = ["10.0.0.5:2", "10.0.0.5:3"]


def settings_for(model, overrides, *, device="cuda", is_shared=True, **role):
    """Makes the checks of a launch, in their order. An override that starts with `model.` is not the rollout's."""
    placed = [
        re.sub(r"^([+~]?)", rf"\1{ROLLOUT}.", each).replace("rollout.model.", "model.") for each in overrides.split()
    ]
    config = configured(model, *placed).actor_rollout_ref
    replica = get_rollout_replica_class("pdray")(0, config.rollout, config.model, **role)
    settings = launch_settings(replica.config, device, GPUS, is_shared=is_shared)
    options.check_model(replica.config, omega_conf_to_dataclass(config.model))
    return make_settings({"model": model, **settings})


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", {"gpu_ids": ",".join(GPUS), "memory_fraction": 0.5, "tp": 2, "start_asleep": True, "load_weights": False}),
        ("free_cache_engine=False +enable_sleep_mode=False", {"start_asleep": False}),
        (
            "data_parallel_size=3 +engine_kwargs.pdray.prefill=1 +engine_kwargs.pdray.decode=2",
            {"prefill": 1, "decode": 2},
        ),
        ("tensor_model_parallel_size=1 data_parallel_size=2", {"tp": 1, "decode": 2, "prefill": 0}),
        ("tensor_model_parallel_size=1 data_parallel_size=2 expert_parallel_size=2", {"dp_attention": 2, "decode": 1}),
        ("max_model_len=99 max_num_seqs=7", {"context_length": 99, "max_running_requests": 7}),
        ("max_num_batched_tokens=64 quantization=fp8", {"chunk_tokens": 64, "quantization": "fp8"}),
        ("load_format=safetensors model.lora_rank=8 model.lora.merge=True", {"load_weights": True}),
        ("top_p=0.9 logprobs_mode=null prometheus.enable=True +engine_kwargs.pdray.port=0", {"port": 0}),
    ],
)
def test_options_become_settings(dense, overrides, expected):
    settings = settings_for(dense, overrides)
    assert {name: getattr(settings, name) for name in expected} == expected


def test_an_engine_on_separate_gpus_starts_awake_with_its_own_share(dense):
    settings = settings_for(dense, "+standalone_gpu_memory_utilization=0.85", is_shared=False)
    assert (settings.start_asleep, settings.memory_fraction, settings.gpu_ids) == (False, 0.85, ",".join(GPUS))


@pytest.mark.parametrize(
    "overrides",
    [
        "pipeline_model_parallel_size=2",
        "full_determinism=True",
        "enforce_eager=True",
        "cudagraph_capture_sizes=[1]",
        "enable_chunked_prefill=False",
        "scheduling_policy=priority",
        "quantization=torchao",
        "quantization_config_file=a.json",
        "+limit_images=1",
        "+sglang_engine_mode=server",
        "over_sample_rate=0.1",
        "+repetition_penalty=1.1",
        "do_sample=False",
        "load_format=sharded_state",
        "load_format=auto +model.override_config.rms_norm_eps=0.1",
        "expert_parallel_size=2",
        "+enable_sleep_mode=False",
        "prometheus.enable=True",
        "profiler.enable=True",
        "checkpoint_engine.backend=delta_sharded",
        "enable_rollout_routing_replay=True",
        "logprobs_mode=processed_logprobs top_p=0.9",
        "logprobs_mode=raw_logprobs temperature=0.7",
        "logprobs_mode=raw_logits",
        "model.lora.merge=False model.lora_rank=8",
    ],
)
def test_the_first_of_these_options_is_refused_by_name(dense, overrides):
    with pytest.raises(SettingsError, match=overrides.lstrip("+").partition("=")[0]):
        settings_for(dense, overrides)


@pytest.mark.parametrize(
    ("overrides", "keywords", "named"),
    [
        ("+engine_kwargs.vllm.swap_space=4", {}, "engine_kwargs.vllm"),
        ("+engine_kwargs.pdray.gpus=4", {}, "cannot hold 'gpus'"),
        ("+engine_kwargs.pdray.kv_token=64", {}, "kv_token"),
        ("+server.timeout=1", {}, "rollout.server"),
        ("agent.custom_async_server.path=a.py", {}, "agent.custom_async_server"),
        ("model.mtp.enable=True model.mtp.enable_rollout=True", {}, "mtp.enable_rollout"),
        ("~qat +qat.enable=True", {}, "qat.enable"),
        ("", {"device": "npu"}, "npu"),
        ("", {"is_reward_model": True}, "reward model"),
        ("", {"is_teacher_model": True}, "teacher model"),
    ],
)
def test_other_refusals_name_their_cause(dense, overrides, keywords, named):
    with pytest.raises(SettingsError, match=named):
        settings_for(dense, overrides, **keywords)


def test_another_release_is_refused_by_its_number(dense, monkeypatch):
    monkeypatch.setattr(verl, "__version__", "0.90.0")
    with pytest.raises(SettingsError, match=r"needs verl 0\.9, not 0\.90\.0"):
        settings_for(dense, "")


def test_the_page_accounts_for_every_option():
    named = set(re.findall(r"`(\w+)", (ROOT / "docs/verl.md").read_text()))
    assert {field.name for field in dataclasses.fields(RolloutConfig)} - named == {"_target_"}
