"""Gives all of a trainer's processes the outcome of work that any of them does."""

from collections.abc import Callable
from typing import Any, TypeVar

from accelerate.utils import broadcast_object_list, gather_object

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


def on_each(accelerator: Any, work: Callable[[], None]) -> None:
    """Every process does the work, and raises an error if any of them did."""
    try:
        work()
    except Exception as error:
        gather_object([f"{type(error).__name__}: {error}"])
        raise
    for index, failure in enumerate(gather_object([None])):
        if failure:
            raise PdrayError(f"{f'process {index}' if index else 'the main process'} failed with {failure}")
