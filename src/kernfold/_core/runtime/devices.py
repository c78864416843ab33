"""The devices of this machine."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import platform
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kernfold._core import threads
from kernfold._core.options import Backend, Platform
from kernfold._core.runtime import cpu, cuda, hip, opencl, sycl
from kernfold._core.runtime.arrays import Target


@dataclasses.dataclass(frozen=True)
class Device:
    """An entry of `devices()`. Memory is in bytes, and 0 stands for a figure that the system does not give."""

    index: int
    name: str
    platform: Platform
    compute_units: int
    max_work_group_size: int
    global_memory: int
    local_memory: int
    clock_mhz: int
    backend: Backend  # the one that runs on it. A device that several drivers reach has an entry for each


def _system_fact(path: str, pattern: str) -> str:
    try:
        found = re.search(pattern, Path(path).read_text())
    except OSError:
        return ""
    return found[1] if found else ""


def host() -> Device:
    return Device(
        index=0,
        name=_system_fact("/proc/cpuinfo", r"model name\s*: (.+)") or platform.processor() or platform.machine(),
        platform=Platform.CPU,
        compute_units=cpu.thread_count(),
        max_work_group_size=cpu.host().vector_bytes // 4,
        global_memory=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 0,
        local_memory=1024 * int(_system_fact("/sys/devices/system/cpu/cpu0/cache/index0/size", r"(\d+)K") or 0),
        clock_mhz=int(_system_fact("/proc/cpuinfo", r"cpu MHz\s*: (\d+)") or 0),
        backend=Backend.LLVM,
    )


def memory(target: Target) -> int:
    """The most bytes that this process could have on a device, or 0 if that is not known."""
    if describe := {"cuda": cuda.gpu, "rocm": hip.hardware, "opencl": opencl.hardware}.get(target.platform):
        return describe(target.ordinal).memory
    paths = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
    limits = [host().global_memory, *(int(_system_fact(path, r"(\d+)") or 0) for path in paths)]
    return min(filter(None, limits), default=0) if target.platform == "cpu" else 0


class TensorDevice(NamedTuple):
    """The device of a call on PyTorch's tensors. While JAX traces that call, it stands in for JAX's own devices."""

    platform: str
    ordinal: int = 0
    gpu: tuple[int, int] | None = None  # as `jax_gpu_figures` gives them
    name: str = ""
    steady: bool = False  # whether the call's shapes recur, so that kernels may be compiled for them
    # It runs a function of JAX's arrays there. See `_core/torch/context.py`.
    runner: Any = None


_thread = threading.local()


def traced_for() -> TensorDevice | None:
    """The tensors' device, if this thread is tracing a call on tensors."""
    return getattr(_thread, "device", None)


@contextlib.contextmanager
def tracing_for(device: TensorDevice) -> Iterator[None]:
    outer, _thread.device = traced_for(), device
    try:
        # What JAX has traced for one device must not be used for another.
        with _jit_cache_key()(device):
            yield
    finally:
        _thread.device = outer


@threads.once
def _jit_cache_key() -> Any:
    import jax

    return jax.make_user_context(None)  # type: ignore[no-untyped-call]


def jax_platform() -> str:
    """Where JAX runs a call whose arrays are not committed to a device."""
    import jax

    if tensors := traced_for():
        return "gpu" if tensors.platform == "cuda" else tensors.platform
    device = jax.default_device.value
    return str(getattr(device, "platform", device) or jax.default_backend())


def jax_device(platform: str) -> Any:
    """JAX's first device of a platform, or None. A program can be lowered for a platform that is not here."""
    import jax

    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return None


def jax_gpu_figures() -> tuple[int, int] | None:
    """The compute capability of JAX's first NVIDIA GPU, as 90 for Hopper, and its multiprocessors."""
    if tensors := traced_for():
        return tensors.gpu
    device = jax_device("cuda")
    return device and (int(device.compute_capability.replace(".", "")), int(device.core_count))


def with_ordinals() -> Iterator[tuple[Device, int]]:
    """Each device, and its place among its backend's. A driver is started only when the list reaches it."""
    yield host(), 0
    indices = itertools.count(1)
    for backend, count, describe in (
        (Backend.CUDA, cuda.device_count, cuda.gpu),
        (Backend.HIP, hip.device_count, hip.hardware),
        (Backend.OPENCL, opencl.device_count, opencl.hardware),
        (Backend.SYCL, sycl.device_count, sycl.hardware),
    ):
        for ordinal, each in enumerate(map(describe, range(count()))):
            figures = each.multiprocessors, each.max_threads, each.memory, each.shared_memory, each.clock_mhz
            kind = Platform.CPU if each.is_cpu else Platform.GPU
            yield Device(next(indices), each.name, kind, *figures, backend), ordinal


def devices() -> list[Device]:
    """A `Device` for the CPU, and then for each that CUDA, HIP, OpenCL and SYCL reach, in that order."""
    return [device for device, _ in with_ordinals()]


def jax_target(platform: str, exported: bool = False) -> Target:
    if tensors := traced_for():
        return Target("JAX", platform, tensors.ordinal)
    gpu = jax_device(platform) if platform == "cuda" and not exported else None
    return Target("JAX", platform, gpu.local_hardware_id if gpu else 0, exported)
