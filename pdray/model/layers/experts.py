"""A layer's mixture of experts, of which each rank holds some."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pdray.model.layers.context import ForwardPass, LayerContext
from pdray.model.layers.mlp import MlpLayer
from pdray.model.layers.projection import Projection
from pdray.model.ranks import RankGroup
from pdray.protocol.layers import Experts


class ExpertsLayer:
    def __init__(self, context: LayerContext, block: str, spec: Experts) -> None:
        config, tensors, module = context.config, context.tensors, f"{block}.mlp"
        self._spec = spec
        self._group = context.group if config.shard.data_parallel else None
        self._router = tensors[f"{module}.gate.weight"]
        self._shared = MlpLayer(context, block, spec.shared) if spec.shared else None
        self._shared_gate = Projection(context, f"{module}.shared_expert_gate") if spec.shared else None
        first_expert = config.shard.experts(spec.num_experts).start
        gate_up, down = (tensors.matrix(f"{module}.experts.{name}") for name in ("gate_up_proj", "down_proj"))
        self._held = gate_up, down, first_expert
        self._run, self._linear = context.kernels.run_experts, context.kernels.linear
        self._arithmetic = context.arithmetic

    def __call__(self, hidden: Tensor, step: ForwardPass) -> Tensor:
        expert_ids, weights = self._route(hidden)
        step.routes.append(expert_ids)
        outputs = self._run_routed(hidden, expert_ids, weights, step.most_tokens)
        if self._shared and self._shared_gate:
            shared = self._shared(hidden, step)
            self._arithmetic.add_product_(outputs, shared, self._arithmetic.sigmoid_(self._shared_gate(hidden)))
        return outputs

    def _run_routed(self, hidden: Tensor, expert_ids: Tensor, weights: Tensor, most_tokens: int) -> Tensor:
        if self._group is None:
            return self._run(hidden, expert_ids, weights, *self._held)
        # Padding is zeros, which thus arrive as expert -1, and cost nothing.
        tokens, ids, shares = _gather_together(self._group, [hidden, expert_ids + 1, weights], most_tokens)
        outputs = self._group.sum_own(self._run(tokens, ids - 1, shares, *self._held))
        return outputs[: len(hidden)]

    def _route(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, the likeliest first, and their weights.

        torch's softmax of rows this short takes each alike, however many there are.
        """
        logits = self._linear(hidden, self._router, None)
        best, expert_ids = self._arithmetic.top(logits, self._spec.per_token)
        if self._spec.normalize:
            return expert_ids, best.softmax(1, dtype=torch.float32)
        return expert_ids, logits.softmax(1, dtype=torch.float32).gather(1, expert_ids)


def _gather_together(group: RankGroup, tensors: list[Tensor], num_rows: int) -> list[Tensor]:
    """Gathers matrices of different types in one collective, each rank's padded to at least `num_rows`."""
    columns = [tensor.view(torch.uint8) for tensor in tensors]
    packed = F.pad(torch.cat(columns, 1), (0, 0, 0, max(0, num_rows - len(tensors[0]))))
    parts = torch.split(group.gather(packed), [each.shape[1] for each in columns], 1)
    return [part.contiguous().view(tensor.dtype) for part, tensor in zip(parts, tensors, strict=True)]
