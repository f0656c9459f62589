"""The small seeded model that the check serves, with transformers as the oracle for it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from pdray.model.fp8 import FP8
from pdray.protocol.geometry import DType
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.quantization import FP8_BLOCK
from pdray.protocol.settings import Settings

VOCABULARY = 512
CONTEXT = 2048


def config_for(settings: Settings, model: ModelSpec | None) -> Any:
    """One that the settings' ranks can divide, with experts and recurrent layers if the user's model has them."""
    ranks = math.lcm(2, *(len(settings.shards(role)) for role in ("prefill", "decode")))
    has_experts = settings.dp_attention > 1 or bool(model and model.num_experts)
    experts = {"num_experts": 2 * ranks, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
    family, sizes = ("qwen3_moe", experts) if has_experts else ("qwen3", {})
    if model and model.num_state_heads:
        family = "qwen3_5_moe_text" if has_experts else "qwen3_5_text"
        sizes |= {"full_attention_interval": 2, "linear_num_key_heads": ranks, "linear_num_value_heads": 2 * ranks}
    return AutoConfig.for_model(
        family,
        vocab_size=VOCABULARY,
        max_position_embeddings=CONTEXT,
        num_hidden_layers=2,
        hidden_size=128,
        intermediate_size=128 * ranks,
        num_attention_heads=2 * ranks,
        num_key_value_heads=ranks,
        head_dim=64,
        tie_word_embeddings=False,
        **sizes,
    )


class RandomModel:
    """Every tensor visibly affects its logits."""

    def __init__(self, folder: Path, config: Any, seed: int, stored_as: DType, for_fp8: bool = False) -> None:
        transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self.folder = folder
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            # With the usual rates of decay, a recurrent state would fade too soon for its loss to show.
            mean = -3 if name.endswith("A_log") else parameter.data
            values = noise * 1.5 / parameter.shape[-1] ** 0.5 if parameter.ndim > 1 else mean + 0.2 * noise
            if for_fp8 and parameter.ndim > 1:
                values = _exact_in_fp8(values)
            parameter.data = values.bfloat16().float()  # so that every type holds the same weights
        model.to(getattr(torch, stored_as)).save_pretrained(folder)
        self._models: dict[DType, Any] = {}

    @torch.inference_mode()
    def logprobs(self, prompt: Sequence[int], output: Sequence[int], dtype: DType = "float32") -> torch.Tensor:
        """Those that transformers gives the output's tokens."""
        if dtype not in self._models:
            self._models[dtype] = AutoModelForCausalLM.from_pretrained(self.folder, dtype=getattr(torch, dtype))
        logits = self._models[dtype](torch.tensor([[*prompt, *output]])).logits[0, len(prompt) - 1 : -1]
        logprobs: torch.Tensor = logits.float().log_softmax(1)[range(len(output)), list(output)]
        return logprobs


def _exact_in_fp8(matrices: torch.Tensor) -> torch.Tensor:
    """Values near these that quantising leaves as they are, so that transformers is still the oracle."""
    largest = torch.finfo(FP8).max
    scale = (matrices.abs().max() / largest).log2().floor().exp2()
    values = (matrices / scale).clamp(-largest, largest).to(FP8).float()
    values[..., :: FP8_BLOCK // 2, ::FP8_BLOCK] = largest  # in every block, also of an expert's gate and up apart
    return values * scale
