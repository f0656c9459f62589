"""What the tests of Triton kernels share. They run on a GPU, or in the interpreter if that is on."""

import os

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
MARKS = [] if INTERPRETED else [pytest.mark.gpu]
SLOW_IF_INTERPRETED = [pytest.mark.long] if INTERPRETED else []
TOLERANCES = {"float32": 2e-5, "float16": 1e-2, "bfloat16": 8e-2}
DTYPES = ["float32", "float16"] if INTERPRETED else list(TOLERANCES)  # its bfloat16 products are wrong


def randn(dtype: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape).to(DEVICE, getattr(torch, dtype))


def assert_close(actual, expected, dtype: str) -> None:
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])
