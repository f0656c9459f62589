"""Moves host arrays to a device without waiting for the work that it has queued."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    # torch does not reuse a pinned block until the copies that read it have run.
    return tensor.pin_memory().to(device, non_blocking=True)
