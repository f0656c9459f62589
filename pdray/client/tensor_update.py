"""Sends a handle's tensors by itself, or with the trainer's other ranks if any tensor is sharded."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor
from torch.nn import Module

from pdray.client.handle import Connection
from pdray.client.local_shards import is_sharded
from pdray.client.own_update import OwnUpdate
from pdray.client.peft_model import has_adapter, read_peft_model
from pdray.client.peft_update import PeftUpdate
from pdray.client.trainer_ranks import TrainerRanks, ranks_of
from pdray.client.weight_source import find_shard, items_of, unwrapped, while_wanted
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.updates import Bucket, Commit
from pdray.runtime.controller_api import ControllerApi

_STAGED_ALONE = "it had staged other weights by itself; put a sharded tensor in the update's first bucket"


def send_tensors(
    connection: Connection, update: OwnUpdate, source: object, bucket: Bucket, is_wanted: Callable[[], bool]
) -> None:
    """`update` is forgotten until this succeeds, as a failure discards it."""
    controller, sender = connection.controller, connection.sender  # slow to make, and ranks that have met are awaited
    with update.lock:
        items, peft = items_of(source), None
        if isinstance(source, Module) and has_adapter(source):
            peft = read_peft_model(source, items, connection.deployment.spec)
        shard, items = find_shard(peft.items if peft else items)
        tensors, was_alone, last = while_wanted(is_wanted, unwrapped(items)), update.is_alone, update.end()
        owner = last.owner if last and not bucket.commit else None
        if shard is None and owner is None:
            sender.send(_only_whole(tensors), bucket, peft and PeftUpdate(peft, None, is_wanted))
            update.is_alone = not bucket.commit
            return
        if shard is not None:
            update.ranks = ranks_of(shard)
        try:
            ranks = TrainerRanks(controller.engine, update.ranks)
            call = ranks.meet(_spelling(bucket.commit), owner, is_wanted)
        except BaseException:  # the engine has heard nothing, and a rank that was late still knows of the update
            update.joint, update.is_alone = last, was_alone
            raise
        if was_alone:
            controller.get(ControllerApi.discard_update, bucket.owner)
        if was_alone and not bucket.commit:  # a partial commit would silently lack those
            raise controller.get(ControllerApi.fail_joint_call, call, _STAGED_ALONE)
        own = (item for item in tensors if ranks.is_mine_to_send(call, *item))
        sender.send(own, Bucket(call.owner, bucket.commit, joint=call), peft and PeftUpdate(peft, call, is_wanted))
        update.joint = None if bucket.commit else call


def _spelling(commit: Commit | None) -> str:
    if commit is None:
        return "stage_weights()"
    return f"update_weights(weight_version={commit.weight_version!r}, partial={commit.partial}, mode={commit.mode!r})"


def _only_whole(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        if is_sharded(tensor):
            raise WeightUpdateError(
                f"tensor {name!r} is sharded, but its iterator began with a whole one; pass the module, or a dict"
            )
        yield name, tensor
