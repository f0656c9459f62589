"""A trainer's side of a weight update."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from pdray.client.control import ControllerClient
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import PdrayError, WeightUpdateError, quote
from pdray.protocol.updates import Bucket, Writer
from pdray.protocol.weight_layout import WeightLayout
from pdray.runtime.controller_api import ControllerApi
from pdray.transfer.agent import TransferError, this_machine
from pdray.transfer.tensor_writer import Patch, TensorWriter

_RENEW_SECONDS = 1.0
_TENSOR_TIMEOUT = 300.0  # a trainer whose gather has hung is alive, and must not keep others out


class WeightSender:
    def __init__(self, control: ControllerClient, deployment: Deployment) -> None:
        self._control = control
        self._layout = WeightLayout(deployment.spec)
        self._writer = TensorWriter(deployment.spec, deployment.dtype, loopback=deployment.loopback)
        self._lock = threading.Lock()

    def send(self, named_tensors: Iterable[tuple[str, Tensor]], bucket: Bucket) -> str:
        """Writes the tensors into every rank's staging buffer, and returns the update's id. A failure discards it."""
        names: list[str] = []
        with self._lock:
            grant = self._control.get(ControllerApi.grant, bucket, Writer(this_machine(), os.getpid()))
            try:
                with self._renewing(grant.id, names):
                    self._writer.write(self._located(named_tensors, names), grant.endpoints)
            except TransferError as error:
                # If the grant has lapsed, that is why the write failed, and this call raises to say so.
                self._control.get(ControllerApi.abandon_grant, grant.id, error.unfinished)
                raise WeightUpdateError(
                    f"the update was discarded, as a node could not be written to: {error}"
                ) from None
            except BaseException:
                with contextlib.suppress(PdrayError):  # the first error is the one to report
                    self._control.get(ControllerApi.abandon_grant, grant.id, [])
                raise
        return self._control.get(ControllerApi.finish_grant, grant.id, bucket, names)

    def _located(self, named_tensors: Iterable[tuple[str, Tensor]], names: list[str]) -> Iterator[Patch]:
        for item in named_tensors:
            match item:
                case (str() as name, Tensor() as tensor):
                    if parts := self._layout.locate(name, tensor.shape):
                        _require_plain_floats(name, tensor)
                        names.append(name)
                    for part, index in parts.items():
                        values = tensor.detach()[index]
                        yield part, self._layout.whole(part), values.reshape(len(values), -1)
                case _:
                    raise WeightUpdateError(f"expected a name with a torch tensor, not {quote(item)}")

    @contextlib.contextmanager
    def _renewing(self, grant: str, names: list[str]) -> Iterator[None]:
        finished = threading.Event()

        def renew() -> None:
            num_sent, waited = 0, 0.0
            while waited < _TENSOR_TIMEOUT and not finished.wait(_RENEW_SECONDS):
                waited = waited + _RENEW_SECONDS if len(names) == num_sent else 0.0
                num_sent = len(names)
                self._control.remote.send(ControllerApi.renew_grant, grant)

        threading.Thread(target=renew, name="pdray-grant", daemon=True).start()
        try:
            yield
        finally:
            finished.set()


def _require_plain_floats(name: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point():
        raise WeightUpdateError(f"tensor {name!r} is {tensor.dtype}, not a floating-point type")
    if hasattr(tensor, "full_tensor"):
        raise WeightUpdateError(f"tensor {name!r} is sharded; gather it with full_tensor() first")
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided:
        raise WeightUpdateError(f"tensor {name!r} must be dense, and in host or GPU memory")
