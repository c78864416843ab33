"""Launching a Triton kernel on PyTorch tensors: on the current stream, or for CPU tensors in the interpreter."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import math
import struct
import threading
from collections.abc import Sequence
from typing import Any

import torch
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from kernfold._core.errors import KernfoldError
from kernfold._core.jax.launcher import launch_p
from kernfold._core.runtime import cuda, launch, triton
from kernfold._core.runtime.launch import ALIGNMENT, InPlace, Kernel, Layout, Output, Strided
from kernfold._core.torch.printer import Printer, Value, rule

_stride_class = functools.lru_cache(maxsize=1024)(launch.stride_class)


def current_stream(ordinal: int) -> int:
    """The public call builds a `Stream`, which takes longer than a launch."""
    return torch._C._cuda_getCurrentRawStream(ordinal)


@rule(launch_p.name)
def _launch(p: Printer, eqn: JaxprEqn, *operands: Value) -> list[Value]:
    call, values = eqn.params["call"], iter(operands)

    def given(argument: Any) -> Any:
        if isinstance(argument, InPlace):
            return InPlace(p.owned(next(values)))
        if isinstance(argument, Strided):
            return dataclasses.replace(argument, array=next(values))
        return next(values) if isinstance(argument, ShapedArray) else argument

    return launched(p, call.kernel, launch.mapped(given, call.arguments))


def launched(p: Printer, kernel: Kernel, arguments: tuple[Any, ...]) -> list[Value]:
    """Print a launch whose arrays are values, and return what it writes. It must own what it updates in place."""
    integers, tensors, results = [], [], []
    for _, each in launch.leaves(arguments):
        if isinstance(each, Output | InPlace):
            results.append(p.empty(each) if isinstance(each, Output) else launch.array_of(each))
            tensors.append(results[-1].name)
        elif _is_array(each):
            tensors.append(p.tensor(launch.array_of(each)) if isinstance(each, Strided) else p.dense(each))
        else:
            integers.append(each)
    run = p.bind(TritonLaunch(kernel, arguments, p.device))
    grids, names = p.shape(each.programs for each in kernel.chain), " ".join(each.name for each in kernel.chain)
    p.line(f"{run}({grids}, {p.shape(integers)}, {', '.join(tensors)})  # {names}")
    return results


def _is_array(argument: Any) -> bool:
    return isinstance(launch.array_of(argument), Output | Value)


class TritonLaunch:
    """One launch of a program. It keeps a compiled kernel for each class of its tensors' layouts."""

    def __init__(self, kernel: Kernel, arguments: tuple[Any, ...], device: torch.device) -> None:
        self._kernel, self._arguments, self._device = kernel, arguments, device
        self._arrays = [each for _, each in launch.leaves(arguments) if _is_array(each)]
        self._views = [(at, each.fixed_axes) for at, each in enumerate(self._arrays) if isinstance(each, Strided)]
        self._known: dict[tuple[Any, ...], _Loaded] = {}

    def __call__(self, programs: Sequence[int], integers: Sequence[int], *tensors: torch.Tensor) -> None:
        """There is a tensor for each `Output` too. Only those of `Strided` arguments need not be contiguous."""
        words = [each.data_ptr() for each in tensors]
        key: tuple[Any, ...] = ()
        if math.gcd(*words) % ALIGNMENT or max(map(abs, integers), default=0) >= 2**31:
            key = *(math.gcd(each, ALIGNMENT) for each in words), *(abs(each) < 2**31 for each in integers)
        words += integers
        for at, fixed_axes in self._views:
            tensor = tensors[at]
            words += (strides := tensor.stride())
            key += strides[-1], _stride_class(tensor.shape, strides, fixed_axes, tensor.itemsize)
        if (loaded := self._known.get(key)) is None:
            if not all(map(_is_readable, self._arrays, tensors)):
                return self(programs, integers, *map(_readable, self._arrays, tensors))
            chain = [each._replace(programs=n) for each, n in zip(self._kernel.chain, programs, strict=True)]
            signature = self._signature(integers, tensors)
            if self._device.type == "cpu":
                from kernfold._core.runtime import triton_interpreter

                for kernel in chain:
                    triton_interpreter.run(kernel, signature, words[: len(tensors)])
                return None
            places = self._places(len(integers), tensors)
            loaded = self._known[key] = _Loaded(chain, signature, places, len(words), self._device)
        return loaded(programs, words)

    def _signature(self, integers: Sequence[int], tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        numbers, arrays, dtypes = iter(integers), iter(tensors), map(launch.array_of, self._arrays)

        def given(argument: Any) -> Any:
            if isinstance(argument, Strided):
                return dataclasses.replace(argument, array=next(arrays))
            return next(arrays) if _is_array(argument) else next(numbers)

        arguments = launch.mapped(given, self._arguments)
        # A tensor may hold the bits of another dtype.
        return launch.parameters(arguments, lambda x: Layout(launch.dtype_name(next(dtypes)), x.stride(), x.data_ptr()))

    def _places(self, integers: int, tensors: Sequence[torch.Tensor]) -> list[int]:
        """The word of each parameter. The words are the addresses, the integers, and then all the views' strides."""
        places, pointer, integer, stride = [], 0, len(tensors), len(tensors) + integers
        for _, argument in launch.leaves(self._arguments):
            places.append(pointer if _is_array(argument) else integer)
            if isinstance(argument, Strided):
                places += range(stride, (stride := stride + tensors[pointer].ndim) - 1)
            pointer, integer = (pointer + 1, integer) if _is_array(argument) else (pointer, integer + 1)
        return places


def _is_readable(argument: Any, tensor: torch.Tensor) -> bool:
    if isinstance(argument, Strided):
        offsets = tensor.data_ptr() // tensor.itemsize, *tensor.stride()[:-1]
        return tensor.stride(-1) == 1 and not any(each % argument.word for each in offsets)
    return isinstance(argument, InPlace | Output) or tensor.data_ptr() % ALIGNMENT == 0


def _readable(argument: Any, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if _is_readable(argument, tensor) else tensor.new_empty(tensor.shape).copy_(tensor)


@functools.cache
def _launch_kernel() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(cuda.launcher_address())


class _Config(ctypes.Structure):
    """The driver's CUlaunchConfig."""

    _fields_ = (
        *((name, ctypes.c_uint) for name in ("programs", "y", "z", "threads", "block_y", "block_z", "shared_bytes")),
        *((name, ctypes.c_void_p) for name in ("stream", "attributes")),
        ("attribute_count", ctypes.c_uint),
    )


# The attribute PROGRAMMATIC_STREAM_SERIALIZATION, set to 1.
_EARLY = (ctypes.c_int64 * 9)(6, 1)


class _Loaded:
    """A chain of compiled kernels, and the list of their parameters' addresses that cuLaunchKernelEx takes."""

    def __init__(
        self,
        chain: Sequence[Kernel],
        signature: tuple[Any, ...],
        places: Sequence[int],
        count: int,
        device: torch.device,
    ) -> None:
        compiled = [triton.compile_kernel(x, signature, cuda.gpu(device.index).architecture) for x in chain]
        configs = [
            _Config(0, 1, 1, x.threads, 1, 1, x.shared_bytes, None, ctypes.addressof(_EARLY), x.starts_early)
            for x in compiled
        ]
        self._stages = [(x, ctypes.addressof(c), c) for x, c in zip(compiled, configs, strict=True)]
        self._scratch_bytes = max(each.scratch_bytes for each in compiled)
        self._device, self._lock = device, threading.Lock()
        # Triton adds two pointers, to scratch memory and for its profiler. An i32 is the low half of its word.
        self._words, self._pack = (ctypes.c_int64 * (count + 2))(), struct.Struct(f"{count + 1}q").pack_into
        passed = [at for at, (_, each) in zip(places, launch.leaves(signature), strict=True) if each.constant is None]
        addresses = [ctypes.addressof(self._words) + 8 * at for at in (*passed, count, count + 1)]
        self._parameters = (ctypes.c_void_p * len(addresses))(*addresses)

    def __call__(self, programs: Sequence[int], words: Sequence[int]) -> None:
        ordinal, address = self._device.index, 0
        if self._scratch_bytes:
            scratch = torch.empty(self._scratch_bytes * max(programs), dtype=torch.uint8, device=self._device)
            address = scratch.data_ptr()
        with self._lock:
            self._pack(self._words, 0, *words, address)
            cuda.in_context(ordinal, self._launch, programs, current_stream(ordinal))

    def _launch(self, programs: Sequence[int], stream: int) -> None:
        for (compiled, address, config), count in zip(self._stages, programs, strict=True):
            config.programs, config.stream = count, stream
            if count and (status := _launch_kernel()(address, compiled.program.entries[0], self._parameters, None)):
                raise KernfoldError(f"The launch of {compiled.name} failed with CUDA's error {status}.")
