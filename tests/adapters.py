"""Random LoRA adapters, with PEFT's own unmerged forward pass as the oracle."""

import contextlib
import warnings
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model

from pdray.transfer.tensor_writer import TensorWriter
from tests.models import Oracle


def with_adapter(folder, seed=0, **options):
    """A PEFT model in which every tensor of the adapter visibly affects the logits."""
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options)
    with warnings.catch_warnings(action="ignore"):
        return retrain(get_peft_model(Oracle(folder).model, config).eval(), seed)


@torch.no_grad()
def retrain(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            noise = 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter.device)
            parameter.copy_(noise if "lora_" in name else parameter + noise)
    return model


def saved(model, folder):
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(folder)
    return folder


def oracle_of(model):
    oracle = Oracle.__new__(Oracle)
    oracle.model = model
    return oracle


@contextlib.contextmanager
def watching_writes():
    """Collects the names of the base's tensors that this process sends."""
    names, write = set(), TensorWriter.write

    def watched(writer, patches, nodes):
        write(writer, (names.add(patch[0]) or patch for patch in patches), nodes)

    with mock.patch.object(TensorWriter, "write", watched):
        yield names
