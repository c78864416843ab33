"""Native programs as XLA custom calls, with no Python between XLA and the kernel.

There is one handler for each platform, compiled by llvmlite from `xla_ffi.ll`. A call names its
program by a hash, which the handler looks up in a list that only grows.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import hashlib
import importlib.resources
import os
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import numpy as np

from kernfold._core.runtime import cpu, cuda
from kernfold._core.runtime.native import Launch, Program

_lock = threading.Lock()
# XLA may run a call at any later time, so these programs are never unloaded.
_listed: dict[int, tuple[Program | Chain, ctypes.Array[ctypes.c_int64]]] = {}


def handler_source(processor: cpu.Processor) -> str:
    source = importlib.resources.files(__package__).joinpath("xla_ffi.ll").read_text("utf-8")
    return source.replace("@sched_yield", "@SwitchToThread") if "windows" in processor.triple else source


@functools.cache
def _handlers() -> cpu.CpuProgram:
    names = "run_on_cpu", "run_on_cuda", "run_in_python", "run_for_torch", "list_program"
    return cpu.CpuProgram(handler_source(cpu.host()), names, quickly=True)


def torch_handler() -> int:
    """The address of the function that shares a stage's blocks among PyTorch's threads."""
    return _handlers().entries[3]


@functools.cache
def _target(platform: str) -> str:
    name, handler = f"kernfold_{platform}", _handlers().entries[("cpu", "cuda", "callback").index(platform)]
    capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(handler))
    jax.ffi.register_ffi_target(name, capsule, platform="CUDA" if platform == "cuda" else "cpu")
    return name


@functools.cache
def _wait_at_exit() -> None:
    """A callback into a Python that is shutting down never returns, and XLA would wait for it for ever."""
    process = os.getpid()

    @atexit.register
    def wait() -> None:
        # A program waits for the earlier ones on its device, and a collective for the earlier collectives.
        devices = jax.local_devices(backend="cpu") if os.getpid() == process else []
        for group in [[device] for device in devices] + [devices] * (len(devices) > 1):
            with jax.set_mesh(jax.sharding.Mesh(np.array(group), ("all",))):
                jax.device_put(np.zeros(len(group), "float32"), jax.P("all")).sum().block_until_ready()


class Callback(Program):
    """A Python function of the buffers' addresses. Unlike JAX's callbacks, it runs inside a partitioned call too."""

    platform = "callback"

    def __init__(self, identity: str, function: Callable[[Sequence[int]], None], count: int) -> None:
        def entry(words: Sequence[int]) -> int | None:
            try:
                function(words[:count])
                return None
            except BaseException:  # XLA raises it again, as an error of its own.
                self._message = ctypes.create_string_buffer(traceback.format_exc().encode())
                return ctypes.addressof(self._message)

        _wait_at_exit()
        self._entry = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64))(entry)
        super().__init__(identity.encode(), (ctypes.c_void_p.from_buffer(self._entry).value or 0,))

    def launch(self, launch: Launch, words: bytes, device: int, stream: int) -> None:
        self._entry((ctypes.c_uint64 * (len(words) // 8)).from_buffer_copy(words))


class Chain:
    """The kernels of several cubins, as the stages of one call. Each stage's width has its own shared memory."""

    platform, shared_bytes = "cuda", 0

    def __init__(self, programs: Sequence[Program]) -> None:
        self.entries = tuple(entry for each in programs for entry in each.entries)
        self.id = int.from_bytes(hashlib.sha256(repr([each.id for each in programs]).encode()).digest()[:7])


def call(program: Program, launch: Launch, inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """A generated kernel, which takes the addresses of its inputs and its outputs, and then its sizes."""
    widths = [launch.lanes if program.platform == "cuda" else cpu.blocks_in_a_task(work) for work in launch.work]
    count, stages = len(inputs) + len(launch.outputs), list(zip(launch.blocks, widths, strict=True))
    results = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in launch.outputs]
    return run(program, stages, [0] * count + list(launch.sizes), range(count), inputs, results, {})


def run(
    program: Program | Chain,
    stages: Sequence[tuple[int, int]],
    words: Iterable[int],
    places: Iterable[int],
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int],
) -> Sequence[jax.Array]:
    """The first four arguments make the plan that `xla_ffi.ll` describes."""
    with _lock:
        target = _target(program.platform)
        if program.entries and program.id not in _listed:
            launcher = cuda.launcher_address() if program.platform == "cuda" else 0
            entry = (ctypes.c_int64 * (3 + len(program.entries)))(0, program.id, launcher, *program.entries)
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_handlers().entries[-1])(entry)
            _listed[program.id] = program, entry
    plan = [program.id, len(stages), cpu.thread_count()]
    for blocks, width in stages:
        plan += [blocks, width | program.shared_bytes << 32]
    function = jax.ffi.ffi_call(target, results, input_output_aliases=dict(aliases), vmap_method="sequential")
    # NumPy's attributes keep their 64 bits, whatever JAX's default is.
    return function(*operands, plan=np.array([*plan, *places, *words], np.int64))
