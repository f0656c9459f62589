"""Sends a PEFT model: its adapter, and those tensors of its base that the engine does not hold."""

import logging
import uuid
from collections.abc import Callable, Iterable, Iterator

import ray
import torch
from torch import Tensor

from pdray.client.local_shards import boxes_of
from pdray.client.peft_model import PeftModel
from pdray.client.weight_patches import Patcher
from pdray.client.weight_source import while_wanted
from pdray.protocol.adapter import AdapterKey, AdapterPart, AdapterPiece, AdapterShare, BaseSums
from pdray.protocol.errors import WeightUpdateError, quote
from pdray.protocol.updates import JointCall
from pdray.transfer.tensor_writer import Patch

logger = logging.getLogger(__name__)


class PeftUpdate:
    """Serves one write."""

    def __init__(self, model: PeftModel, joint: JointCall | None, is_wanted: Callable[[], bool]) -> None:
        self.share: AdapterShare | None = None
        self._model, self._is_wanted = model, is_wanted
        self._call = joint.id if joint else uuid.uuid4().hex

    def patches(
        self, named_tensors: Iterable[tuple[str, Tensor]], patcher: Patcher, compare: Callable[[BaseSums], list[str]]
    ) -> Iterator[Patch]:
        """`named_tensors` are this process's to send. `compare` names those that differ from the engine's base."""
        base, pieces = [], list[AdapterPiece]()
        for name, tensor in named_tensors:
            if key := self._model.keys.get(name):
                pieces += _pieces(key, tensor)
            else:
                base.append((name, tensor))
        try:
            self.share = AdapterShare(self._call, ray.put(AdapterPart(pieces, self._model.scales)))
        except (ray.exceptions.RayError, OSError) as error:
            raise WeightUpdateError(f"Ray's object store cannot take the adapter: {error}") from None
        # Checked every time: PiSSA, trained biases, merge_adapter and other trainers' updates all part the two bases.
        if differing := compare(patcher.sums(while_wanted(self._is_wanted, base))):
            logger.info("sending %d tensors of the adapter's base too, such as %s", len(differing), quote(differing[0]))
            yield from patcher.patches(while_wanted(self._is_wanted, base), only=set(differing))


def _pieces(key: AdapterKey, tensor: Tensor) -> Iterator[AdapterPiece]:
    if tensor.itemsize == 1:
        raise WeightUpdateError(f"the adapter's {key.role} for {key.target!r} is {tensor.dtype}; use 16 or 32 bits")
    for spans, values in boxes_of("/".join(key), tensor):
        data = values.cpu().contiguous().view(-1).view(torch.uint8).numpy()
        yield AdapterPiece(key, tuple(tensor.shape), spans, str(tensor.dtype).removeprefix("torch."), data)
