"""Triton kernels, given as source, and compiled with or without a GPU."""

from __future__ import annotations

import base64
import dataclasses
import functools
import hashlib
import importlib
import json
import linecache
import re
from typing import Any

from kernfold._core import threads
from kernfold._core.errors import UnsupportedError
from kernfold._core.runtime import cache, cuda, cuda_packages, launch
from kernfold._core.runtime.launch import Kernel, Output, Parameter

# Triton's interpreter replaces the language's functions while it runs, and nothing can be compiled meanwhile.
lock = threads.lock()

# With no more registers for each thread, three programs of four warps share a multiprocessor.
THIRD_OF_REGISTERS = 168

_OLDEST = (3, 6)
_INSTALL = 'Install the triton extra: pip install ".[triton]" in a clone of kernfold.'
_SHARED_KILOBYTES = {"sm_80": 163, "sm_87": 163, "sm_90": 227, "sm_100": 227, "sm_103": 227, "sm_110": 227}
_TENSOR_MEMORY_COLUMNS = 512
# Later GPUs run the PTX of these architectures. It has the version of CUDA 12.0, so that any supported driver takes it.
_PORTABLE, _PORTABLE_PTX = ("sm_80", "sm_86"), 80


@dataclasses.dataclass(frozen=True, eq=False)
class Compiled:
    name: str
    architecture: str
    binary: bytes
    assembly: str
    threads: int
    shared_bytes: int
    tensor_memory_columns: int
    scratch_bytes: int  # For each program. They hold the descriptors of TMA.

    @functools.cached_property
    def program(self) -> cuda.CudaProgram:
        ptx = self.assembly if self.architecture in _PORTABLE else ""
        return cuda.load(self.binary, (self.name,), self.architecture, self.shared_bytes, ptx)

    @functools.cached_property
    def starts_early(self) -> bool:
        return "griddepcontrol.wait" in self.assembly


def scratch(size: int) -> tuple[Parameter, Parameter]:
    """The two pointers that Triton adds to every kernel. The second is for its profiler."""
    null = Parameter("i64", value=0)
    return Parameter("*u8", value=Output((size,), "uint8")) if size else null, null


@functools.cache
def why_unavailable() -> str | None:
    try:
        import triton

        importlib.import_module("cuda.bindings")
    except ImportError as error:
        return f"{'Triton' if error.name == 'triton' else 'cuda-bindings'} is not installed. {_INSTALL}"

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


def compile_kernel(kernel: Kernel, signature: tuple[Any, ...], architecture: str) -> Compiled:
    """For an architecture such as sm_90 or gfx942, and the `launch.parameters` of some arguments."""
    # A cache must keep no array alive.
    signature = launch.mapped(lambda each: Parameter(each.type, each.divisor, each.constant), signature)
    most = shared_bytes(architecture)
    for stages in range(kernel.stages, 0, -1):
        compiled = _compile(kernel._replace(programs=1, stages=stages), signature, architecture)
        if compiled.shared_bytes <= most and compiled.tensor_memory_columns <= _TENSOR_MEMORY_COLUMNS:
            return compiled
    raise UnsupportedError(
        f"The tiles of {kernel.name} need {compiled.shared_bytes} bytes of shared memory and "
        f"{compiled.tensor_memory_columns} columns of tensor memory, which {architecture} does not have. "
        'Pass smaller tiles in config, or backend="xla".'
    )


def _with_32_bit_descriptors(ptx: str) -> str:
    """Build wgmma's descriptors of narrow tiles from two halves, which never carry, and not by a 64-bit addition.

    If one address serves tiles of two swizzles, ptxas 12.8 takes that sum's terms from registers that do not hold them.
    The constants of the narrow swizzles are the negative ones.
    """
    addresses = set(re.findall(r"cvt\.u64\.u32\s+(%rd\d+),", ptx))
    descriptors = set(re.findall(r"%rd\d+", "".join(re.findall(r"wgmma\.mma_async.*", ptx))))

    def in_halves(addition: re.Match[str]) -> str:
        result, address, constant = addition.groups()
        if result not in descriptors or address not in addresses:
            return addition[0]
        high, low = divmod(int(constant) % 2**64, 2**32)
        steps = f"cvt.u32.u64 low, {address}; add.u32 low, low, {low}; mov.b32 high, {high};"
        return f"{{ .reg .b32 low, high; {steps} mov.b64 {result}, {{low, high}}; }}"

    return re.sub(r"add\.s64\s+(%rd\d+), (%rd\d+), (-\d{18,});", in_halves, ptx)


@functools.lru_cache(maxsize=256)
def _compile(kernel: Kernel, signature: tuple[Any, ...], architecture: str) -> Compiled:
    import triton
    from triton.backends.compiler import GPUTarget

    on_nvidia = architecture.startswith("sm_")
    target = GPUTarget("cuda", int(architecture[3:]), 32) if on_nvidia else GPUTarget("hip", architecture, 64)
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages}
    options |= {"enable_fp_fusion": False, "sanitize_overflow": False}
    options |= {"ptx_version": _PORTABLE_PTX} if architecture in _PORTABLE else {}
    options |= {"maxnreg": kernel.registers} if kernel.registers and on_nvidia else {}

    def build() -> bytes:
        flat = list(launch.leaves(signature))
        constants = {path: each.constant for path, each in flat if each.constant is not None}
        hints = {path: [["tt.divisibility", each.divisor]] for path, each in flat if each.divisor > 1}
        with lock, triton.knobs.nvidia.scope():
            if cuda_packages.major() == 12:
                # For recent GPUs Triton may have an assembler of CUDA 13, whose cubins this driver would refuse.
                triton.knobs.nvidia.ptxas_blackwell = triton.knobs.nvidia.ptxas.path
            function = load(kernel.source, on_nvidia)[kernel.name]
            types = dict(zip(function.arg_names, launch.mapped(lambda each: each.type, signature), strict=True))
            found = triton.compile(triton.compiler.ASTSource(function, types, constants, hints), target, options)
            facts, binary, assembly = found.metadata, found.kernel, found.asm["ptx" if on_nvidia else "amdgcn"]
            if (mended := _with_32_bit_descriptors(assembly)) != assembly:
                assembly, backend = mended, triton.compiler.make_backend(target)
                binary = backend.make_cubin(mended, facts._asdict(), backend.parse_options(options), target.arch)
        binary, lanes = base64.b64encode(binary).decode(), facts.num_warps * target.warp_size
        optional = (getattr(facts, name, 0) or 0 for name in ("tmem_size", "global_scratch_size"))
        return json.dumps([binary, assembly, lanes, facts.shared, *optional]).encode()

    compiler = f"triton {triton.__version__} for CUDA {cuda_packages.major()}"
    identity = (compiler, architecture, repr(options), kernel.name, repr(signature), kernel.source)
    binary, *facts = json.loads(cache.get_or_build(identity, build))
    return Compiled(kernel.name, architecture, base64.b64decode(binary), *facts)
