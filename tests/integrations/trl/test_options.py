"""What the trainers refuse, and the launch that a configuration gives."""

import socket
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

import pdray
from pdray.integrations.trl import AsyncGRPOTrainer, GRPOTrainer
from pdray.integrations.trl.engines import launch_settings, takes_shards
from pdray.integrations.trl.options import check_trainer
from pdray.model.quantization_config import fp8_parameters
from pdray.protocol.settings import make_settings
from tests.integrations.trl.training import async_config, grpo_config, low_tokens, prompts

pytestmark = pytest.mark.clients


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repetition_penalty": 1.1}, "repetition_penalty=1.1.*set vllm_importance_sampling_correction=False"),
        ({"generation_kwargs": {"temperature": 0.5}}, "temperature=0.5"),
        ({"generation_kwargs": {"logit_bias": {5: 1}}}, "logit_bias="),
        ({"generation_kwargs": {"min_tokens": 2}}, "min_new_tokens=2"),
        ({"generation_kwargs": {"presence_penalty": 1}}, "presence_penalty=1"),
        (
            {"repetition_penalty": 2, "vllm_importance_sampling_correction": False, "off_policy_mask_threshold": 0.0},
            "repetition_penalty=2.*set off_policy_mask_threshold=None",
        ),
        ({"generation_kwargs": {"seed": 1}}, "cannot hold 'seed'"),
        ({"generation_kwargs": {"n": 2}}, "set the config's num_generations"),
        ({"generation_kwargs": {"structured_outputs": {}}}, "structured_outputs.*json_schema, regex"),
        ({"generation_kwargs": {"num_beams": 2}}, "num_beams.*no beam search"),
        ({"vllm_model_impl": "transformers"}, "vllm_model_impl"),
        ({"use_transformers_continuous_batching": True}, "use_transformers_continuous_batching"),
        ({"vllm_mode": "remote"}, "vllm_mode must be"),
    ],
)
def test_an_option_is_refused_by_name_before_the_model_loads(tmp_path, options, message):
    with pytest.raises(pdray.PdrayError, match=message):
        GRPOTrainer(str(tmp_path / "absent"), low_tokens, grpo_config(tmp_path, **options), prompts())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"engine": "name"}, "engine must come from pdray.launch or pdray.connect"),
        ({"engine_settings": {"config": "pdray.yaml"}}, "engine_settings cannot hold 'config'"),
        ({"engine_settings": {"max_model_len": 9}}, "equivalent is 'context_length'"),
        ({"train_dataset": prompts().add_column("image", [""] * 32)}, "cannot be used with images"),
    ],
)
def test_an_argument_is_refused_by_name(model, tmp_path, keywords, message):
    with pytest.raises(pdray.LaunchError, match=message):
        GRPOTrainer(model, low_tokens, grpo_config(tmp_path), **{"train_dataset": prompts()} | keywords)


@pytest.mark.parametrize(
    ("state", "is_quantized", "name"),
    [
        ({"deepspeed_plugin": object()}, False, "deepspeed"),
        ({"fsdp_plugin": SimpleNamespace(fsdp_version=1)}, False, "FSDP1"),
        ({}, True, "quantization_config"),
    ],
)
def test_what_needs_a_gpu_to_set_up_is_refused_by_name(state, is_quantized, name):
    accelerator = SimpleNamespace(state=SimpleNamespace(**{"deepspeed_plugin": None} | state))
    model = SimpleNamespace(is_quantized=is_quantized)
    with pytest.raises(pdray.LaunchError, match=f"cannot be used with {name}"):
        check_trainer(SimpleNamespace(accelerator=accelerator, model=model, train_dataset=prompts()))


def test_the_async_trainer_refuses_a_loop_for_vllm(model, tmp_path):
    class Custom(AsyncGRPOTrainer):
        loop_cls = AsyncRolloutLoop

    with pytest.raises(pdray.LaunchError, match="loop_cls must derive from pdray"):
        Custom(model, low_tokens, async_config(tmp_path), prompts(chat=True))


def test_a_server_that_is_absent_or_not_pdray_is_named(served, model, tmp_path):
    def connect(url):
        config = grpo_config(tmp_path, vllm_mode="server", vllm_server_base_url=url, vllm_server_timeout=1)
        GRPOTrainer(model, low_tokens, config, prompts())

    with socket.socket() as unheard, pytest.raises(pdray.EngineUnavailableError, match="no engine answers at http"):
        unheard.bind(("127.0.0.1", 0))
        connect(f"http://127.0.0.1:{unheard.getsockname()[1]}")
    with pytest.raises(pdray.EngineUnavailableError, match="does not answer as pdray does: /server_info gave 404"):
        connect(f"{served.url}/elsewhere")


@pytest.mark.parametrize(
    ("given", "gpus", "expected"),
    [
        ({}, "", {"device": "cpu", "prefill": 0, "decode": 1, "memory_fraction": 0.3}),
        ({}, "4567", {"gpu_ids": "4,5,6,7", "prefill": 0, "decode": 4, "memory_fraction": 0.3}),
        ({"tp": 2}, "4567", {"gpu_ids": "4,5,6,7", "tp": 2, "decode": 2}),
        ({"prefill": 1, "decode": 3}, "4567", {"gpu_ids": "4,5,6,7", "prefill": 1, "decode": 3}),
        ({"gpu_ids": [0]}, "4567", {"gpu_ids": "0", "decode": 1, "memory_fraction": None}),
        ({"device": "cpu"}, "4567", {"gpu_ids": None, "device": "cpu"}),
    ],
)
def test_a_launch_fills_the_trainers_gpus_unless_it_is_placed(given, gpus, expected):
    chosen = launch_settings({"tp": 1, "memory_fraction": 0.3}, given, list(gpus))
    settings = make_settings(chosen, needs_model=False)
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize("loopback", [True, False])
def test_shards_go_only_from_the_hosts_of_the_engines_cluster_and_not_to_fp8(served, loopback):
    deployment, here = replace(served._handle.connect().deployment, loopback=loopback), socket.gethostname()
    assert takes_shards(deployment, {here})
    assert not takes_shards(deployment, {here, "another-host"})
    in_fp8 = replace(deployment.spec, fp8_parameters=fp8_parameters(deployment.spec, {}))
    assert not takes_shards(replace(deployment, spec=in_fp8), {here})
