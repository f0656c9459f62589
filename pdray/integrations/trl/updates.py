"""Sends a trainer's model to its engine."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from trl.trainer.async_grpo_trainer import _iter_vllm_named_params, _merge_lora

import pdray
from pdray.client.peft_model import require_applicable
from pdray.integrations.trl.engines import TrainersEngine
from pdray.integrations.trl.processes import on_each
from pdray.protocol.errors import WeightUpdateError


class Updater:
    """Each process sends its own shards, if the engine can take them. Otherwise the main one sends whole tensors."""

    def __init__(self, accelerator: Any, engine: TrainersEngine) -> None:
        self._accelerator, self._engine, self._handle = accelerator, engine, engine.handle

    def sends_adapter(self, model: Any) -> bool:
        """If not, any adapter is merged here, which also serves for DoRA, for FP8 and for shards that are gathered."""
        model = self._accelerator.unwrap_model(model)
        if not is_peft_model(model) or (_is_sharded(model) and not self._engine.takes_shards):
            return False
        try:
            require_applicable(model, self._engine.spec)
        except WeightUpdateError:
            return False
        return True

    def update(self, model: Any, **options: Any) -> None:
        """Every process calls this, with the same `options` for `update_weights`."""
        model = self._accelerator.unwrap_model(model)
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # a forward pass with no backward leaves some parameters whole
        sends_adapter, handle = self.sends_adapter(model), self._engine.handle
        tensors = iter(()) if sends_adapter else _merged_weights(model)
        if self._engine.takes_shards and _is_sharded(model):
            on_each(self._accelerator, self._connect)
            handle = self._handle
        else:
            tensors = ((name, self._whole(each)) for name, each in tensors)

        def send() -> None:
            try:
                if handle:
                    handle.update_weights(model if sends_adapter else tensors, **options)
            finally:
                for _ in tensors:  # merging or gathering a shard is a collective, in which the others would wait
                    pass

        on_each(self._accelerator, send)

    def _connect(self) -> None:
        self._handle = self._handle or pdray.connect(self._engine.name, address=self._engine.ray_address)

    def _whole(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        on_device: Any = tensor.to(self._accelerator.device)  # FSDP may have offloaded it
        return on_device.full_tensor()  # type: ignore[no-any-return]


def _is_sharded(model: Any) -> bool:
    return any(isinstance(each, DTensor) for each in model.parameters())


@torch.no_grad()
def _merged_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """One at a time, with any LoRA adapter added. Shards come first, as `update_weights` judges by the first."""
    lora_layers = _lora_layers(model) if is_peft_model(model) else {}
    for name, weight in sorted(_iter_vllm_named_params(model), key=lambda item: not isinstance(item[1], DTensor)):
        merged = weight
        if weight in lora_layers:
            with implicit_replication():  # a model that was sharded as it loaded has whole adapters
                merged = _merge_lora(lora_layers[weight], weight)
            if isinstance(weight, DTensor):  # the adapter's product may have left partial sums
                merged = merged.redistribute(placements=weight.placements)
        yield name, merged.detach()


def _lora_layers(model: Any) -> dict[Tensor, Any]:
    """By the weight that each adapts."""
    from peft.tuners.lora import LoraLayer, ParamWrapper  # TRL runs without PEFT

    layers = (module for module in model.modules() if isinstance(module, LoraLayer))
    return {
        each.get_param() if isinstance(each, ParamWrapper) else each.get_base_layer().weight: each for each in layers
    }
