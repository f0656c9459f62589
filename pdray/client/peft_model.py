"""Tells a PEFT model's adapter from its base, without importing PEFT."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from pdray.client.weight_source import unwrapped_name
from pdray.protocol.adapter import FACTORS, MERGE_IT, AdapterKey, require_supported
from pdray.protocol.errors import WeightUpdateError, quote
from pdray.protocol.model_spec import ModelSpec

_PEFT_WRAPPERS = ("base_layer", "original_module")


class PeftModel(NamedTuple):
    """It follows the layers rather than the config, as they are what the trainer computes with."""

    items: list[tuple[str, Tensor]]  # the base's under their own names, and the adapter's under those of `keys`
    keys: dict[str, AdapterKey]
    scales: dict[str, float]


def has_adapter(model: Module) -> bool:
    """A model that `merge_and_unload` has returned may still have its config, but has no layer of PEFT's."""
    return any(
        hasattr(type(module), "adapter_layer_names") or "prompt_encoder" in module._modules
        for module in model.modules()
    )


def require_applicable(model: Module, spec: ModelSpec) -> None:
    """Refuses an adapter that the engine cannot merge."""
    holders = (vars(module).get(key) for module in model.modules() for key in ("peft_config", "_peft_config"))
    configs = {name: config for holder in holders if holder for name, config in holder.items()}
    layers: list[Any] = [module for module in model.modules() if hasattr(type(module), "adapter_layer_names")]
    active = {name for layer in layers for name in layer.active_adapters} or set(configs)
    if len(active) > 1:
        raise WeightUpdateError(f"the adapters {quote(sorted(active))} are all active, but pdray serves one at a time")
    for name in active:
        if name not in configs:
            raise WeightUpdateError(f"no config was found for the adapter {quote(name)}; pass the whole PEFT model")
        require_supported(vars(configs[name]), spec)
    for layer in layers:
        has_experts = hasattr(layer, "parameter_name") and getattr(layer, "num_experts", 1) > 1
        if has_experts and not getattr(layer, "_did_swap_in_out_features", False):
            raise WeightUpdateError(f"target_parameters on fused experts need PEFT 0.19 or later; or else {MERGE_IT}")
        if getattr(layer, "merged", False) and layer.disable_adapters:
            raise WeightUpdateError("the adapter is merged and disabled at once; call unmerge_adapter() first")


def read_peft_model(model: Module, items: Iterable[Any], spec: ModelSpec) -> PeftModel:
    """`items` are the model's names and tensors."""
    require_applicable(model, spec)
    modules = {unwrapped_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
    read = PeftModel([], {}, {})
    for wrapped, tensor in items:
        parts = unwrapped_name(wrapped).split(".")
        at = next((at for at, part in enumerate(parts) if part in (*FACTORS, "modules_to_save")), None)
        if at is None:
            read.items.append((_plain(parts), tensor))
            continue
        for key, scale in _in_force(modules[".".join(parts[:at])], parts[:at], parts[at:]):
            read.keys[name := "/".join(key)] = key
            read.items.append((name, tensor))
            read.scales.update({} if scale is None else {key.target: scale})
    return read


def _in_force(layer: Any, path: list[str], rest: list[str]) -> Iterator[tuple[AdapterKey, float | None]]:
    """Nothing, if the tensor has no part in the layer's output. An adapter that is merged is in the base."""
    holder, adapter, *inner = rest
    if layer.disable_adapters or adapter not in layer.active_adapters:
        return
    if holder == "modules_to_save":
        yield AdapterKey(_plain([*path, *inner]), "replacement"), None
    elif not layer.merged:
        target = _plain([*path, getattr(layer, "parameter_name", "weight")])
        yield AdapterKey(target, FACTORS[FACTORS.index(holder)]), float(layer.scaling[adapter])


def _plain(parts: list[str]) -> str:
    return ".".join(part for part in parts if part not in _PEFT_WRAPPERS).removeprefix("base_model.model.")
