"""The check's lines for a GPU leave none of its kernels out."""

import re
from pathlib import Path
from unittest import mock

import torch
from triton.runtime import JITFunction

from pdray.check.kernels import COMPARISONS, compare_kernel
from pdray.check.probe import small_runner_config
from pdray.model import kernels, linear
from pdray.model.backend import triton_kernels
from pdray.model.kernels import triton_prefill
from tests.model.driver import model_spec


def test_every_triton_kernel_and_the_fused_attention_are_launched(monkeypatch):
    launched, fused = set(), mock.Mock(side_effect=lambda queries, *_: torch.zeros_like(queries))
    monkeypatch.setattr(JITFunction, "run", lambda kernel, *_, **__: launched.add(kernel.__name__))
    monkeypatch.setattr(triton_prefill, "_attend_opening", fused)
    monkeypatch.setattr(linear, "_fp8_on_cpu", linear._fp8_on_gpu)
    for comparison in COMPARISONS["cuda"].values():
        compare_kernel(comparison, small_runner_config(model_spec(), "cpu", "float16"), triton_kernels())
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.rglob("triton_*.py"))
    assert launched == set(re.findall(r"\b(_\w+)\[(?:\(|grid\])", source))
    assert fused.called
