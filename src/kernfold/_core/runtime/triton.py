"""Triton kernels, given as source and compiled to PTX with no GPU."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
import linecache
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from kernfold._core.errors import UnsupportedError
from kernfold._core.runtime import cache, cuda

# Triton's interpreter replaces the language's functions while it runs, and nothing can be compiled meanwhile.
lock = threading.RLock()

# With no more registers for each thread, three programs of four warps share a multiprocessor.
THIRD_OF_REGISTERS = 168

_OLDEST = (3, 6)
_INSTALL = 'Install the triton extra: pip install ".[triton]" in a clone of kernfold.'
_SHARED_KILOBYTES = {"sm_80": 163, "sm_87": 163, "sm_90": 227, "sm_100": 227, "sm_103": 227, "sm_110": 227}
_TENSOR_MEMORY_COLUMNS = 512
_SHORT_NAMES = {"bool": "u8", "bfloat16": "bf16"}


class Kernel(NamedTuple):
    """A function of `source` that takes pointers, and tuples of them: to its inputs, and then to its results."""

    source: str
    name: str
    programs: int
    warps: int
    stages: int  # at most: it gets fewer if they do not fit in shared memory
    registers: int | None = None  # at most, for each thread: fewer let more programs share a multiprocessor


class Compiled(NamedTuple):
    assembly: str
    threads: int
    shared_bytes: int
    tensor_memory_columns: int
    scratch_bytes: int = 0  # for each program: it holds the descriptors of TMA


@functools.cache
def why_unavailable() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return f"Triton is not installed. {_INSTALL}"
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST:
        return f"It needs Triton {'.'.join(map(str, _OLDEST))}, but Triton is {triton.__version__}. {_INSTALL}"
    return None


def shared_bytes(architecture: str) -> int:
    """The most shared memory that a block may have."""
    return 1024 * _SHARED_KILOBYTES.get(architecture, 99 if architecture.startswith("sm_") else 64)


def load(source: str, on_nvidia: bool) -> dict[str, Any]:
    """The globals of `source`, run as a module."""
    import triton.language as tl

    # Triton reads each function's text through `inspect`, which looks in this cache.
    name = f"kernfold_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    linecache.cache[f"{name}.py"] = len(source), None, source.splitlines(keepends=True), f"{name}.py"
    module = {"__name__": name, "ON_NVIDIA": tl.constexpr(on_nvidia)}
    exec(compile(source, f"{name}.py", "exec"), module)
    return module


def pointer_type(array: Any) -> str:
    dtype = np.dtype(array.dtype)
    if dtype.name.startswith("float8"):  # Triton has few of these formats, and only on some GPUs. Kernels get the bits.
        return "*u8"
    return "*" + _SHORT_NAMES.get(dtype.name, f"{'fp' if dtype.kind == 'f' else dtype.kind}{8 * dtype.itemsize}")


def compile_kernel(kernel: Kernel, arguments: Sequence[Any], architecture: str) -> Compiled:
    """For an architecture such as sm_90 or gfx942. Only the dtypes of the arguments matter."""
    types, most = jax.tree.map(pointer_type, tuple(arguments)), shared_bytes(architecture)
    for stages in range(kernel.stages, 0, -1):
        compiled = _compile(kernel.source, kernel.name, types, kernel.warps, stages, architecture, kernel.registers)
        if compiled.shared_bytes <= most and compiled.tensor_memory_columns <= _TENSOR_MEMORY_COLUMNS:
            return compiled
    raise UnsupportedError(
        f"The tiles of {kernel.name} need {compiled.shared_bytes} bytes of shared memory and "
        f"{compiled.tensor_memory_columns} columns of tensor memory, which {architecture} does not have. "
        'Pass smaller tiles in config, or backend="xla".'
    )


def _ptx_version(capability: int) -> int:
    """The newest that both Triton's assembler and the driver take.

    XLA hands the PTX to the driver. Left alone, Triton labels it with its assembler's version, which may be newer.
    """
    from triton.backends.nvidia import compiler

    return min(map(compiler.ptx_get_version, (compiler.get_ptxas(capability).version, cuda.driver_version())))


@functools.lru_cache(maxsize=64)
def _compile(
    source: str, name: str, types: tuple[Any, ...], warps: int, stages: int, architecture: str, registers: int | None
) -> Compiled:
    import triton
    from triton.backends.compiler import GPUTarget

    on_nvidia = architecture.startswith("sm_")
    target = GPUTarget("cuda", int(architecture[3:]), 32) if on_nvidia else GPUTarget("hip", architecture, 64)
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False, "sanitize_overflow": False}
    options |= {"maxnreg": registers} if registers and on_nvidia else {}
    options |= {"ptx_version": _ptx_version(target.arch)} if on_nvidia else {}

    def build() -> bytes:
        # XLA aligns every buffer.
        paths = [tuple(key.idx for key in path) for path, _ in jax.tree.leaves_with_path(types)]
        aligned = {path: [["tt.divisibility", 16]] for path in paths}
        with lock:
            function = load(source, on_nvidia)[name]
            signature = dict(zip(function.arg_names, types, strict=True))
            found = triton.compile(triton.compiler.ASTSource(function, signature, {}, aligned), target, options)
        facts = found.metadata
        assembly, threads = found.asm["ptx" if on_nvidia else "amdgcn"], facts.num_warps * target.warp_size
        optional = (getattr(facts, name, 0) or 0 for name in ("tmem_size", "global_scratch_size"))
        return json.dumps([assembly, threads, facts.shared, *optional]).encode()

    identity = ("triton", triton.__version__, architecture, repr(options), name, repr(types), source)
    return Compiled(*json.loads(cache.get_or_build(identity, build)))
