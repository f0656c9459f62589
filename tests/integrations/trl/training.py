"""A small model, a task and configurations for TRL's trainers."""

from types import SimpleNamespace
from unittest.mock import patch

import torch
from datasets import Dataset
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoTokenizer
from trl import AsyncGRPOConfig, GRPOConfig
from trl.chat_template_utils import qwen2_5_chat_template
from trl.trainer import async_grpo_trainer

from tests.models import save_random_model
from tests.trained_tokenizers import save_tokenizer

TOLERANCE = 1e-3
GAP = "sampling/sampling_logp_difference/max"
TOOL_CALL = '<tool_call>\n{"name": "look_up", "arguments": {}}\n</tool_call>'
_SHARED = {
    "use_cpu": True,
    "bf16": False,
    "learning_rate": 1e-2,  # so that one step moves the logprobs by far more than the tolerance
    "max_steps": 3,
    "num_generations": 4,
    "max_completion_length": 8,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def save_model(folder):
    """Its tokenizer has a whole tool call as one token."""
    save_tokenizer(save_random_model(folder), "byte_level", chat_template=qwen2_5_chat_template, eos_token="<|im_end|>")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([TOOL_CALL])
    tokenizer.save_pretrained(folder)
    return str(folder)


def prompts(*, chat=False):
    texts = [f"{'say yes or no ' * (index % 3)}{index}" for index in range(32)]
    return Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] if chat else text for text in texts]})


def low_tokens(completion_ids, **_):
    return [-sum(ids) / len(ids) / 512 for ids in completion_ids]


def grpo_config(folder, **options):
    return GRPOConfig(str(folder), **_SHARED | {"per_device_train_batch_size": 8} | options)


def async_config(folder, **options):
    return AsyncGRPOConfig(str(folder), **_SHARED | {"token_budget": 512, "max_concurrent_rollouts": 16} | options)


def logged(trainer, key):
    return [log[key] for log in trainer.state.log_history if key in log]


def assert_agreed(trainer, steps=3):
    """The weights moved at every step, and the engine's logprobs were the trainer's."""
    assert len(logged(trainer, GAP)) == steps
    assert max(logged(trainer, GAP)) < TOLERANCE
    assert min(logged(trainer, "grad_norm")) > 0


def async_trainer_on_cpu():
    """TRL's async trainer asks for FlashAttention and for its GPU's name. This gives it torch's attention, and none."""
    flash = SimpleNamespace(flash_attn_varlen_func=_varlen_attention)
    return patch.multiple(async_grpo_trainer, _flash_attn=lambda: flash, get_peak_flops_per_device=lambda *_: None)


def _varlen_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    lengths = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist(), cu_seqlens_k.diff().tolist()
    segments = (each.transpose(0, 1).split(sizes, 1) for each, sizes in zip((query, key, value), lengths, strict=True))
    outputs = [
        scaled_dot_product_attention(
            q, k, v, causal_lower_right(q.shape[1], k.shape[1]), scale=softmax_scale, enable_gqa=True
        )
        for q, k, v in zip(*segments, strict=True)
    ]
    return torch.cat(outputs, 1).transpose(0, 1)
