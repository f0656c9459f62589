"""A trainer's side of a weight update."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from pdray.client.control import ControllerClient
from pdray.client.weight_source import unwrapped, why_misshapen
from pdray.model.checksum import row_checksums
from pdray.model.quantizing import quantized_patches
from pdray.protocol.arrival import place_arrival
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import PdrayError, WeightUpdateError
from pdray.protocol.updates import Bucket, GrantId, Part, Writer, Written
from pdray.protocol.weight_layout import LM_HEAD, WeightLayout, Window
from pdray.runtime.controller_api import ControllerApi
from pdray.transfer.agent import TransferError, this_machine
from pdray.transfer.tensor_writer import Patch, TensorWriter

logger = logging.getLogger(__name__)

_RENEW_SECONDS = 1.0
_REST_SECONDS = 0.5
_ROWS_AT_ONCE = 4096


class TrainerLostError(WeightUpdateError):
    """The tensors stopped coming from another process, which therefore may never hear that its update failed."""


class WeightSender:
    def __init__(self, control: ControllerClient, deployment: Deployment) -> None:
        self._control = control
        self._layout = WeightLayout(deployment.spec)
        self._dtype: torch.dtype = getattr(torch, deployment.dtype)
        self._writer = TensorWriter(deployment.spec, deployment.dtype, loopback=deployment.loopback)
        self._lock = threading.Lock()
        self._rest: threading.Timer | None = None

    def send(self, named_tensors: Iterable[object], bucket: Bucket) -> None:
        """Writes the tensors into every rank's staging buffer. A failure discards the update."""
        parts: list[Part] = []
        tied_heads: list[bytes] = []
        partners: dict[str, str] = {}
        with self._lock, self._letting_go_after(bucket):
            grant = self._control.get(ControllerApi.open_write, bucket, Writer(this_machine(), os.getpid()))
            try:
                with self._renewing(grant.id, parts):
                    self._writer.write(self._located(named_tensors, parts, tied_heads, partners), grant.ranks)
            except BaseException as error:
                lost_trainer = str(error) if isinstance(error, TrainerLostError) else None
                unreached = list(self._writer.unreached)
                with contextlib.suppress(PdrayError):  # the first error is the one to report
                    self._control.get(ControllerApi.abandon_write, bucket.owner, grant.id, unreached, lost_trainer)
                if isinstance(error, TransferError):
                    raise WeightUpdateError(f"the update was discarded: {error}") from None
                raise
            for agent, failure in self._writer.unreached.items():
                logger.warning("%s could not be written to, so its node will copy the weights: %s", agent, failure)
            written = Written(parts, list(self._writer.unreached), tied_heads[-1] if tied_heads else None, partners)
            self._control.get(ControllerApi.finish_write, bucket, grant.id, written)

    def _located(
        self,
        named_tensors: Iterable[object],
        sent: list[Part],
        tied_heads: list[bytes],
        partners: dict[str, str],
    ) -> Iterator[Patch]:
        for name, tensor in unwrapped(named_tensors):
            try:
                arrival = place_arrival(self._layout, name, tensor.shape, str(tensor.dtype).removeprefix("torch."))
            except WeightUpdateError as error:
                raise WeightUpdateError(f"{error}{why_misshapen(tensor)}") from None
            if arrival.copied or arrival.quantized or name == LM_HEAD:
                _require_plain_floats(name, tensor)
            if name == LM_HEAD and not arrival.copied:
                blocks = (rows.to(self._dtype) for rows in torch.split(tensor.detach(), _ROWS_AT_ONCE))
                tied_heads.append(torch.cat([*map(row_checksums, blocks)]).numpy().tobytes())
            partners |= arrival.partners
            for matrix, index in arrival.quantized.items():
                sent += map(Part, self._layout.tensors_of(matrix))
                yield from self._quantized(matrix, tensor.detach()[index])
            for part, index in arrival.copied.items():
                values = tensor.detach()[index]
                sent.append(Part(part))
                yield part, self._layout.whole(part), values.reshape(len(values), -1)

    def _quantized(self, matrix: str, values: Tensor) -> Iterator[Patch]:
        whole = Window(*map(range, values.shape))
        return quantized_patches(self._layout, matrix, lambda window: values[window.within(whole)])

    @contextlib.contextmanager
    def _letting_go_after(self, bucket: Bucket) -> Iterator[None]:
        """A connection can keep a node's GPU memory allocated through its sleep, so none outlasts a run of buckets."""

        def let_go() -> None:
            with self._lock:
                self._writer.disconnect_gpus()

        if self._rest:
            self._rest.cancel()
        try:
            yield
        finally:
            if bucket.commit:
                self._writer.disconnect_gpus()
            elif self._writer.has_gpu_peers:
                self._rest = threading.Timer(_REST_SECONDS, let_go)
                self._rest.start()

    @contextlib.contextmanager
    def _renewing(self, grant: GrantId, sent: list[Part]) -> Iterator[None]:
        finished = threading.Event()

        def renew() -> None:
            while not finished.wait(_RENEW_SECONDS):
                self._control.remote.send(ControllerApi.renew_write, grant, len(sent))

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
    if type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.untyped_storage().nbytes():
        raise WeightUpdateError(f"tensor {name!r} has had its memory freed, as FSDP does to one that it had gathered")
