"""Copies between the host and a device that do not wait for the work that it has queued."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return _staged(array, device).to(device, non_blocking=True)


def upload_into(target: Tensor, array: NDArray[Any]) -> None:
    target.copy_(_staged(array, target.device), non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A host tensor, which is filled once the device has done what is queued."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def _staged(array: NDArray[Any], device: torch.device) -> Tensor:
    # Kernels take a table's rows by address, and picking its columns leaves it in another order.
    tensor = torch.from_numpy(np.asarray(array, order="C"))
    # torch does not reuse a pinned block until the copies that read it have run.
    return tensor if device.type == "cpu" else tensor.pin_memory()
