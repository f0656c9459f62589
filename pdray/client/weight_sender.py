"""A trainer's side of a weight update."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from pdray.client.control import ControllerClient
from pdray.client.peft_update import PeftUpdate
from pdray.client.weight_patches import Patcher
from pdray.protocol.adapter import BaseSums
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import PdrayError, WeightUpdateError
from pdray.protocol.updates import Bucket, GrantId, Writer
from pdray.protocol.weight_layout import WeightLayout
from pdray.runtime.controller_api import ControllerApi
from pdray.transfer.agent import TransferError, this_machine
from pdray.transfer.tensor_writer import TensorWriter

logger = logging.getLogger(__name__)

_RENEW_SECONDS = 1.0
_REST_SECONDS = 0.5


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

    def send(self, named_tensors: Iterable[tuple[str, Tensor]], bucket: Bucket, peft: PeftUpdate | None = None) -> None:
        """Writes what this process holds of them into every rank's staging buffer. A failure discards the update."""
        patcher = Patcher(self._layout, self._dtype)
        with self._lock, self._letting_go_after(bucket):
            grant = self._control.get(ControllerApi.open_write, bucket, Writer(this_machine(), os.getpid()))
            compare = partial(self._compare_base, bucket, grant.id)
            patches = peft.patches(named_tensors, patcher, compare) if peft else patcher.patches(named_tensors)
            try:
                with self._renewing(grant.id, patcher):
                    self._writer.write(patches, grant.ranks)
            except BaseException as error:
                joint_error = self._abandon(bucket, grant.id, error)
                if joint_error and isinstance(error, PdrayError | TransferError):
                    raise joint_error from None
                if isinstance(error, TransferError):
                    raise WeightUpdateError(f"the update was discarded: {error}") from None
                raise
            for agent, failure in self._writer.unreached.items():
                logger.warning("%s could not be written to, so its node will copy the weights: %s", agent, failure)
            written = patcher.written(list(self._writer.unreached), peft.share if peft else None)
            self._control.get(ControllerApi.finish_write, bucket, grant.id, written)

    def _compare_base(self, bucket: Bucket, grant: GrantId, sums: BaseSums) -> list[str]:
        return self._control.get(ControllerApi.compare_base, grant, bucket.joint, sums)

    def _abandon(self, bucket: Bucket, grant: GrantId, error: BaseException) -> PdrayError | None:
        """Returns the error that the other ranks of a joint call get."""
        joint_error, lost_trainer = None, str(error) if isinstance(error, TrainerLostError) else None
        with contextlib.suppress(PdrayError):  # the first error is the one to report
            if bucket.joint:
                reason = str(error) if isinstance(error, PdrayError) else repr(error)
                joint_error = self._control.get(ControllerApi.fail_joint_call, bucket.joint, reason)
            unreached = list(self._writer.unreached)
            self._control.get(ControllerApi.abandon_write, bucket.owner, grant, unreached, lost_trainer)
        return joint_error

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
    def _renewing(self, grant: GrantId, patcher: Patcher) -> Iterator[None]:
        finished = threading.Event()

        def renew() -> None:
            while not finished.wait(_RENEW_SECONDS):
                self._control.remote.send(ControllerApi.renew_write, grant, patcher.num_cut)

        threading.Thread(target=renew, name="pdray-grant", daemon=True).start()
        try:
            yield
        finally:
            finished.set()
