"""NVRTC and the CUDA driver, through NVIDIA's bindings."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kernfold._core.errors import BackendUnavailableError, KernfoldError
from kernfold._core.runtime import cache, cuda_packages
from kernfold._core.runtime.native import Driver, Hardware, Launch, Program, Staging, in_one_piece

# Fused multiply-adds are placed by us: see `contract`.
_FLAGS = ("--std=c++17", "--fmad=false")


@functools.cache
def _bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise BackendUnavailableError(f"cuda-bindings is not installed. {cuda_packages.how_to_install()}") from error


def _call(function: Callable[..., tuple[Any, ...]], *args: Any) -> Any:
    status, *values = function(*args)
    if status:
        kind = MemoryError if "OUT_OF_MEMORY" in status.name else KernfoldError
        raise kind(f"{function.__name__} failed with {status.name}.")
    return values[0] if len(values) == 1 else values


def compiler_version() -> str:
    try:
        return ".".join(map(str, _call(_bindings("nvrtc").nvrtcVersion)))
    except (RuntimeError, OSError) as error:
        missing = (
            f"The NVRTC library that cuda-bindings {cuda_packages.version_of('cuda-bindings')} needs was not found."
        )
        raise BackendUnavailableError(f"{missing} {cuda_packages.how_to_install()}") from error


def _start() -> str | None:
    bindings = int((cuda_packages.version_of("cuda-bindings") or "0").split(".")[0])
    if reason := cuda_packages.why_driver_is_too_old() or cuda_packages.why_too_new("cuda-bindings", bindings):
        return reason
    try:
        driver = _bindings("driver")
    except BackendUnavailableError as error:
        return str(error)
    try:
        _call(driver.cuInit, 0)
    except (KernfoldError, RuntimeError, OSError) as error:
        return f"No NVIDIA GPU with a working driver was found ({str(error).splitlines()[0].rstrip('.')})."
    return None


_why_no_driver = Driver("CUDA", _start).why_unavailable


@functools.cache
def why_no_compiler() -> str | None:
    try:
        return cuda_packages.why_too_new("NVRTC", int(compiler_version().split(".")[0]))
    except BackendUnavailableError as error:
        return str(error)


def why_unavailable() -> str | None:
    return _why_no_driver() or why_no_compiler()


def device_count() -> int:
    return 0 if why_unavailable() else int(_call(_bindings("driver").cuDeviceGetCount))


def _attribute(ordinal: int, name: str) -> int:
    driver = _bindings("driver")
    which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_call(driver.cuDeviceGetAttribute, which, _call(driver.cuDeviceGet, ordinal)))


def most_shared_bytes(ordinal: int) -> int:
    """For a block that asks for more than the usual."""
    return _attribute(ordinal, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")


@functools.cache
def gpu(ordinal: int) -> Hardware:
    driver, attribute = _bindings("driver"), functools.partial(_attribute, ordinal)
    device = _call(driver.cuDeviceGet, ordinal)
    return Hardware(
        _call(driver.cuDeviceGetName, 256, device).split(b"\0")[0].decode().strip(),
        f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}",
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("MAX_THREADS_PER_BLOCK"),
        int(_call(driver.cuDeviceTotalMem, device)),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK"),
        attribute("CLOCK_RATE") // 1000,
    )


@functools.cache
def _load_builtins() -> None:
    """NVRTC 13.0 does not find the library that lies beside it, if JAX was the first to load it."""
    with contextlib.suppress(ImportError, OSError, RuntimeError):
        path = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc").abs_path
        if path:
            ctypes.CDLL(os.path.join(os.path.dirname(path), f"libnvrtc-builtins.so.{compiler_version()}"))


def compile_source(source: str, architecture: str) -> bytes:
    """A cubin, which unlike PTX also loads on a driver that is a little older than NVRTC. It needs no GPU."""
    nvrtc = _bindings("nvrtc")
    flags = [*_FLAGS, f"--gpu-architecture={architecture}"]

    def build() -> bytes:
        _load_builtins()
        program = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"kernfold.cu", 0, [], [])
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
            if status:
                log = bytearray(_call(nvrtc.nvrtcGetProgramLogSize, program))
                _call(nvrtc.nvrtcGetProgramLog, program, log)
                raise KernfoldError(f"NVRTC could not compile a kernel for {architecture}:\n{log.decode()[:2000]}")
            code = bytearray(_call(nvrtc.nvrtcGetCUBINSize, program))
            _call(nvrtc.nvrtcGetCUBIN, program, code)
            return bytes(code)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return cache.get_or_build(("nvrtc", compiler_version(), *flags, source), build)


@functools.cache
def _primary_context(ordinal: int) -> Any:
    driver = _bindings("driver")
    return _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, ordinal))


@contextlib.contextmanager
def on_device(ordinal: int) -> Iterator[Any]:
    """Use the context that JAX, PyTorch and CuPy share, and leave the thread's own as it was."""
    driver = _bindings("driver")
    _call(driver.cuCtxPushCurrent, _primary_context(ordinal))
    try:
        yield driver
    finally:
        driver.cuCtxPopCurrent()


def context_test(ordinal: int) -> Callable[[], bool]:
    """A quick test of whether the thread is `on_device`. One with no context gets this one, as from CUDA's runtime."""
    driver, context = _bindings("driver"), _primary_context(ordinal)
    own = int(context)

    def is_there() -> bool:
        current = int(driver.cuCtxGetCurrent()[1])
        return current == own or (not current and not driver.cuCtxSetCurrent(context)[0])

    return is_there


def _address(name: str) -> int:
    return int(_call(_bindings("driver").cuGetProcAddress, name.encode(), 12000, 0)[0])


@functools.cache
def native(name: str, *types: Any) -> Callable[..., int]:
    """A function of the driver, which returns its status. It is quicker to call than the bindings' own."""
    return ctypes.CFUNCTYPE(ctypes.c_int, *types)(_address(name))


@contextlib.contextmanager
def beside_capture() -> Iterator[None]:
    """Let this thread wait for one stream while another is being captured into a graph."""
    driver, exchange = _bindings("driver"), native("cuThreadExchangeStreamCaptureMode", ctypes.POINTER(ctypes.c_int))
    exchange(mode := ctypes.c_int(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        exchange(mode)


def launcher_address() -> int:
    """cuLaunchKernelEx, for callers that are not Python."""
    return _address("cuLaunchKernelEx")


class CudaProgram(Program):
    """A cubin, loaded as a library, whose kernels run in any context.

    For a later GPU the driver assembles the `ptx`, if there is any. JAX may also lower a program for a GPU that is not
    here. It then has no entries.
    """

    platform = "cuda"

    def __init__(
        self, code: bytes, names: Sequence[str], architecture: str, shared_bytes: int = 0, ptx: str = ""
    ) -> None:
        driver, self.shared_bytes, self._code = _bindings("driver"), shared_bytes, code
        count = 0 if _why_no_driver() else _call(driver.cuDeviceGetCount)
        ordinals = [ordinal for ordinal in range(count) if gpu(ordinal).architecture == architecture.rstrip("a")]
        if ptx and not ordinals:
            ordinals = [at for at in range(count) if int(gpu(at).architecture[3:]) > int(architecture[3:])]
            self._code = ptx.encode() + b"\0"
        library = _call(driver.cuLibraryLoadData, self._code, [], [], 0, [], [], 0) if ordinals else None
        kernels = [_call(driver.cuLibraryGetKernel, library, name.encode()) for name in names if ordinals]
        super().__init__(code, tuple(map(int, kernels)))
        self._functions = [driver.CUfunction(entry) for entry in self.entries]
        most = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for kernel, ordinal in itertools.product(kernels, ordinals if shared_bytes else ()):
            _call(driver.cuKernelSetAttribute, most, shared_bytes, kernel, _call(driver.cuDeviceGet, ordinal))

    def launch(self, launch: Launch, words: bytes, device: int, stream: int) -> None:
        self.run(launch.blocks, launch.lanes, words, device, stream)

    def run(self, blocks: Sequence[int], threads: int, words: bytes, device: int, stream: int) -> None:
        """Launch each entry with its number of blocks."""
        packed = ctypes.create_string_buffer(words)
        # The `extra` list of cuLaunchKernel: 1 announces the packed arguments, 2 their size, and 0 ends it.
        extra = (ctypes.c_int64 * 6)(1, ctypes.addressof(packed), 2, 0, 0, len(words))
        address = ctypes.addressof(extra)
        extra[3] = address + 40
        with on_device(device) as driver:
            for function, count in zip(self._functions, blocks, strict=True):
                grid = count, 1, 1, threads, 1, 1
                _call(driver.cuLaunchKernel, function, *grid, self.shared_bytes, stream, 0, address)

    @contextlib.contextmanager
    def staging(self, ordinal: int, sizes: Sequence[int]) -> Iterator[Staging]:
        starts, total = in_one_piece(sizes)
        with on_device(ordinal) as driver:
            memory = _call(driver.cuMemAlloc, total)
            upload, download = (functools.partial(_call, copy) for copy in (driver.cuMemcpyHtoD, driver.cuMemcpyDtoH))
            try:
                yield Staging([int(memory) + start for start in starts], upload, download)
            finally:
                driver.cuMemFree(memory)


# A library is never unloaded, since a captured graph or a compiled program may still launch it.
load = functools.cache(CudaProgram)
