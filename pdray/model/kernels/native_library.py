"""Builds the C++ kernels in `native/` for this CPU on first use, and loads them."""

import ctypes
import fcntl
import hashlib
import logging
import os
import platform
import shlex
import subprocess
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, c_double, c_long, c_void_p
from functools import cache
from pathlib import Path

import torch

from pdray.protocol.cache_folder import cache_folder
from pdray.protocol.errors import LaunchError
from pdray.protocol.geometry import DTYPE_BYTES, PAGE_TOKENS

logger = logging.getLogger(__name__)

_SOURCES = Path(__file__).with_name("native")
_FLAGS = ["-std=c++17", "-O2", "-fno-math-errno", "-fPIC", "-fvisibility=hidden"]
_FASTEST, _INVARIANT = ["-ffp-contract=fast"], ["-ffp-contract=off", "-DINVARIANT"]
_BUILD_ERRORS = OSError, RuntimeError, AttributeError, subprocess.CalledProcessError
_THIS_CPU = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"


def _signature(pointers: int, integers: int, doubles: int = 0) -> type:
    return CFUNCTYPE(None, *[c_void_p] * pointers, *[c_long] * integers, *[c_double] * doubles)


class Table(ctypes.Structure):
    """One dtype's kernels, as in `library.cpp`. `linear` is null unless it is invariant, or this CPU's fastest."""

    _fields_ = (
        ("add_rms_norm", _signature(5, 2, 2)),
        ("rotate_and_store", _signature(9, 7, 2)),
        ("silu_mul", _signature(2, 2)),
        ("delta_rule", _signature(8, 1, 1)),
        ("linear_fp8", _signature(6, 5)),
        ("expand_fp8", _signature(4, 4)),
        ("attend", _signature(4, 0)),
        ("linear", _signature(4, 3)),
        ("linear_to_float32", _signature(4, 3)),
    )


Tables = dict[torch.dtype, Table]
Library = Callable[[], Tables]


@cache
def tables() -> Tables:
    """The kernels for each dtype, or none if they cannot be built."""
    try:
        return load(build(_compiler()))
    except _BUILD_ERRORS as error:
        logger.warning("slower kernels will run, as the C++ ones %s", _needs(error))
        return {}


@cache
def invariant_tables() -> Tables:
    """A second build, in which a token's results do not depend on the rest of its step. It has no stand-in."""
    try:
        return load(build(_compiler(), invariant=True))
    except _BUILD_ERRORS as error:
        raise LaunchError(f"deterministic=True runs a CPU on the C++ kernels, which {_needs(error)}") from None


def _compiler() -> list[str]:
    return [*shlex.split(os.environ.get("CXX") or "c++"), _THIS_CPU]


def _needs(error: Exception) -> str:
    lines = (getattr(error, "stderr", None) or str(error)).splitlines()
    cause = next((line for line in lines if "error" in line), lines[0])
    return f"need a compiler (c++ or $CXX) and a writable ~/.cache: {cause}"


def load(path: Path) -> Tables:
    library, torch_library = ctypes.CDLL(str(path)), ctypes.CDLL(torch._C.__file__)
    openmp = torch_library.GOMP_parallel, torch_library.omp_get_max_threads  # whichever runtime torch came with
    (c_void_p * 2).in_dll(library, "openmp")[:] = [ctypes.cast(function, c_void_p) for function in openmp]
    return {getattr(torch, dtype): Table.in_dll(library, dtype) for dtype in DTYPE_BYTES}


def build(compiler: Sequence[str], *, invariant: bool = False) -> Path:
    """The library's path in the user's cache. Of the nodes that start together, one builds it and the rest wait."""
    command = [*compiler, *_FLAGS, *(_INVARIANT if invariant else _FASTEST), f"-DPAGE_TOKENS={PAGE_TOKENS}"]
    # The predefined macros name the compiler's version and each feature of the CPU that it will use.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    sources = [path.read_text() for path in sorted(_SOURCES.iterdir())]
    key = hashlib.sha256(repr((command, sorted(macros.splitlines()), sources)).encode()).hexdigest()

    folder = cache_folder()
    path = folder / f"kernels-{key[:24]}.so"
    if not path.exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                unfinished = path.with_suffix(".part")
                _run([*command, "-shared", str(_SOURCES / "library.cpp"), "-o", str(unfinished)])
                unfinished.replace(path)
    return path


def _run(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True, errors="replace").stdout
