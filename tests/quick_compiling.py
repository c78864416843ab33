"""With TESTS_UNOPTIMIZED, compilers do less. The arrays are small, so nearly all the time goes into compiling.

Code for a GPU is optimized as ever. So is what kernfold itself compiles for the CPU, except attention in the many tests
that do not name its backend.
"""

import functools
import itertools
import os
import re
import threading
from pathlib import Path

import jax
from jax._src import compiler
from jax._src.interpreters import mlir
from support import ON_REQUEST, UNOPTIMIZED

from kernfold._core import options
from kernfold._core.runtime import cpu, cuda

# In characters. Eager operations and most dense formulas are shorter, and longer programs seldom come twice.
_SHORT = 30_000
_POCL_HEADER = Path("/usr/share/pocl/include/opencl-c.h")


def install():
    compile_and_load, for_every_platform = compiler.backend_compile_and_load, UNOPTIMIZED
    if cuda.device_count():
        compile_and_load, for_every_platform = _unoptimized_on_the_cpu(compile_and_load), {"xla_gpu_autotune_level": 0}
    compiler.backend_compile_and_load = _keeping_short_programs(compile_and_load)
    flags = (f"--{name}={str(value).lower()}" for name, value in for_every_platform.items())
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
    cpu.program_of = _hurrying_attention(cpu.program_of)
    os.environ.setdefault("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")
    os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")
    # Inductor would spend half a minute on trying the C++ compiler, and on a header for two small kernels.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    os.environ.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
    if "opencl" in ON_REQUEST and _POCL_HEADER.exists():
        _shorten_the_header_of_pocl()
    if jax.__version_info__ < (0, 11):
        mlir.make_ir_context = _reusing(mlir.make_ir_context)


def _unoptimized_on_the_cpu(compile_and_load):
    def hurrying(backend, module, devices, options, callbacks):
        if backend.platform == "cpu":
            options.env_option_overrides = [*(UNOPTIMIZED | dict(options.env_option_overrides)).items()]
        return compile_and_load(backend, module, devices, options, callbacks)

    return hurrying


def _hurrying_attention(program_of):
    unoptimized = functools.lru_cache(maxsize=256)(functools.partial(cpu.CpuProgram, quickly=True))

    def hurrying(source, names):
        is_incidental = names[0].startswith("attention") and dict(options.active()).get("backend") != "llvm"
        return (unoptimized if is_incidental else program_of)(source, names)

    return hurrying


def _keeping_short_programs(compile_and_load):
    """JAX would compile the same program again under each value of kf.options, and for each file of tests."""
    kept = {}

    def remembering(backend, module, devices, options, callbacks):
        text = module.operation.get_asm()
        if callbacks or len(text) > _SHORT or "custom_call" in text:
            return compile_and_load(backend, module, devices, options, callbacks)
        key = text, tuple(devices), options.SerializeAsString()
        kept[key] = kept.pop(key, None) or compile_and_load(backend, module, devices, options, callbacks)
        # Each takes several of the 65,530 mappings of memory that Linux allows a process.
        if len(kept) > 1000:
            del kept[next(iter(kept))]
        return kept[key]

    return remembering


def _reusing(make_context):
    """Making an MLIR context is half the work of lowering a short program. Later versions of JAX reuse theirs too."""
    calls = itertools.count()
    latest = functools.lru_cache(maxsize=1)(lambda thread, generation: make_context())
    return lambda: latest(threading.get_ident(), next(calls) // 20)


def _shorten_the_header_of_pocl():
    """PoCL 3.1 reads 14,000 declarations twice for each kernel. Give it just those of the functions that it names."""
    import pyopencl

    text = re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", _POCL_HEADER.read_text("utf-8"))
    lines = [(line, re.match(r"[^#(]*__ovld[^(]*?(\w+)\([^;]*\);\s*$", line)) for line in text.splitlines() if line]

    class Program(pyopencl.Program):
        def __init__(self, context, source=None, *binaries):
            self.flags = []
            is_ours = isinstance(source, str) and "kernfold" in source
            if is_ours and context.devices[0].platform.version.startswith("OpenCL 3.0 PoCL 3.1"):
                words = {*re.findall(r"\w+", source)}
                header = (line for line, declares in lines if not declares or declares[1] in words)
                source = "\n".join(["#undef _OPENCL_H_", *header, source])
                self.flags = ["-D_OPENCL_H_", f"-I{_POCL_HEADER.parent}"]
            super().__init__(context, source, *binaries)

        def build(self, options=(), *arguments, **keywords):
            return super().build([*options, *self.flags] if self.flags else options, *arguments, **keywords)

    pyopencl.Program = Program
