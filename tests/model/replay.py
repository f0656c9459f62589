"""Graphs for a CPU. As on a GPU, a replay runs none of the captured Python, and reuses the capture's tensors."""

from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from pdray.model import linear
from pdray.model.backend import Backend, torch_kernels
from pdray.model.kernels import torch_experts
from pdray.model.kernels.torch_attention import TorchAttention
from pdray.model.kernels.torch_delta import TorchDeltaRule
from pdray.model.sampling import pick


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a value was read during a capture"
        return self.record(operation, *arguments, **(options or {}))

    def record(self, function, *arguments, **options):
        results = function(*arguments, **options)
        if not getattr(function, "is_view", False):
            self._calls.append((function, arguments, options, results))
        return results

    def replay(self):
        for function, arguments, options, results in self._calls:
            for kept, fresh in zip(tree_leaves(results), tree_leaves(function(*arguments, **options)), strict=True):
                if kept is not fresh:
                    kept.copy_(fresh)


def as_one_kernel(function):
    """For what branches on the values of tensors, which on a GPU happens within a Triton kernel."""

    def launch(*arguments):
        with _disable_current_modes() as modes:
            return modes[0].record(function, *arguments) if modes else function(*arguments)

    return launch


class ReplayableAttention:
    def __init__(self, batch, cache):
        as_one_kernel(lambda: setattr(self, "_attend", TorchAttention(batch, cache)))()

    def __call__(self, queries, layer):
        return as_one_kernel(lambda: self._attend(queries, layer))()


class ReplayableDeltaRule:
    def __init__(self, *arguments):
        as_one_kernel(lambda: setattr(self, "_run", TorchDeltaRule(*arguments)))()

    def __call__(self, *arguments):
        return as_one_kernel(lambda: self._run(*arguments))()


def replaying_backend(monkeypatch, replayed: list) -> Backend:
    """Each replay adds its tape to `replayed`."""
    monkeypatch.setattr(linear, "_native_product", lambda dtype: None)  # it takes addresses, which no tape sees
    monkeypatch.setattr(pick, "lowest_kept", as_one_kernel(pick.lowest_kept))
    monkeypatch.setattr(torch_experts, "run_experts", as_one_kernel(torch_experts.run_experts))

    def capture(run):
        with Tape() as tape:
            run()
        return lambda: (replayed.append(tape), tape.replay())

    kernels = replace(torch_kernels(), plan_attention=ReplayableAttention, plan_delta_rule=ReplayableDeltaRule)
    return Backend(kernels, capture)
