"""OpenCL drivers, through pyopencl. A kernel's word for a buffer is its handle, and a stream is a queue's handle."""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from kernfold._core.errors import BackendUnavailableError, KernfoldError
from kernfold._core.runtime.native import Driver, Hardware, Launch, Program, Staging, host_memory

INSTALL = 'Install the opencl extra: pip install ".[opencl]" in a clone of kernfold.'
# A kernel object holds its arguments, so setting them and launching it must not be interleaved.
_launching = threading.Lock()


def bindings() -> Any:
    return importlib.import_module("pyopencl")


@contextlib.contextmanager
def calling() -> Iterator[Any]:
    """pyopencl, with its errors turned into ours."""
    if reason := why_unavailable():
        raise BackendUnavailableError(reason)
    cl = bindings()
    try:
        yield cl
    except cl.MemoryError as error:
        raise MemoryError(str(error)) from error
    except cl.Error as error:
        raise KernfoldError(f"The OpenCL driver failed: {str(error)[:2000]}") from error


@functools.cache
def _devices() -> list[Any]:
    """GPUs come first, so that the default device is one if there is any."""
    cl, found = bindings(), []
    # A missing or broken driver raises, and must not hide the others.
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += [device for device in platform.get_devices() if device.available and device.compiler_available]
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


def _start() -> str | None:
    try:
        found = _devices()
    except ImportError:
        return f"pyopencl is not installed. {INSTALL}"
    if not found:
        return (
            "No OpenCL device was found. Install your GPU's OpenCL driver, or one for the CPU: "
            "apt install pocl-opencl-icd on Debian and Ubuntu."
        )
    return None


why_unavailable = Driver("OpenCL", _start).why_unavailable


@functools.cache
def device_count() -> int:
    return 0 if why_unavailable() else len(_devices())


def ordinal_of(device: Any) -> int:
    """A part of a device counts as the whole."""
    while device not in _devices():
        device = device.parent_device
        if device is None:
            raise BackendUnavailableError("These arrays are on an OpenCL device that has no compiler. Move them.")
    return _devices().index(device)


@functools.cache
def hardware(ordinal: int) -> Hardware:
    device = _devices()[ordinal]
    return Hardware(
        device.name.strip(),
        device.platform.name,
        device.max_compute_units,
        min(device.max_work_group_size, device.max_work_item_sizes[0]),
        device.global_mem_size,
        device.local_mem_size,
        device.max_clock_frequency,
        warp=device.wavefront_width_amd if "cl_amd_device_attribute_query" in device.extensions else 32,
        is_cpu=bool(device.type & bindings().device_type.CPU),
        has_float64="cl_khr_fp64" in device.extensions,
        argument_bytes=device.max_parameter_size,
    )


@functools.cache
def _own_context(ordinal: int) -> Any:
    """The context is cached, because on Intel's driver a queue does not keep its context alive."""
    return bindings().Context([_devices()[ordinal]])


@functools.cache
def own_queue(ordinal: int) -> Any:
    return bindings().CommandQueue(_own_context(ordinal))


@functools.lru_cache(maxsize=512)
def _built(source: str, names: tuple[str, ...], context: Any, device: Any) -> list[Any]:
    """Drivers, or else pyopencl, keep compiled kernels in caches of their own."""
    cl = bindings()
    exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    flags = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]
    # pyopencl warns of any log, and Intel's driver logs its successes.
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        program = cl.Program(context, source).build(flags, [device])
    return [cl.Kernel(program, name) for name in names]


class OpenclProgram(Program):
    """It is compiled for each context in which it is launched."""

    platform = "opencl"

    def __init__(self, source: str, names: Sequence[str]) -> None:
        super().__init__(source.encode(), ())
        self._source, self._names = source, tuple(names)

    def launch(self, launch: Launch, words: bytes, device: int, stream: int) -> None:
        with calling() as cl:
            queue = cl.CommandQueue.from_int_ptr(stream) if stream else own_queue(device)
            kernels = _built(self._source, self._names, queue.context, queue.device)
            # The user's queue may run its commands in any order.
            before: list[Any] = []
            with _launching:
                for kernel, blocks in zip(kernels, launch.blocks, strict=True):
                    for at in range(0, len(words), 8):
                        kernel.set_arg(at // 8, words[at : at + 8])
                    grid = (blocks * launch.lanes,), (launch.lanes,)
                    before = [cl.enqueue_nd_range_kernel(queue, kernel, *grid, wait_for=before)]

    @contextlib.contextmanager
    def staging(self, ordinal: int, sizes: Sequence[int]) -> Iterator[Staging]:
        with calling() as cl:
            queue = own_queue(ordinal)
            buffers = {buffer.int_ptr: buffer for buffer in (new_buffer(queue, size) for size in sizes)}
            yield Staging(
                list(buffers),
                lambda target, source, size: cl.enqueue_copy(queue, buffers[target], host_memory(source, size)),
                lambda target, source, size: cl.enqueue_copy(queue, host_memory(target, size), buffers[source]),
            )


def new_buffer(queue: Any, size: int) -> Any:
    with calling() as cl:
        if size > (most := queue.device.max_mem_alloc_size):
            raise MemoryError(f"An array of {size} bytes is needed, and {queue.device.name} allows {most} in one.")
        return cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, max(size, 1))
