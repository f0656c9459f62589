"""Lets the main process, which alone holds the engine, act for all of a trainer's processes."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from accelerate.utils import broadcast_object_list
from torch import Tensor
from torch.distributed.tensor import DTensor

from pdray.protocol.errors import PdrayError

R = TypeVar("R")


def on_main(accelerator: Any, work: Callable[[], R]) -> R:
    """Every process calls this, and gets the result or an error. So a failure leaves none waiting."""
    result: Any
    if not accelerator.is_main_process:
        result, failure = broadcast_object_list([None, None])
        if failure:
            raise PdrayError(f"the main process failed with {failure}")
    else:
        try:
            result = work()
        except Exception as error:
            broadcast_object_list([None, f"{type(error).__name__}: {error}"])
            raise
        broadcast_object_list([result, None])
    return result  # type: ignore[no-any-return]


def send_from_main(
    accelerator: Any,
    named_tensors: Iterable[tuple[str, Tensor]],
    send: Callable[[Iterable[tuple[str, Tensor]]], None],
) -> None:
    """Gathers one tensor at a time. That is a collective, so every process goes to the end, even if `send` fails."""
    whole = ((name, each.full_tensor() if isinstance(each, DTensor) else each) for name, each in named_tensors)

    def drain() -> None:
        for _ in whole:
            pass

    def send_and_drain() -> None:
        try:
            send(whole)
        finally:
            drain()

    if not accelerator.is_main_process:
        drain()
    on_main(accelerator, send_and_drain)
