"""Qwen3's real shapes, and what a step of each must read and compute in bfloat16."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PretrainedConfig, Qwen3_5MoeTextConfig, Qwen3Config, Qwen3MoeConfig

from benchmarks.gpu_setup import DEVICE, REHEARSAL, scaled
from pdray.model.config import RunnerConfig
from pdray.model.description import read_spec
from pdray.protocol.geometry import PAGE_TOKENS, default_logits_dtype, pages_for

HEAD_DIM = 128


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    mlp: int  # of each expert, if there are any
    heads: int
    kv_heads: int = 8
    tied: bool = False
    experts: int = 0
    experts_per_token: int = 0
    vocabulary: int = 151_936

    @property
    def mlp_weights(self) -> int:
        return 3 * self.hidden * self.mlp

    @property
    def layer_weights(self) -> int:
        """Those that every token uses, which leaves out the experts."""
        attention = 2 * self.hidden * HEAD_DIM * (self.heads + self.kv_heads)
        return self.layers * (attention + (self.experts * self.hidden if self.experts else self.mlp_weights))

    @property
    def bytes_per_step(self) -> int:
        return 2 * (self.layer_weights + self.vocabulary * self.hidden)

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.layers * 2 * self.kv_heads * HEAD_DIM

    def prefill_flops(self, length: int) -> int:
        return 2 * self.layer_weights * length + 2 * self.layers * self.heads * HEAD_DIM * length**2

    def config(self) -> PretrainedConfig:
        common = {
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": HEAD_DIM,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 16_384,
        }
        if not self.experts:
            return Qwen3Config(**common)
        routing = {"num_experts": self.experts, "num_experts_per_tok": self.experts_per_token, "norm_topk_prob": True}
        return Qwen3MoeConfig(**common, **routing, moe_intermediate_size=self.mlp)


def _fitted(shape: Shape) -> Shape:
    if not REHEARSAL:
        return shape
    heads = {"heads": shape.heads // shape.kv_heads, "kv_heads": 1}
    return replace(shape, layers=2, hidden=scaled(shape.hidden), mlp=scaled(shape.mlp), vocabulary=512, **heads)


SMALL = _fitted(Shape(28, 1024, 3072, 16, tied=True))  # Qwen3-0.6B
LARGE = _fitted(Shape(36, 4096, 12288, 32))  # Qwen3-8B
SPARSE = _fitted(Shape(48, 2048, 768, 32, kv_heads=4, experts=128, experts_per_token=8))  # Qwen3-30B-A3B

_FEW_HEADS = {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
_SHRUNK = _FEW_HEADS | {"num_hidden_layers": 4, "hidden_size": 128, "num_experts": 16, "vocab_size": 512}
# transformers' defaults are those of Qwen3.5-35B-A3B.
HYBRID = Qwen3_5MoeTextConfig(quantization_config={"quant_method": "fp8"}, **(_SHRUNK if REHEARSAL else {}))


@contextlib.contextmanager
def checkpoint(shape: Shape) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        with torch.device(DEVICE):
            AutoModelForCausalLM.from_config(shape.config(), dtype=torch.bfloat16).save_pretrained(folder)
        yield folder


def runner_config(config: PretrainedConfig, requests: int, context: int) -> RunnerConfig:
    """For benchmarks below the engine, which fill in their own weights and KV."""
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        spec = read_spec(Path(folder))  # `describe` would ask for weights
    return RunnerConfig(
        spec=spec,
        device=DEVICE,
        dtype="bfloat16",
        logits_dtype=default_logits_dtype(DEVICE, "bfloat16"),
        max_sequences=requests,
        max_step_tokens=requests,
        context_length=context,
        memory_bytes=1 << 30 if REHEARSAL else torch.cuda.get_device_properties(0).total_memory,
        kv_tokens=requests * pages_for(context) * PAGE_TOKENS,
        threads=1,
        decodes=True,
        host_memory_bytes=1 << 40,  # no update comes, so the room to stage one need not exist
    )
