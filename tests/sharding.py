"""The ways in which trainers shard a model, by torch's own calls."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

# Fused experts are cut by expert, or within each as transformers does it, with the gate's and up's rows interleaved.
BY_EXPERT = {"gate_up_proj": Shard(0), "down_proj": Shard(0)}
PACKED = {"gate_up_proj": _StridedShard(1, split_factor=2), "down_proj": Shard(2)}


def shard(model, experts=BY_EXPERT, fsdp_axis=0, **sizes):
    """`sizes` are those of the mesh: any of `replicate`, `fsdp` and `tp`, in that order."""
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    if "tp" in sizes:
        _tensor_parallel(model, mesh["tp"], experts)
    if "fsdp" in sizes:
        data = mesh[tuple(name for name in sizes if name != "tp")]
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=data, shard_placement_fn=lambda each: Shard(fsdp_axis if each.ndim == 3 else 0))
    return model


def _tensor_parallel(model, mesh, experts):
    """The embedding and the norms stay plain tensors."""
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "in_proj_qkv")):
            parallelize_module(module, mesh, ColwiseParallel(), src_data_rank=None)
        elif name.endswith(("o_proj", "down_proj")):
            parallelize_module(module, mesh, RowwiseParallel(), src_data_rank=None)
        elif name.endswith(".experts"):
            for part, placement in experts.items():
                cut = distribute_tensor(getattr(module, part).detach(), mesh, [placement], src_data_rank=None)
                setattr(module, part, torch.nn.Parameter(cut))
