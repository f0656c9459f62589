"""What the tests of a GPU engine share. Under `REHEARSE=1` the same bodies run on a CPU, at small sizes."""

import os

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engines import Checkpoint, launch
from tests.models import save_random_model

REHEARSAL = os.environ.get("REHEARSE") == "1"
DEVICE = "cpu" if REHEARSAL else "cuda"
MARKS = [pytest.mark.gpu(rehearsed=REHEARSAL)]

_WIDE = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 4, "vocab_size": 32_000}
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}


class BFloat16Checkpoint(Checkpoint):
    """Random weights at Qwen3-0.6B's width."""

    def __init__(self, folder, seed):
        save_random_model(folder, "qwen3", seed, **({} if REHEARSAL else _WIDE | _HEADS))
        self._rounded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        super().__init__(folder / "bfloat16")
        self._rounded.save_pretrained(self.folder)

    def assert_accurate(self, prompts, results):
        """About as near to float32 as transformers is in bfloat16, on average and at worst."""
        own, theirs = [], []
        for prompt, result in zip(prompts, results, strict=True):
            assert result.finish_reason.type == "length"
            exact = np.array(self.oracle.logprobs(prompt, result.token_ids))
            own += list(abs(result.logprobs - exact))
            theirs += list(abs(self._logprobs(prompt, result.token_ids) - exact))
        assert len(own) >= 64, "too few tokens for two sets of rounding errors to be compared"
        assert np.mean(own) < 2 * np.mean(theirs)
        assert np.max(own) < 3 * np.max(theirs)

    @torch.inference_mode()
    def _logprobs(self, prompt, output):
        with torch.inference_mode(False):
            model = self._rounded.to(DEVICE)
        logits = model(torch.tensor([prompt + output], device=DEVICE), logits_to_keep=len(output) + 1).logits
        return logits[0, :-1].float().log_softmax(1)[range(len(output)), output].cpu().numpy()


def launch_in_bfloat16(checkpoint, **settings):
    return launch(checkpoint, device=DEVICE, dtype="bfloat16", max_running_requests=32, **settings)
