"""Reads a trainer's model, however it is wrapped, as tensors with Hugging Face's names."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor, distributed
from torch.nn import Module

from pdray.client.local_shards import is_sharded
from pdray.protocol.errors import InvalidRequestError, WeightUpdateError, quote

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# What DDP, torch.compile, FSDP1 and activation checkpointing call the module that they wrap, at any depth.
_WRAPPERS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_PEFT = re.compile(r"^base_model\.|\.(base_layer|lora_\w+|modules_to_save)\.")
_FSDP1 = "shard the model with fully_shard, or send its full state dict from one rank"


def items_of(source: object) -> Iterable[object]:
    if isinstance(source, Module):
        # FSDP1's state_dict gathers, so it would hang a rank that calls alone. FSDP2's puts its shards back in place.
        is_fsdp1 = any("_fsdp_wrapped_module" in each._modules for each in source.modules())
        return source.named_parameters() if is_fsdp1 else source.state_dict().items()
    if not isinstance(source, Iterable):
        raise InvalidRequestError(f"expected a module, or names with tensors as in a state_dict(), not {quote(source)}")
    return source.items() if isinstance(source, Mapping) else source


def find_shard(items: Iterable[object]) -> tuple["DTensor | None", Iterable[object]]:
    """A sharded tensor among them, with all of the items.

    An iterator is judged by its first, as it may gather or merge each tensor only for as long as it is the current one.
    """
    if not distributed.is_initialized():
        return None, items
    if (
        isinstance(items, Sequence | type({}.items()))
        or getattr(items, "__qualname__", "") == "Module.named_parameters"
    ):
        items = known = list(items)
    else:
        rest = iter(items)
        items = itertools.chain(known := list(itertools.islice(rest, 1)), rest)
    tensors = (item[-1] for item in known if isinstance(item, Sequence) and item)
    return next(filter(is_sharded, tensors), None), items


def unwrapped(items: Iterable[object]) -> Iterator[tuple[str, Tensor]]:
    for item in items:
        match item:
            case (str() as wrapped, Tensor() as tensor):
                name = unwrapped_name(wrapped)
                if problem := _problem(name, tensor):
                    raise WeightUpdateError(f"tensor {quote(name)} {problem}")
                yield name, tensor
            case _:
                raise WeightUpdateError(f"expected a name with a torch tensor, not {quote(item)}")


def unwrapped_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def while_wanted(is_wanted: Callable[[], bool], tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for item in tensors:
        yield item
        if not is_wanted():
            raise WeightUpdateError("the update was cancelled")


def why_misshapen(tensor: Tensor) -> str:
    """The end of a message. Only its shape tells a piece from the whole that these show while they have gathered it."""
    if getattr(tensor, "_fsdp_flattened", False) and tensor.ndim == 1:
        return f"; it is this rank's piece of FSDP1's flat parameter, so {_FSDP1}"
    if hasattr(tensor, "ds_id") and not tensor.numel():
        return "; DeepSpeed's ZeRO-3 has partitioned it, so gather it first"
    return ""


def _problem(name: str, tensor: Tensor) -> str | None:
    if _PEFT.search(name):
        return "belongs to a PEFT model, whose tensors do not say how its adapter is scaled; pass the module itself"
    if name.rpartition(".")[2] == "_flat_param":
        return f"is FSDP1's flat parameter; {_FSDP1}"
    if hasattr(tensor, "local_shards"):
        return f"is a ShardedTensor, as in FSDP1's sharded state dict; {_FSDP1}"
    return None
