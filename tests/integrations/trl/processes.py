"""What each of two processes runs, for `test_processes.py`."""

import copy
import dataclasses
import json
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers import AutoTokenizer

import pdray
from pdray.integrations.trl import AsyncGRPOTrainer, GRPOTrainer
from tests.integrations.trl import training
from tests.integrations.trl.training import GAP, TOOL_CALL, async_config, grpo_config, logged, low_tokens, prompts
from tests.models import Oracle

CONTEXT = 1024


def look_up() -> str:
    """Gives the answer."""
    return "yes " * 40


def with_sleep(model, folder):
    """Groups of four, three to a step, so one is split between the processes."""
    options = {"vllm_enable_sleep_mode": True, "vllm_tensor_parallel_size": 2, "vllm_max_model_length": CONTEXT}
    config = grpo_config(folder, per_device_train_batch_size=6, **options)
    trainer = GRPOTrainer(model, low_tokens, config, prompts())
    trainer.train()
    seen = {"gaps": logged(trainer, GAP), "grad_norms": logged(trainer, "grad_norm")}
    return trainer, seen | {"asleep": trainer.engine and trainer.engine.is_sleeping}


def with_tools(model, folder, engine):
    """Each turn is one token, a tool call or the end. So the processes' loops differ, and some fill the context."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    call, lengths = tokenizer.convert_tokens_to_ids(TOOL_CALL), []
    sampling = {"max_tokens": 1, "temperature": 100, "logit_bias": {call: 10_200, tokenizer.eos_token_id: 10_000}}

    def reward(completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        return low_tokens(completion_ids)

    options = {"max_completion_length": 2000, "vllm_importance_sampling_correction": False}
    config = grpo_config(folder, max_steps=1, generation_kwargs=sampling, **options)
    trainer = GRPOTrainer(model, reward, config, prompts(chat=True), tools=[look_up], engine=engine)
    trainer.train()
    return {"lengths": lengths, "calls": logged(trainer, "tools/call_frequency")}


def with_shards(trainer, model, *, gathered=False, lora=False):
    """accelerate sets up FSDP only on GPUs, so this shards a model itself. Its second update has a bad name."""
    generation, oracle = trainer.vllm_generation, Oracle(model)
    policy, mesh = oracle.model, torch.distributed.init_device_mesh("cpu", (2,))
    torch.manual_seed(2 * gathered + lora)  # so that the engine does not hold these weights already
    policy.lm_head.weight.data += 0.1 * torch.randn_like(policy.lm_head.weight)
    layers = policy.model.layers
    if lora:
        policy = get_peft_model(policy, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    oracle.model = copy.deepcopy(policy)
    for module in *layers, policy:
        fully_shard(module, mesh=mesh)
    with torch.no_grad():
        policy(torch.tensor([[7]]))  # as an evaluation does, which leaves the root's parameters whole

    opened = generation._updater._engine
    assert opened.takes_shards
    whole = patch.object(DTensor, "full_tensor", autospec=True, side_effect=DTensor.full_tensor)
    changes = {"_engine": dataclasses.replace(opened, takes_shards=not gathered)}
    with patch.object(generation, "model", policy), patch.multiple(generation._updater, **changes), whole as gathers:
        generation.sync_weights()
        prompt = [7, 8, 9 + trainer.accelerator.process_index]
        _, (token_ids,), (logprobs,), _, _ = generation.generate([prompt], None, 1)
        gap = (torch.tensor(logprobs)[:, 0] - torch.tensor(oracle.logprobs(prompt, token_ids))).abs().max()

        stray = distribute_tensor(torch.ones(2), mesh, [Shard(0)])
        layers[0].register_parameter("stray", torch.nn.Parameter(stray))
        with pytest.raises(pdray.PdrayError) as refusal:
            generation.sync_weights()
    return {"gap": gap.item(), "gathers": gathers.call_count, "refusal": f"{refusal.typename}: {refusal.value}"}


def asynchronously(model, folder, engine):
    with training.async_trainer_on_cpu():
        trainer = AsyncGRPOTrainer(model, low_tokens, async_config(folder), prompts(chat=True), engine=engine)
        trainer.train()
    return {"gaps": logged(trainer, GAP), "version": engine and engine.weight_version}


def main(model, folder):
    trainer, slept = with_sleep(model, folder)
    seen = {"sleep": slept}
    for name, gathered in ("shards", False), ("gathered", True):
        seen[name] = [with_shards(trainer, model, gathered=gathered, lora=lora) for lora in (False, True)]
    seen["tools"] = with_tools(model, folder, trainer.engine)
    seen["async"] = asynchronously(model, folder, trainer.engine)
    (Path(folder) / f"{trainer.accelerator.process_index}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
