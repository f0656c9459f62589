"""TRL's AsyncGRPOTrainer on a real engine."""

import math

import pytest
from peft import LoraConfig

from pdray.integrations.trl import AsyncGRPOTrainer
from tests.engines import in_background, queued, total, wait_until
from tests.integrations.trl.training import (
    GAP,
    TOLERANCE,
    async_config,
    async_trainer_on_cpu,
    logged,
    low_tokens,
    prompts,
)
from tests.models import Oracle

pytestmark = pytest.mark.clients


@pytest.fixture(autouse=True)
def on_cpu():
    with async_trainer_on_cpu():
        yield


def assert_serves(engine, policy):
    (result,) = engine.generate([7, 8, 9], {"max_new_tokens": 8})
    assert result.logprobs == pytest.approx(policy.logprobs([7, 8, 9], result.token_ids), abs=TOLERANCE)


def test_updates_land_in_place_while_requests_are_in_flight(served, model, tmp_path):
    options = {"max_steps": 8, "max_completion_length": 200, "token_budget": 768, "learning_rate": 1e-3}
    config = async_config(tmp_path, vllm_server_base_url=served.url, temperature=0.8, max_staleness=8, **options)
    trainer = AsyncGRPOTrainer(model, low_tokens, config, prompts(chat=True))
    with trainer.engine:
        trainer.train()
        assert served.weight_version == str(trainer.model_version) == "9"  # one update comes before the first step
        bystander = in_background(served.generate, [7, 8, 9], {"max_new_tokens": 2000, "ignore_eos": True})
        wait_until(lambda: queued(served, "running"))
        trainer._sync_weight()

    (result,) = bystander.result()
    assert ([span.version for span in result.weight_versions], result.num_retractions) == (["9", "10"], 0)
    assert logged(trainer, GAP)[0] < TOLERANCE
    assert max(logged(trainer, "rollout/mixed_version_frac")) > 0
    assert all(0 < mass < 1 for mass in logged(trainer, "sampling/sampler_mass"))
    wait_until(lambda: total(served, "load") == 0)
    trainer.save_model(tmp_path / "trained")
    assert_serves(served, Oracle(tmp_path / "trained"))


@pytest.mark.parametrize("options", [{"top_p": 0.8}, {"min_p": 0.2, "score_centering": False}])
def test_with_a_filter_both_sides_take_logprobs_over_its_masks(served, model, tmp_path, options):
    config = async_config(tmp_path, max_steps=1, top_k=50, **options)
    trainer = AsyncGRPOTrainer(model, low_tokens, config, prompts(chat=True), engine=served)
    trainer.train()
    assert logged(trainer, GAP)[0] < TOLERANCE
    assert 0 < logged(trainer, "grad_norm")[0] < math.inf


def test_it_launches_an_engine_and_merges_a_lora_adapter(shared_ray, model, tmp_path):
    config = async_config(tmp_path, token_budget=None, score_centering=False)
    keywords = {"peft_config": LoraConfig(r=4, target_modules="all-linear"), "engine_settings": {"context_length": 256}}
    trainer = AsyncGRPOTrainer(model, low_tokens, config, prompts(chat=True), **keywords)
    with trainer.engine as engine:
        trainer.train()
        assert config.token_budget == 256
        assert min(logged(trainer, "grad_norm")) > 0
        trainer.model.merge_and_unload().save_pretrained(tmp_path / "trained")
        assert_serves(engine, Oracle(tmp_path / "trained"))
