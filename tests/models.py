"""Small random checkpoints, with transformers as the oracle for them."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from pdray.model.families import registry

FAMILIES = tuple(family.MODEL_TYPES[0] for family in registry.FAMILIES)
HYBRID = "qwen3_5_moe_text"

_SMALL = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
# No two of these sizes are equal, so none can stand in for another unnoticed.
_DELTA = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_FAMILY = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": None},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": _EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 40},
    "qwen3_next": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 40},
}


def save_random_model(folder: str | Path, family: str = "llama", seed: int = 0, **config_overrides) -> Path:
    """Saves a float32 model with no tokenizer, in which every tensor visibly affects the logits."""
    config = AutoConfig.for_model(family, **deepcopy(_SMALL | _FAMILY[family] | config_overrides))  # it edits them
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):  # with the usual rates a state fades in a few tokens, and a lost one would pass
            parameter.data = -4 * torch.rand(parameter.shape, generator=generator)
        elif parameter.ndim >= 2:
            parameter.data = noise * 1.5 / parameter.shape[-1] ** 0.5
        else:
            parameter.data = noise * 0.2 + (parameter.data if "norm" in name else 0)  # 1, or 0 if the norm adds 1
    model.save_pretrained(folder)
    return Path(folder)


class Oracle:
    """A checkpoint in transformers, in float32."""

    def __init__(self, folder: str | Path) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()

    @torch.inference_mode()
    def logprobs(self, prompt_ids: Sequence[int], output_ids: Sequence[int], temperature: float = 1.0) -> list[float]:
        """The logprob of each output token; at temperature 0, from the raw logits."""
        logits = self.model(torch.tensor([[*prompt_ids, *output_ids]]), logits_to_keep=len(output_ids) + 1).logits
        logprobs = (logits[0, :-1] / (temperature or 1.0)).log_softmax(-1)
        return logprobs[range(len(output_ids)), list(output_ids)].tolist()

    @torch.inference_mode()
    def routes(self, token_ids: Sequence[int]) -> list[list[list[int]]]:
        """The experts that the routers choose, as [position, expert layer, choice]."""
        chosen = []
        routers = [module for name, module in self.model.named_modules() if name.endswith(".mlp.gate")]
        hooks = [router.register_forward_hook(lambda _, __, outputs: chosen.append(outputs[-1])) for router in routers]
        self.model(torch.tensor([list(token_ids)]), logits_to_keep=1)
        for hook in hooks:
            hook.remove()
        return torch.stack(chosen, 1).tolist()
