"""Native programs as XLA custom calls, with no Python between XLA and the kernel.

There is one handler for each platform, compiled by llvmlite from `xla_ffi.ll`. A call names its
program by a hash, which the handler looks up in a list that only grows.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.resources
import threading
from collections.abc import Sequence

import jax
import numpy as np

from kernfold._core.runtime import cpu, cuda
from kernfold._core.runtime.native import Launch, Program

_lock = threading.Lock()
# XLA may run a call at any later time, so these programs are never unloaded.
_listed: dict[int, tuple[Program, ctypes.Array[ctypes.c_int64]]] = {}


def handler_source(processor: cpu.Processor) -> str:
    source = importlib.resources.files(__package__).joinpath("xla_ffi.ll").read_text("utf-8")
    return source.replace("@sched_yield", "@SwitchToThread") if "windows" in processor.triple else source


@functools.cache
def _handlers() -> cpu.CpuProgram:
    return cpu.CpuProgram(handler_source(cpu.host()), ("run_on_cpu", "run_on_cuda", "list_program"), quickly=True)


@functools.cache
def _target(platform: str) -> str:
    name, handler = f"kernfold_{platform}", _handlers().entries[platform == "cuda"]
    capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(handler))
    jax.ffi.register_ffi_target(name, capsule, platform="CUDA" if platform == "cuda" else "cpu")
    return name


def call(program: Program, launch: Launch, inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
    on_gpu = program.platform == "cuda"
    with _lock:
        target = _target(program.platform)
        if program.id not in _listed:
            entry = (ctypes.c_int64 * 5)(0, program.id, cuda.launcher_address() if on_gpu else 0, *program.entries)
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_handlers().entries[2])(entry)
            _listed[program.id] = program, entry
    plan = [program.id, len(launch.blocks), cpu.thread_count()]
    for blocks, work in zip(launch.blocks, launch.work, strict=True):
        plan += [blocks, launch.lanes | program.shared_bytes << 32 if on_gpu else cpu.blocks_in_a_task(work)]
    # NumPy's attributes keep their 64 bits, whatever JAX's default is.
    results = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in launch.outputs]
    return jax.ffi.ffi_call(target, results)(*inputs, plan=np.array([*plan, *launch.sizes], np.int64))
