"""The patches of a trainer's ranks add up to the model's, once. Each rank takes its turn in this one process."""

import contextlib
import copy
import math
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the back end, as sharding needs no collective
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import _clear_fast_path_sharding_prop_cache, _clear_python_sharding_prop_cache

from pdray import WeightUpdateError
from pdray.client.local_shards import boxes_of
from pdray.client.trainer_ranks import TrainerRanks, ranks_of
from pdray.client.weight_patches import Patcher
from pdray.client.weight_source import find_shard, items_of, unwrapped
from pdray.model.checksum import row_checksums
from pdray.model.description import describe
from pdray.model.staging import Staging
from pdray.protocol.updates import JointCall
from pdray.protocol.weight_layout import WeightLayout
from tests.fp8 import save_fp8_model
from tests.models import HYBRID, Oracle, save_random_model
from tests.sharding import PACKED, shard


@contextlib.contextmanager
def as_rank(rank, num_ranks, store=None):
    dist.init_process_group("fake", rank=rank, world_size=num_ranks, store=store or dist.HashStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
        _clear_python_sharding_prop_cache()  # or the next rank's tensors would get this one's mesh
        _clear_fast_path_sharding_prop_cache()


def assert_adds_up(layout, whole, num_ranks, source_for_rank):
    """Returns the terms of the tied head."""
    patches, head, store = [], b"", dist.HashStore()
    for rank in range(num_ranks):
        with as_rank(rank, num_ranks, store):
            first, items = find_shard(items_of(source_for_rank()))
            ranks, call = TrainerRanks("engine", ranks_of(first)), JointCall("call", "owner", rank, num_ranks)
            patcher = Patcher(layout, torch.float32)
            patches += patcher.patches(item for item in unwrapped(items) if ranks.is_mine_to_send(call, *item))
            head += patcher.written([]).tied_head or b""
    found, expected = assemble(layout, patches), assemble(layout, Patcher(layout, torch.float32).patches(whole.items()))
    assert [name for name in layout.shapes if not torch.equal(found[name], expected[name])] == []
    return head


def assemble(layout, patches):
    tensors, counts = {}, defaultdict(int)
    for name, window, values in patches:
        whole = layout.whole(name)
        tensors.setdefault(name, torch.full([*map(len, whole)], math.nan))[window.within(whole)] = values.float()
        counts[name] += values.numel()
    assert counts == {name: math.prod(shape) for name, shape in layout.shapes.items()}
    return tensors


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """It has fused experts, a convolution and matrices that the engine slices. Few of its sizes divide evenly."""
    sizes = {"vocab_size": 501, "shared_expert_intermediate_size": 41, "num_hidden_layers": 2}
    folder = save_random_model(tmp_path_factory.mktemp("hybrid"), HYBRID, tie_word_embeddings=True, **sizes)
    return WeightLayout(describe(str(folder)).spec), Oracle(folder).model


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"fsdp": 3}, {}),
        ({"replicate": 2, "fsdp": 2}, {}),
        ({"fsdp": 2}, {"fsdp_axis": 2}),
        ({"tp": 2}, {"experts": PACKED}),
        ({"replicate": 2, "tp": 2}, {}),
        ({"fsdp": 4, "tp": 2}, {}),  # 41 rows are a size for which torch's own offsets are wrong
        pytest.param({"replicate": 2, "fsdp": 3, "tp": 2}, {"experts": PACKED}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_every_value_is_sent_once_to_its_place(hybrid, sizes, options):
    layout, model = hybrid
    head = assert_adds_up(
        layout, model.state_dict(), math.prod(sizes.values()), lambda: shard(copy.deepcopy(model), **options, **sizes)
    )
    staging = Staging(layout, "float32", "cpu")
    staging.accept([], head)
    assert torch.equal(staging.tied_head, row_checksums(model.lm_head.weight.detach()))


def test_a_tied_head_may_be_cut_by_column(hybrid):
    layout, model = hybrid
    tensors, staging = model.state_dict(), Staging(layout, "float32", "cpu")
    staging.accept([], assert_adds_up(layout, tensors, 3, lambda: cut(tensors, 3, lambda each: Shard(each.ndim - 1))))
    assert torch.equal(staging.tied_head, row_checksums(tensors["lm_head.weight"]))


def test_pipeline_stages_each_send_their_own_tensors(hybrid):
    def stage():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "fsdp"))
        own = list(tensors.items())[mesh.get_local_rank("pp") :: 2]
        return {name: distribute_tensor(each, mesh["fsdp"], [Shard(0)], src_data_rank=None) for name, each in own}

    tensors = hybrid[1].state_dict()
    assert_adds_up(hybrid[0], tensors, 4, stage)


def cut(tensors, num_ranks, placement_for):
    mesh = init_device_mesh("cpu", (num_ranks,))
    return {name: distribute_tensor(t, mesh, [placement_for(t)], src_data_rank=None) for name, t in tensors.items()}


def test_fp8_takes_shards_of_whole_blocks_and_any_that_are_quantised_already(tmp_path):
    model = save_fp8_model(tmp_path / "model", "qwen3", hidden_size=255, intermediate_size=511, head_dim=128)
    layout = WeightLayout(describe(str(model.folder)).spec)
    for axis in 0, -1:
        assert_adds_up(layout, model.tensors, 2, lambda at=axis: cut(model.floats, 2, lambda t: Shard(at % t.ndim)))
    assert_adds_up(layout, model.tensors, 3, lambda: cut(model.tensors, 3, lambda _: Shard(0)))
    with pytest.raises(WeightUpdateError, match=r"proj.weight' has rows 0 to \d+, which cuts FP8's blocks of 128"):
        assert_adds_up(layout, model.tensors, 3, lambda: cut(model.floats, 3, lambda _: Shard(0)))


def test_a_placement_whose_values_cannot_be_told_is_refused(hybrid):
    with as_rank(0, 4):
        mesh, local = init_device_mesh("cpu", (2, 2)), torch.ones(3)
        with pytest.raises(WeightUpdateError, match="'sum' is placed as Partial"):
            boxes_of("sum", DTensor.from_local(local, mesh, [Replicate(), Partial()]))
        with pytest.raises(WeightUpdateError, match=r"'ragged' has a shard of shape \(3,\) here, but .* gives \(4,\)"):
            boxes_of("ragged", DTensor.from_local(local, mesh, [Replicate(), Shard(0)], shape=(8,), stride=(1,)))
        twice = copy.deepcopy(hybrid[1])
        del twice.model.layers[0]  # its convolution cannot be cut on that axis
        shard(twice, PACKED, fsdp_axis=1, fsdp=2, tp=2)
        with pytest.raises(WeightUpdateError, match="lay out differently"):
            boxes_of("packed", twice.model.layers[0].mlp.experts.gate_up_proj)


def test_an_iterator_is_not_read_ahead():
    def merged_for_a_moment():
        for name in "ab":
            yield name, (tensor := torch.ones(1))
            tensor.zero_()

    with as_rank(0, 1):
        _, items = find_shard(merged_for_a_moment())
        assert [each.item() for _, each in items] == [1, 1]
