"""Random LoRA adapters, with PEFT's own unmerged forward pass as the oracle."""

import warnings

import torch
from peft import LoraConfig, get_peft_model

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
            noise = 0.05 * torch.randn(parameter.shape, generator=generator)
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
