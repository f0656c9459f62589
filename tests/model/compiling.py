"""Compiles Triton kernels for GPUs that this machine does not have."""

import hashlib
import json
import tempfile
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.compiler import ASTSource, make_backend
from triton.runtime import JITFunction
from triton.runtime.cache import get_cache_key, get_cache_manager
from triton.runtime.jit import create_function_from_signature

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}  # that one program may have, by target
TENSOR_MEMORY_COLUMNS = 512


class Needs(NamedTuple):
    shared_bytes: int
    tensor_memory_columns: int


@cache
def _backend(target: int):
    return make_backend(GPUTarget("cuda", target, 32))


@cache
def _binder(function: JITFunction):
    return create_function_from_signature(function.signature, function.params, _backend(90))


@dataclass(frozen=True)
class Variant:
    """A kernel as Triton specialises it for one launch. Each `key` costs a compilation."""

    function: JITFunction
    arguments: dict
    specialization: list
    options: dict

    @classmethod
    def of(cls, function: JITFunction, arguments: list, options: dict) -> "Variant":
        return cls(function, *_binder(function)(*arguments, **options))

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def key(self) -> str:
        return f"{self.name} {self.specialization} {self.options}"

    def needs(self, target: int) -> Needs:
        """Stops once memory has been allocated, which is long before LLVM. Triton's cache keeps the answer."""
        backend, (source, options) = _backend(target), self._source(target)
        key = hashlib.sha256(f"needs {get_cache_key(source, backend, options, {})}".encode()).hexdigest()
        store = get_cache_manager(key)
        if not store.get_file("needs.json"):
            store.put(json.dumps(_allocate(self._generic_ir, options, target)), "needs.json", binary=False)
        with open(store.get_file("needs.json")) as file:
            return Needs(*json.load(file))

    def needs_when_compiled_whole(self, target: int) -> Needs:
        source, options = self._source(target)
        metadata = triton.compile(source, _backend(target).target, vars(options)).metadata
        return Needs(metadata.shared, metadata.tmem_size or 0)

    @cached_property
    def _generic_ir(self) -> str:
        """The front end takes half of the time, and gives the same for each of the targets."""
        backend, (source, options) = _backend(90), self._source(90)
        functions, context = backend.get_codegen_implementation(options), _context()
        module = source.make_ir(backend.target, options, functions, backend.get_module_map(), context)
        return str(backend.make_ttir(module, {}, options, 90))

    def _source(self, target: int):
        packed = self.function._pack_args(_backend(target), self.options, self.arguments, self.specialization, None)
        return ASTSource(self.function, *packed[1:]), packed[0]


def _context():
    context = ir.context()
    ir.load_dialects(context)
    _backend(90).load_dialects(context)
    return context


def _allocate(generic_ir: str, options, target: int) -> Needs:
    context = _context()
    with tempfile.NamedTemporaryFile("w") as file:
        print(generic_ir, file=file, flush=True)
        module = ir.parse_mlir_module(file.name, context)
    module.context = context
    module = _backend(target).make_ttgir(module, {}, options, target)
    manager = ir.pass_manager(context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.convert.add_scf_to_cf(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, target, get_ptx_version_from_options(options, target))
    nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
    manager.run(module, "allocate")
    return Needs(module.get_int_attr("ttg.shared"), module.get_int_attr("ttg.tensor_memory_size") or 0)
