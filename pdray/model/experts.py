"""A layer's mixture of experts, of which each rank holds some."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from pdray.model.config import RunnerConfig
from pdray.model.kernels import torch_experts
from pdray.model.linear import linear
from pdray.model.ranks import RankGroup


class Experts:
    def __init__(
        self, config: RunnerConfig, tensors: Mapping[str, Tensor], module: str, group: RankGroup | None
    ) -> None:
        self._spec = config.spec
        self._group = group if config.shard.data_parallel else None
        self._router = tensors[f"{module}.gate.weight"]
        first_expert = config.shard.experts(config.spec.num_experts).start
        self._held = tensors[f"{module}.experts.gate_up_proj"], tensors[f"{module}.experts.down_proj"], first_expert
        self._run: Callable[..., Tensor] = torch_experts.run_experts
        if config.device == "cuda":
            from pdray.model.kernels import triton_experts  # torch for CPUs comes without Triton

            self._run = triton_experts.run_experts

    def __call__(self, hidden: Tensor, most_tokens: int) -> tuple[Tensor, Tensor]:
        """The outputs, which tensor-parallel ranks have yet to sum, and each token's experts, the likeliest first."""
        expert_ids, weights = self._route(hidden)
        if self._group is None:
            return self._run(hidden, expert_ids, weights, *self._held), expert_ids
        # Padding is zeros, which thus arrive as expert -1, and cost nothing.
        tokens, ids, shares = _gather_together(self._group, [hidden, expert_ids + 1, weights], most_tokens)
        outputs = self._group.sum_own(self._run(tokens, ids - 1, shares, *self._held))
        return outputs[: len(hidden)], expert_ids

    def _route(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits = linear(hidden, self._router)
        best, expert_ids = logits.topk(self._spec.experts_per_token)
        if self._spec.normalize_routing:
            return expert_ids, best.softmax(1, dtype=torch.float32)
        return expert_ids, logits.softmax(1, dtype=torch.float32).gather(1, expert_ids)


def _gather_together(group: RankGroup, tensors: list[Tensor], num_rows: int) -> list[Tensor]:
    """Gathers matrices of different types in one collective, each rank's padded to at least `num_rows`."""
    columns = [tensor.view(torch.uint8) for tensor in tensors]
    packed = F.pad(torch.cat(columns, 1), (0, 0, 0, max(0, num_rows - len(tensors[0]))))
    parts = torch.split(group.gather(packed), [each.shape[1] for each in columns], 1)
    return [part.contiguous().view(tensor.dtype) for part, tensor in zip(parts, tensors, strict=True)]
