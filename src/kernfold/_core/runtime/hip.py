"""hiprtc and the HIP runtime of ROCm 6 or later, through ctypes.

AMD's bindings are tied to one release of ROCm, and PyTorch's tensors need the very runtime that PyTorch brings.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from kernfold._core.errors import BackendUnavailableError, KernfoldError, UnsupportedError
from kernfold._core.runtime import cache
from kernfold._core.runtime.native import Driver, Hardware, Launch, Program, Staging, in_one_piece, loaded_library

INSTALL = (
    "Install ROCm 6 or later, or its runtime alone: conda install -c conda-forge hip-runtime-amd. "
    "Set ROCM_PATH if it is not in /opt/rocm."
)
# Fused multiply-adds are placed by us: see `contract`.
_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=off")
_OUT_OF_MEMORY = 2
_MAX_THREADS = 2**32 - 1
# What is read from hipDeviceProp_tR0600, which has 1472 bytes: its offset and its format.
_PROPERTIES = {
    "name": (0, "256s"),
    "memory": (288, "Q"),
    "shared_memory": (296, "Q"),
    "warp": (308, "i"),
    "max_threads": (320, "i"),
    "clock_mhz": (348, "i"),
    "multiprocessors": (388, "i"),
    "architecture": (1160, "256s"),
}


def _candidates(file: str) -> Iterator[str]:
    """PyTorch's copy comes before the system's, since two runtimes in one process share no memory."""
    if loaded := loaded_library(file):
        yield str(loaded)
    torch = importlib.util.find_spec("torch")
    bundled = os.path.dirname(torch.origin) if torch and torch.origin else None
    roots = [bundled, os.environ.get("ROCM_PATH"), "/opt/rocm", sys.prefix]
    for root in filter(None, roots):
        yield from map(str, sorted(Path(root, "lib").glob(f"{file}*")))
    yield from (f"{file}{version}" for version in ("", ".7", ".6"))


@functools.cache
def library(name: str) -> ctypes.CDLL:
    causes = []
    for path in _candidates(f"lib{name}.so"):
        try:
            return ctypes.CDLL(path)
        except OSError as error:
            causes.append(error)
    raise BackendUnavailableError(f"lib{name} could not be loaded ({causes[0]}). {INSTALL}")


def _call(name: str, *args: Any) -> None:
    """Arguments wider than an int must be ctypes values."""
    prefix, file = ("hiprtc", "hiprtc") if name.startswith("hiprtc") else ("hip", "amdhip64")
    if status := getattr(library(file), name)(*args):
        describe = getattr(library(file), f"{prefix}GetErrorString")
        describe.restype = c_char_p
        kind = MemoryError if (prefix, status) == ("hip", _OUT_OF_MEMORY) else KernfoldError
        raise kind(f"{name} failed: {describe(status).decode()}.")


def _result(kind: Any, name: str, *args: Any) -> Any:
    """Call a function whose first argument receives its result."""
    result = kind()
    _call(name, byref(result), *args)
    return result


def _start() -> str | None:
    try:
        if not hasattr(library("amdhip64"), "hipGetDevicePropertiesR0600"):
            return f"The HIP runtime is older than ROCm 6. {INSTALL}"
        if not _result(c_int, "hipGetDeviceCount").value:
            return "No AMD GPU was found."
        library("hiprtc")
    except BackendUnavailableError as error:
        return str(error)
    except KernfoldError as error:
        return f"No AMD GPU with a working driver was found ({str(error).rstrip('.')})."
    return None


why_unavailable = Driver("HIP", _start).why_unavailable


@functools.cache
def device_count() -> int:
    return 0 if why_unavailable() else int(_result(c_int, "hipGetDeviceCount").value)


@functools.cache
def hardware(ordinal: int) -> Hardware:
    record = _result(ctypes.c_uint64 * (1472 // 8), "hipGetDevicePropertiesR0600", ordinal)
    facts = {name: struct.unpack_from(form, record, offset)[0] for name, (offset, form) in _PROPERTIES.items()}
    texts = {name: facts[name].split(b"\0")[0].decode().strip() for name in ("name", "architecture")}
    return Hardware(**facts | texts | {"clock_mhz": facts["clock_mhz"] // 1000})


def compile_source(source: str, architecture: str) -> bytes:
    """A code object. It needs no GPU."""
    flags = [*_FLAGS, f"--offload-arch={architecture}"]

    def fetched(program: c_void_p, what: str) -> bytes:
        size = c_size_t()
        _call(f"hiprtcGet{what}Size", program, byref(size))
        contents = ctypes.create_string_buffer(size.value + 1)
        _call(f"hiprtcGet{what}", program, contents)
        return contents.raw[: size.value]

    def build() -> bytes:
        program = _result(c_void_p, "hiprtcCreateProgram", source.encode(), b"kernfold.hip", 0, None, None)
        try:
            options = (c_char_p * len(flags))(*(flag.encode() for flag in flags))
            if library("hiprtc").hiprtcCompileProgram(program, len(flags), options):
                log = fetched(program, "ProgramLog").decode(errors="replace")
                raise KernfoldError(f"hiprtc could not compile a kernel for {architecture}:\n{log[:2000]}")
            return fetched(program, "Code")
        finally:
            _call("hiprtcDestroyProgram", byref(program))

    # hiprtcVersion stays the same from one release to the next, and the runtime's does not.
    version = _result(c_int, "hipRuntimeGetVersion").value
    return cache.get_or_build(("hiprtc", str(version), *flags, source), build)


@contextlib.contextmanager
def _on_device(ordinal: int) -> Iterator[None]:
    """Leave the thread's own device as it was."""
    if reason := why_unavailable():
        raise BackendUnavailableError(reason)
    before = _result(c_int, "hipGetDevice").value
    _call("hipSetDevice", ordinal)
    try:
        yield
    finally:
        _call("hipSetDevice", before)


class HipProgram(Program):
    """A module, which belongs to one device."""

    platform = "rocm"

    def __init__(self, source: str, names: Sequence[str], ordinal: int) -> None:
        self._code = compile_source(source, hardware(ordinal).architecture)
        with _on_device(ordinal):
            module = _result(c_void_p, "hipModuleLoadData", self._code)
            entries = [_result(c_void_p, "hipModuleGetFunction", module, name.encode()).value for name in names]
        super().__init__(self._code, tuple(entries))

    def launch(self, launch: Launch, words: bytes, device: int, stream: int) -> None:
        if (threads := max(launch.blocks) * launch.lanes) > _MAX_THREADS:
            raise UnsupportedError(
                f"This call needs {threads} threads, and one launch has at most {_MAX_THREADS}. Split the batch."
            )
        packed, size = ctypes.create_string_buffer(words), c_size_t(len(words))
        # The `extra` list: 1 announces the packed arguments, 2 their size, and 3 ends it.
        extra = (c_void_p * 5)(1, ctypes.addressof(packed), 2, ctypes.addressof(size), 3)
        with _on_device(device):
            for entry, blocks in zip(self.entries, launch.blocks, strict=True):
                grid = blocks, 1, 1, launch.lanes, 1, 1
                _call("hipModuleLaunchKernel", c_void_p(entry), *grid, 0, c_void_p(stream), None, extra)

    @contextlib.contextmanager
    def staging(self, ordinal: int, sizes: Sequence[int]) -> Iterator[Staging]:
        starts, total = in_one_piece(sizes)
        upload, download = (functools.partial(_copy, name) for name in ("hipMemcpyHtoD", "hipMemcpyDtoH"))
        with _on_device(ordinal):
            memory = _result(c_void_p, "hipMalloc", c_size_t(total))
            try:
                yield Staging([memory.value + start for start in starts], upload, download)
            finally:
                library("amdhip64").hipFree(memory)


def _copy(name: str, target: int, source: int, size: int) -> None:
    _call(name, c_void_p(target), c_void_p(source), c_size_t(size))
