"""A stand-in for a GPU. CUDA tensors become meta tensors, which have no values, and all that is queued is noted."""

import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import JITFunction

from pdray.model.ranks import RankGroup, group_of
from tests.model.compiling import Variant

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}


class CaptureError(Exception):
    """What a CUDA graph would refuse, or silently freeze."""


@dataclass
class Activity:
    launches: list[str] = field(default_factory=list)
    uploads: int = 0
    downloads: int = 0
    replays: int = 0
    waits: list[str] = field(default_factory=list)  # each makes the host wait for all that is queued
    collectives: list[tuple] = field(default_factory=list)  # with those within replays
    compiled: list[Variant] = field(default_factory=list)
    marks: int = 0
    live_bytes: int = 0  # of what it has allocated on the device
    peak_bytes: int = 0

    @property
    def num_calls(self) -> int:
        """All that the host asked of the device."""
        return len(self.launches) + self.uploads + self.downloads + self.replays


class MetaGpu:
    """Within `watch`, code runs as it would with a GPU. Triton's kernels are specialised, but not compiled."""

    def __init__(self):
        self.variants: dict[str, Variant] = {}
        self.graphs: list[Activity] = []
        self._activity, self._capturing, self._pinned = Activity(), False, []

    @contextmanager
    def watch(self):
        self._activity, self._pinned = Activity(), []
        cuda = {
            "Event": self._event,
            "Stream": lambda: SimpleNamespace(wait_stream=lambda other: None, synchronize=self._synchronize),
            "current_stream": lambda: torch.cuda.Stream(),
            "stream": lambda stream: nullcontext(),
            "synchronize": self._synchronize,
            "graph_pool_handle": lambda: None,
            "CUDAGraph": self._graph,
            "graph": self._capture,
        }
        with ExitStack() as stack:
            stack.enter_context(patch.multiple(torch.cuda, **cuda))
            stack.enter_context(patch.object(torch._C, "_accelerator_setAllocatorSettings", lambda settings: None))
            stack.enter_context(patch.object(JITFunction, "run", lambda *args, **kwargs: self._run(*args, **kwargs)))
            stack.enter_context(_CudaAsMeta(self))
            stack.enter_context(_Operations(self))
            yield self._activity

    def group(self, size: int, deterministic: bool = False) -> RankGroup:
        """Its collectives wait for nobody, so ranks can be run one after another and then compared."""

        def collective(name):
            def queue(*tensors):
                tensors = tree_leaves(tensors)
                assert all(tensor.is_meta and tensor.is_contiguous() for tensor in tensors)
                self.launch(name, tensors)
                self._activity.collectives.append((name, *((tuple(each.shape), each.dtype) for each in tensors)))
                return SimpleNamespace(wait=lambda: None)

            return queue

        names = "allreduce", "broadcast", "_allgather_base", "_reduce_scatter_base", "alltoall_base"
        return group_of(SimpleNamespace(size=lambda: size, **{name: collective(name) for name in names}), deterministic)

    def launch(self, name: str, tensors: list[Tensor]) -> None:
        self.refuse_host_tensors(name, tensors)
        if any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            self.wait(f"{name} of a host tensor")
        self._activity.launches.append(name)

    def copy(self, source: Tensor, target: Tensor, non_blocking: bool) -> None:
        host, direction = (source, "upload") if source.is_cpu else (target, "download")
        self.refuse_host_tensors(direction, [host])
        self._activity.uploads += source.is_cpu
        self._activity.downloads += target.is_cpu
        if not non_blocking:
            self.wait(f"blocking {direction}")
        elif not any(host.untyped_storage() is storage for storage in self._pinned):
            self.wait(f"{direction} with pageable memory")

    def allocate(self, tensor: Tensor) -> None:
        activity, storage = self._activity, tensor.untyped_storage()
        size = storage.nbytes()
        activity.live_bytes += size
        activity.peak_bytes = max(activity.peak_bytes, activity.live_bytes)
        weakref.finalize(storage, lambda: setattr(activity, "live_bytes", activity.live_bytes - size))

    def pinned(self, tensor: Tensor) -> Tensor:
        self._pinned.append(tensor.untyped_storage())
        return tensor

    def wait(self, cause: str) -> None:
        if self._capturing:
            raise CaptureError(f"{cause} waits for the device")
        self._activity.waits.append(cause)

    def refuse_host_tensors(self, name: str, tensors: list[Tensor]) -> None:
        if self._capturing and any(tensor.is_cpu for tensor in tensors):
            raise CaptureError(f"{name} has a host tensor")

    def _synchronize(self) -> None:
        self.wait("synchronize")

    def _event(self, blocking=False):
        def record():
            self._activity.marks += 1

        return SimpleNamespace(record=record, query=lambda: False, synchronize=self._synchronize)

    def _graph(self):
        def replay():
            self._activity.replays += 1
            self._activity.collectives += graph.activity.collectives

        graph = SimpleNamespace(replay=replay, activity=Activity())
        return graph

    @contextmanager
    def _capture(self, graph, pool, stream, capture_error_mode):
        outside, self._activity, self._capturing = self._activity, graph.activity, True
        try:
            yield
        finally:
            self._activity, self._capturing = outside, False
        self.graphs.append(graph.activity)

    def _run(self, function, *arguments, grid, warmup, **options):
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        assert all(tensor.is_meta for tensor in tensors) and max(grid[1:], default=0) < 2**16
        variant = Variant.of(function, [_pointer(each) for each in arguments], options)
        if variant.key not in self.variants:
            if self._capturing:
                raise CaptureError(f"{variant.name} is compiled")
            self.variants[variant.key] = variant
            self._activity.compiled.append(variant)
        self.launch(variant.name, tensors)


def _pointer(argument):
    """Triton specialises on whether an address is a multiple of 16, as that of every allocation is."""
    if not isinstance(argument, Tensor):
        return argument
    address = argument.storage_offset() * argument.itemsize
    return SimpleNamespace(dtype=argument.dtype, data_ptr=lambda: address)


def _is_cuda(value) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class _CudaAsMeta(TorchFunctionMode):
    def __init__(self, gpu: MetaGpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if _is_cuda(options.get("device")):
            options["device"] = "meta"
        if function is Tensor.to:
            arguments = ["meta" if _is_cuda(each) else each for each in arguments]
        elif function is Tensor.pin_memory:
            return self._gpu.pinned(arguments[0].clone())
        elif function == Tensor.is_cuda.__get__:
            return arguments[0].is_meta
        elif function in (torch.tensor, torch.as_tensor) and str(options.get("device")) == "meta":
            self._gpu.copy(torch.empty(1), torch.empty(1, device="meta"), non_blocking=False)
        elif function is F.scaled_dot_product_attention:  # the meta device has no fused kernel
            self._gpu.launch("attention", arguments[:3])
            return torch.empty_like(arguments[0])
        return function(*arguments, **options)


class _Operations(TorchDispatchMode):
    def __init__(self, gpu: MetaGpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        gpu, options, name = self._gpu, options or {}, operation.overloadpacket.__name__
        if _is_composite(operation):  # inference mode hands these over whole
            with self:
                return operation._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments, **options)
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, Tensor)]
        if operation is aten._to_copy.default and options.get("device", tensors[0].device) != tensors[0].device:
            source, non_blocking = tensors[0], options.get("non_blocking", False)
            target = torch.zeros(source.shape, dtype=options.get("dtype", source.dtype), device=options["device"])
            gpu.copy(source, gpu.pinned(target) if non_blocking and target.is_cpu else target, non_blocking)
            return target
        if operation is aten.copy_.default and tensors[0].device != tensors[1].device:
            gpu.copy(tensors[1], tensors[0], any(arguments[2:]))
            return tensors[0]
        if any(tensor.is_meta for tensor in tensors) and _reads_values(operation, tensors):
            gpu.wait(name)
            return 0 if operation is aten._local_scalar_dense.default else tensors[0]

        if operation is aten.mm.dtype:  # which the meta device of torch 2.9 lacks
            results = aten.mm.default(*arguments[:2]).to(arguments[2])
        else:
            results = operation(*arguments, **options)
        if operation.is_view or operation is aten._unsafe_view.default:
            return results
        outputs = [each for each in tree_leaves(results) if isinstance(each, Tensor)]
        for output in outputs:
            if output.is_meta and not any(output is tensor for tensor in tensors):
                gpu.allocate(output)
        if operation.overloadpacket not in _ALLOCATIONS:
            tensors += outputs
            if any(tensor.is_meta for tensor in tensors):
                gpu.launch(name, tensors)
            else:
                gpu.refuse_host_tensors(name, tensors)
        return results


@cache
def _is_composite(operation) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), "CompositeImplicitAutograd")


def _reads_values(operation, tensors: list[Tensor]) -> bool:
    """Whether the host needs what the device computed, as a number or for the shape of the result."""
    if operation.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        indices = tensors[1:] if operation.overloadpacket is aten.index else tensors[1:-1]
        return any(index.dtype == torch.bool for index in indices)
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))
