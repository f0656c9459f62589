"""A trainer's model in its wrappers, through a real sender into the ranks of a node."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from pdray import WeightUpdateError
from pdray.client.weight_source import items_of, unwrapped
from tests.model.test_sharded_weights import TP2, Ranks, send
from tests.models import Oracle

NORM = "model.norm.weight"
FORMS = {
    "module": lambda model: model,
    "parameters": lambda model: model.named_parameters(),
    "state dict": lambda model: model.state_dict(),
}


@pytest.fixture
def model(checkpoints, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield Oracle(checkpoints[1].folder).model
    dist.destroy_process_group()


@pytest.fixture
def node(checkpoints):
    return Ranks.load(checkpoints[0].folder, *TP2)


def assert_arrives(source, node, checkpoint):
    send(dict(unwrapped(items_of(source))), node)
    node.call("seal", "update")
    node.call("commit")
    assert node.checksum() == Ranks.load(checkpoint.folder).checksum()


@pytest.mark.parametrize("form", FORMS)
def test_wrappers_at_any_depth_change_nothing(model, node, checkpoints, form):
    layers = model.model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(checkpoint_wrapper(layers[1]))
    assert_arrives(FORMS[form](torch.compile(DistributedDataParallel(model))), node, checkpoints[1])


@pytest.mark.filterwarnings("ignore:.*NO_SHARD")
def test_fsdp1_is_taken_only_while_it_shows_whole_tensors(model, node, checkpoints):
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    with pytest.raises(WeightUpdateError, match="is FSDP1's flat parameter"):
        assert_arrives(wrapped, node, checkpoints[1])
    with FullyShardedDataParallel.summon_full_params(wrapped):
        assert_arrives(wrapped, node, checkpoints[1])


@pytest.mark.parametrize(
    "name",
    [
        f"base_model.model.{NORM}",
        "module.model.layers.0.self_attn.q_proj.base_layer.weight",
        "model.layers.0.self_attn.q_proj.lora_A.default.weight",
    ],
)
def test_a_peft_models_tensors_are_refused_without_the_module(name):
    with pytest.raises(WeightUpdateError, match=r"PEFT.*pass the module itself"):
        list(unwrapped([(name, torch.ones(64))]))


def test_a_tensor_without_its_values_is_refused(node):
    freed, partitioned = torch.ones(64), torch.nn.Parameter(torch.empty(0))
    freed.untyped_storage().resize_(0)
    partitioned.ds_id = 0
    for tensor, cause in (freed, "memory freed"), (partitioned, "ZeRO-3"), (torch.ones(64, device="meta"), "in host"):
        with pytest.raises(WeightUpdateError, match=f"{NORM}.*{cause}"):
            send({NORM: tensor}, node)
