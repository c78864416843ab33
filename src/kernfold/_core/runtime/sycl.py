"""Intel's SYCL runtime, through dpctl and `sycl_bridge.cpp`, which the system's C++ compiler builds on first use."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import importlib.resources
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from ctypes import c_char_p, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from kernfold._core.errors import BackendUnavailableError, KernfoldError
from kernfold._core.runtime import cache
from kernfold._core.runtime.native import Driver, Hardware, Launch, Program, Staging, host_memory, loaded_library

INSTALL = 'Install the sycl extra: pip install ".[sycl]" in a clone of kernfold.'
# Intel's compiler reorders arithmetic by default. Fused multiply-adds are placed by us: see `contract`.
_FLAGS = (b"-ffp-model=precise", b"-ffp-contract=off", b"-foffload-fp32-prec-div", b"-foffload-fp32-prec-sqrt")


@functools.cache
def _devices() -> list[Any]:
    """GPUs come first, so that the default device is one if there is any. Some OpenCL drivers cannot serve SYCL."""
    found = importlib.import_module("dpctl").get_devices()
    return sorted((each for each in found if each.has_aspect_usm_device_allocations), key=lambda each: not each.is_gpu)


def _compiler() -> str | None:
    return shutil.which(os.environ.get("CXX") or "c++")


def _start() -> str | None:
    try:
        found = _devices()
    except ImportError:
        return f"dpctl is not installed. {INSTALL}"
    runtime = loaded_library("libsycl.so")
    if runtime is None or not (runtime.parents[1] / "include/sycl/khr/split_headers").is_dir():
        return f"It needs Linux, and the SYCL runtime of 2026.2 or later with its headers. {INSTALL}"
    if not found:
        return (
            "No SYCL device was found. Install your GPU's driver, or for the CPU: pip install intel-opencl-rt, "
            f"and set OCL_ICD_FILENAMES={runtime.parent / 'libintelocl.so'}."
        )
    return None if _compiler() else "No C++ compiler was found. Set CXX to one, or install one: apt install g++."


why_unavailable = Driver("SYCL", _start).why_unavailable


@functools.cache
def device_count() -> int:
    return 0 if why_unavailable() else len(_devices())


@functools.cache
def hardware(ordinal: int) -> Hardware:
    device = _devices()[ordinal]
    return Hardware(
        device.name.strip(),
        device.backend.name,
        device.max_compute_units,
        device.max_work_group_size,
        device.global_mem_size,
        device.local_mem_size,
        device.max_clock_frequency,
        is_cpu=device.is_cpu,
        has_float64=device.has_aspect_fp64,
        argument_bytes=1024,  # dpctl does not say, and this is the least that SYCL allows.
    )


@functools.cache
def _own_queue(ordinal: int) -> Any:
    return importlib.import_module("dpctl").SyclQueue(_devices()[ordinal], property="in_order")


def _queue(ordinal: int) -> Any:
    if reason := why_unavailable():
        raise BackendUnavailableError(reason)
    return _own_queue(ordinal)


@functools.cache
def _bridge() -> ctypes.CDLL:
    runtime = loaded_library("libsycl.so")
    assert runtime is not None
    source = importlib.resources.files(__package__).joinpath("sycl_bridge.cpp").read_text("utf-8")
    flags = ["-std=c++17", "-w", "-shared", "-fPIC", f"-I{runtime.parents[1] / 'include'}"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernfold_sycl.so")

        def build() -> bytes:
            command = [str(_compiler()), *flags, "-o", str(path), "-x", "c++", "-", "-x", "none", str(runtime)]
            done = subprocess.run(command, input=source, capture_output=True, text=True)
            if done.returncode:
                raise BackendUnavailableError(
                    f"{command[0]} could not build a SYCL program. Set CXX to a C++17 compiler.\n{done.stderr[:2000]}"
                )
            return path.read_bytes()

        path.write_bytes(
            cache.get_or_build(("sycl", str(runtime), str(runtime.stat().st_mtime), *flags, source), build)
        )
        bridge = ctypes.CDLL(str(path))
    bridge.build.restype = bridge.launch.restype = c_char_p
    return bridge


def _call(name: str, ordinal: int, *args: Any) -> None:
    """Arguments wider than an int must be ctypes values."""
    if (message := getattr(_bridge(), name)(c_void_p(_queue(ordinal).addressof_ref()), *args)) is not None:
        raise KernfoldError(f"SYCL could not {name} a kernel:\n{message.decode(errors='replace')[:2000]}")


def _counted(texts: Sequence[bytes]) -> tuple[int, Any]:
    return len(texts), (c_char_p * len(texts))(*texts)


class SyclProgram(Program):
    platform = "sycl"

    def __init__(self, source: str, names: Sequence[str], ordinal: int) -> None:
        kernels = (ctypes.c_uint64 * len(names))()
        _call("build", ordinal, source.encode(), *_counted(_FLAGS), *_counted([n.encode() for n in names]), kernels)
        super().__init__(source.encode(), tuple(kernels))

    def launch(self, launch: Launch, words: bytes, device: int, stream: int) -> None:
        count = len(words) // 8
        for entry, blocks in zip(self.entries, launch.blocks, strict=True):
            grid = c_size_t(blocks), c_size_t(launch.lanes)
            _call("launch", device, c_void_p(entry), *grid, words, count - len(launch.sizes), count)

    @contextlib.contextmanager
    def staging(self, ordinal: int, sizes: Sequence[int]) -> Iterator[Staging]:
        memory, queue = importlib.import_module("dpctl.memory"), _queue(ordinal)
        try:
            made = [memory.MemoryUSMDevice(max(size, 1), queue=queue) for size in sizes]
        except memory.USMAllocationError as error:
            raise MemoryError(f"{hardware(ordinal).name} has no room for {sum(sizes)} bytes.") from error
        blocks = {block.__sycl_usm_array_interface__["data"][0]: block for block in made}
        yield Staging(
            list(blocks),
            lambda target, source, size: blocks[target].copy_from_host(host_memory(source, size)),
            lambda target, source, size: blocks[source].copy_to_host(host_memory(target, size)),
        )
