"""TRL's GRPOTrainer on real engines, in one process."""

from unittest.mock import patch

import httpx
import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

import pdray
from pdray.integrations.trl import GRPOTrainer
from tests.adapters import watching_writes
from tests.engines import in_background, queued, wait_until
from tests.integrations.trl.training import GAP, TOLERANCE, assert_agreed, grpo_config, logged, low_tokens, prompts

pytestmark = pytest.mark.clients


@pytest.fixture
def make(served, model, tmp_path):
    def make_trainer(reward=low_tokens, keywords=None, **options):
        keywords = {"engine": served, "train_dataset": prompts()} | (keywords or {})
        return GRPOTrainer(model, reward, grpo_config(tmp_path, **options), **keywords)

    return make_trainer


def test_it_launches_an_engine_for_the_model_in_memory(shared_ray, model, tmp_path):
    policy = AutoModelForCausalLM.from_pretrained(model, rms_norm_eps=0.1)
    policy.resize_token_embeddings(520)
    config = grpo_config(tmp_path, temperature=0.7, vllm_max_model_length=40, max_completion_length=None)
    trainer = GRPOTrainer(policy, low_tokens, config, prompts())
    with trainer.engine as engine:
        trainer.train()
        assert (engine.weight_version, engine.is_sleeping) == ("2", False)
        assert [node["role"] for node in engine.nodes()] == ["decode"]
    assert_agreed(trainer)
    assert 30 < max(logged(trainer, "completions/max_length")) < 40
    assert logged(trainer, "sampling/importance_sampling_ratio/mean") == pytest.approx([1] * 3, abs=TOLERANCE)


def test_the_logged_gap_shows_an_engine_that_was_not_updated(make):
    trainer = make(max_steps=2)
    trainer.vllm_generation.sync_weights()
    trainer.vllm_generation.sync_weights = lambda: None
    trainer.train()
    first, second = logged(trainer, GAP)
    assert first < TOLERANCE < 100 * TOLERANCE < second


def test_server_mode_connects_to_the_engine_at_that_port(make, served):
    trainer = make(keywords={"engine": None}, vllm_mode="server", vllm_server_port=httpx.URL(served.url).port)
    with trainer.engine:
        assert trainer.engine.name == served.name
        trainer.train()
    assert_agreed(trainer)
    assert served.weight_version == "2"


def test_the_engine_sleeps_except_in_rollouts_even_between_those_of_one_step(make, served):
    states = []

    def reward(**arguments):
        states.append(served.status()["weights_dropped"])
        return low_tokens(**arguments)

    keywords = {"eval_dataset": prompts().select(range(4))}
    trainer = make(reward, keywords, vllm_enable_sleep_mode=True, per_device_eval_batch_size=8)
    trainer.train()
    trainer.evaluate()
    assert states == [True] * 5
    assert_agreed(trainer)
    assert logged(trainer, f"eval_{GAP}")[0] < TOLERANCE


@pytest.mark.parametrize("use_dora", [False, True])
def test_only_a_lora_adapter_is_sent_unless_the_trainer_must_merge_it(make, served, use_dora):
    dropped, sent = [], []

    def reward(**arguments):
        dropped.append(served.status()["weights_dropped"])
        sent.append(bool(names))
        names.clear()
        return low_tokens(**arguments)

    keywords = {"peft_config": LoraConfig(r=4, target_modules="all-linear", use_dora=use_dora)}
    trainer = make(reward, keywords, vllm_enable_sleep_mode=True, beta=0.1)
    served.sleep(2)
    with watching_writes() as names:
        trainer.train()
    assert_agreed(trainer)
    assert (dropped, sent) == ([use_dora] * 3, [True, use_dora, use_dora])


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.8, "temperature": 0.7},
        {"top_k": 5},
        {"generation_kwargs": {"min_p": 0.2}},
        {"vllm_structured_outputs_regex": "[a-m ]{40}"},
    ],
)
def test_with_a_filter_both_sides_take_logprobs_over_its_masks(make, options, caplog):
    trainer = make(**options)
    trainer.train()
    assert_agreed(trainer)
    assert "biased" not in caplog.text
    _, (completion,), _, _, (masks,) = trainer.vllm_generation.generate([[7, 8, 9]], None, 1)
    assert all(token in mask and len(mask) < 400 for token, mask in zip(completion, masks, strict=True))


def test_a_filter_is_refused_with_a_rollout_func(make):
    with pytest.raises(pdray.LaunchError, match=r"no sampling masks from a rollout_func, so with top_p=0\.9"):
        make(keywords={"rollout_func": print}, top_p=0.9)


def test_a_seed_repeats_a_run_and_a_groups_samples_differ(make):
    def completions(seed):
        seen = []
        make(lambda completion_ids, **_: seen.extend(completion_ids) or [0.0] * 8, max_steps=1, seed=seed).train()
        return seen

    first = completions(1)
    assert first == completions(1) != completions(2)
    assert len(set(map(tuple, first))) == 8


def test_a_resumed_run_samples_from_the_checkpoints_weights(make, served):
    make(max_steps=2, save_strategy="steps", save_steps=2).train()
    trainer = make()
    trainer.train(resume_from_checkpoint=True)
    assert_agreed(trainer)
    assert served.weight_version == "2"


def test_a_rollout_func_finds_the_engine_awake_and_updated(make):
    def rollout(texts, trainer):
        prompt_ids = trainer.processing_class(texts).input_ids
        results = trainer.engine.generate(prompt_ids, {"max_new_tokens": 8})
        completion_ids, logprobs = zip(*((result.token_ids, result.logprobs) for result in results), strict=True)
        return {"prompt_ids": prompt_ids, "completion_ids": list(completion_ids), "logprobs": list(logprobs)}

    trainer = make(keywords={"rollout_func": rollout}, vllm_enable_sleep_mode=True)
    trainer.train()
    assert_agreed(trainer)


def test_filters_and_generation_kwargs_apply_without_the_correction(make):
    options = {"top_k": 1, "generation_kwargs": {"max_tokens": 5}, "vllm_importance_sampling_correction": False}
    trainer = make(**options)
    trainer.vllm_generation.sync_weights()
    completions = trainer.vllm_generation.generate([[7, 8, 9]] * 2, None, 2)[1]
    greedy = trainer.model.generate(torch.tensor([[7, 8, 9]]), do_sample=False, max_new_tokens=5)
    assert completions == [greedy[0, 3:].tolist()] * 2


def test_an_aborted_rollout_is_an_error_and_not_a_sample(make, served):
    generation = make(max_completion_length=2000, generation_kwargs={"ignore_eos": True, "stop_token_ids": []})
    generation = generation.vllm_generation
    generation.sync_weights()
    rollout = in_background(generation.generate, [[7, 8, 9]], None, 1)
    wait_until(lambda: queued(served, "running"))
    served.abort_all()
    with pytest.raises(pdray.EngineUnavailableError, match="a rollout was aborted: aborted on request"):
        rollout.result()


def test_an_image_from_a_tool_is_refused(make):
    with pytest.raises(pdray.InvalidRequestError, match="cannot be used with images"):
        make().vllm_generation.generate([[7], [8]], [None, [object()]], 1)


def test_another_type_than_the_trainers_is_warned_of(served, model, tmp_path, caplog):
    config = grpo_config(tmp_path, model_init_kwargs={"dtype": "bfloat16"})
    GRPOTrainer(model, low_tokens, config, prompts(), engine=served)
    assert "the engine computes in float32 but the trainer in bfloat16" in caplog.text


@pytest.mark.parametrize("is_cast", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_launch_follows_the_types_of_the_trainers_products(model, tmp_path, autocast, is_cast):
    """A tied head that is cast takes the embedding with it."""
    policy = AutoModelForCausalLM.from_pretrained(model, dtype="float32" if autocast else "bfloat16")
    policy.config.tie_word_embeddings, policy.lm_head.weight = True, policy.model.embed_tokens.weight
    config = grpo_config(tmp_path, bf16=autocast, cast_lm_head_to_fp32=is_cast)
    with patch("pdray.launch", side_effect=InterruptedError) as launch, pytest.raises(InterruptedError):
        GRPOTrainer(policy, low_tokens, config, prompts())
    settings = launch.call_args.kwargs
    assert (settings["dtype"], settings.get("logits_dtype")) == ("bfloat16", "float32" if is_cast else None)


def test_it_trains_in_bfloat16_with_a_float32_head_on_both_sides(shared_ray, model, tmp_path, caplog):
    config = grpo_config(tmp_path, bf16=True, cast_lm_head_to_fp32=True, max_steps=2)
    trainer = GRPOTrainer(model, low_tokens, config, prompts())
    with trainer.engine:
        trainer.train()
    assert [TOLERANCE < gap < 0.25 for gap in logged(trainer, GAP)] == [True, True]
    assert "the engine" not in caplog.text


def test_coarser_logits_than_the_trainers_are_warned_of(shared_ray, model, tmp_path, caplog):
    config = grpo_config(tmp_path, bf16=True, cast_lm_head_to_fp32=True)
    GRPOTrainer(model, low_tokens, config, prompts(), engine_settings={"logits_dtype": "bfloat16"}).engine.close()
    assert "logits are in bfloat16 but the trainer's in float32; launch it with logits_dtype=float32" in caplog.text
