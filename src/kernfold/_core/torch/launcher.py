"""Launching a Triton kernel on PyTorch tensors: on the current stream, or for CPU tensors in the interpreter."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import math
import operator
import struct
import threading
from collections.abc import Sequence
from typing import Any

import torch
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from torch import Tensor

from kernfold._core.errors import KernfoldError
from kernfold._core.jax.launcher import launch_p
from kernfold._core.runtime import cuda, kernels, launch
from kernfold._core.runtime.launch import ALIGNMENT, CpuKernel, InPlace, Kernel, Layout, Output, Strided
from kernfold._core.torch.cpu_launch import CpuLaunch
from kernfold._core.torch.printer import Printer, Value, allocated, rule

_stride_class = functools.lru_cache(maxsize=1024)(launch.stride_class)


def addresses_of(tensors: Sequence[Tensor]) -> tuple[list[int], bool]:
    """Their addresses, and whether all are aligned."""
    addresses = list(map(Tensor.data_ptr, tensors))
    return addresses, not functools.reduce(operator.or_, addresses) % ALIGNMENT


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


def launched(p: Printer, kernel: Kernel | CpuKernel, arguments: tuple[Any, ...]) -> list[Value]:
    """Print a launch whose arrays are values, and return what it writes. It must own what it updates in place."""
    integers, tensors, results, shapes, strided = [], list[str](), [], [], []
    for _, each in launch.leaves(arguments):
        if isinstance(each, Output | InPlace):
            results.append(p.empty(each) if isinstance(each, Output) else launch.array_of(each))
            tensors.append(results[-1].name)
        elif isinstance(each, Strided):
            shapes.append(p.shape((value := launch.array_of(each)).shape))
            # What is known to be contiguous needs no reshape, and its strides need not be read.
            strided += [] if (is_contiguous := p.is_contiguous(value)) else [len(tensors)]
            tensors.append(p.buffer(value) if is_contiguous else p.tensor(value))
        elif _is_array(each):
            tensors.append(p.buffer(each))
        else:
            integers.append(each)
    run: CpuLaunch | TritonLaunch
    if isinstance(kernel, CpuKernel):
        arrays = [each for _, each in launch.leaves(arguments) if _is_array(each)]
        run = CpuLaunch(kernel, [at for at, each in enumerate(arrays) if isinstance(each, Strided)], strided)
        grids, names = [n for each in kernel.stages for n in each[1:]], [each.name for each in kernel.stages]
    else:
        run = TritonLaunch(kernel, arguments, strided, p.device)
        grids, names = [each.programs for each in kernel.chain], [each.name for each in kernel.chain]
    p.launch(run, [p.shape(grids), p.shape(integers), p.shape(shapes), *tensors], " ".join(names))
    return results


def _is_array(argument: Any) -> bool:
    return isinstance(launch.array_of(argument), Output | Value)


class TritonLaunch:
    """One launch of a program. It keeps a compiled kernel for each class of its tensors' layouts."""

    def __init__(
        self, kernel: Kernel, arguments: tuple[Any, ...], strided: Sequence[int], device: torch.device
    ) -> None:
        """`strided` has the places of the tensors that may not be contiguous."""
        self._kernel, self._arguments, self._strided, self._device = kernel, arguments, strided, device
        self._arrays = [each for _, each in launch.leaves(arguments) if _is_array(each)]
        self._views = [at for at, each in enumerate(self._arrays) if isinstance(each, Strided)]
        self._known: dict[tuple[Any, ...], _Loaded] = {}
        # The latest call's integers and layouts, its kernel, and the words that followed its addresses.
        self._latest: tuple[Any, ...] = None, None, None

    def __call__(
        self, stream: int, programs: Sequence[int], integers: Sequence[int], shapes: Sequence[Any], *tensors: Tensor
    ) -> None:
        """There is a shape for each `Strided` argument, and a tensor for each array and each `Output`."""
        (addresses, is_aligned), (latest, loaded, numbers) = addresses_of(tensors), self._latest
        layouts = integers, shapes, [tensors[at].stride() for at in self._strided]
        if is_aligned and layouts == latest:
            return loaded(stream, programs, addresses + numbers)
        key: tuple[Any, ...] = ()
        if not is_aligned or max(map(abs, integers), default=0) >= 2**31:
            key = *(math.gcd(each, ALIGNMENT) for each in addresses), *(abs(each) < 2**31 for each in integers)
        shaped, numbers = list(tensors), list(integers)
        for at, shape in zip(self._views, shapes, strict=True):
            shaped[at] = tensor = tensors[at] if at in self._strided else tensors[at].view(shape)
            numbers += (strides := tensor.stride())
            key += strides[-1], _stride_class(shape, strides, self._arrays[at].fixed_axes, tensor.itemsize)
        if (loaded := self._known.get(key)) is None:
            if not all(map(_is_readable, self._arrays, shaped)):
                return self(stream, programs, integers, shapes, *map(_readable, self._arrays, shaped))
            chain = [each._replace(programs=n) for each, n in zip(self._kernel.chain, programs, strict=True)]
            signature = self._signature(integers, shaped)
            if self._device.type == "cpu":
                from kernfold._core.runtime import triton_interpreter

                for kernel in chain:
                    triton_interpreter.run(kernel, signature, addresses)
                return None
            places, count = self._places(len(integers), shaped), len(addresses) + len(numbers)
            loaded = self._known[key] = _Loaded(chain, signature, places, count, self._device)
        if is_aligned:
            self._latest = layouts, loaded, numbers
        return loaded(stream, programs, addresses + numbers)

    def _signature(self, integers: Sequence[int], tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        numbers, arrays, dtypes = iter(integers), iter(tensors), map(launch.array_of, self._arrays)

        def given(argument: Any) -> Any:
            if isinstance(argument, Strided):
                return dataclasses.replace(argument, array=next(arrays))
            return next(arrays) if _is_array(argument) else next(numbers)

        arguments = launch.mapped(given, self._arguments)
        # A tensor may hold the bits of another dtype.
        return launch.parameters(arguments, lambda x: Layout(launch.dtype_name(next(dtypes)), x.stride(), x.data_ptr()))

    def _places(self, integers: int, tensors: Sequence[Tensor]) -> list[int]:
        """The word of each parameter. The words are the addresses, the integers, and then all the views' strides."""
        places, pointer, integer, stride = [], 0, len(tensors), len(tensors) + integers
        for _, argument in launch.leaves(self._arguments):
            places.append(pointer if _is_array(argument) else integer)
            if isinstance(argument, Strided):
                places += range(stride, (stride := stride + tensors[pointer].ndim) - 1)
            pointer, integer = (pointer + 1, integer) if _is_array(argument) else (pointer, integer + 1)
        return places


def _is_readable(argument: Any, tensor: Tensor) -> bool:
    if isinstance(argument, Strided):
        offsets = tensor.data_ptr() // tensor.itemsize, *tensor.stride()[:-1]
        return tensor.stride(-1) == 1 and not any(each % argument.word for each in offsets)
    return isinstance(argument, InPlace | Output) or tensor.data_ptr() % ALIGNMENT == 0


def _readable(argument: Any, tensor: Tensor) -> Tensor:
    return tensor if _is_readable(argument, tensor) else tensor.new_empty(tensor.shape).copy_(tensor)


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
        compiled = [kernels.compile_kernel(x, signature, cuda.gpu(device.index).architecture) for x in chain]
        configs = [
            _Config(0, 1, 1, x.threads, 1, 1, x.shared_bytes, None, ctypes.addressof(_EARLY), x.starts_early)
            for x in compiled
        ]
        self._scratch_bytes = max(each.scratch_bytes for each in compiled)
        self._lock = threading.Lock()
        # Triton adds two pointers, to scratch memory and for its profiler. An i32 is the low half of its word.
        self._words, self._pack = (ctypes.c_int64 * (count + 2))(), struct.Struct(f"{count + 1}q").pack_into
        passed = [at for at, (_, each) in zip(places, launch.leaves(signature), strict=True) if each.constant is None]
        addresses = [ctypes.addressof(self._words) + 8 * at for at in (*passed, count, count + 1)]
        parameters = (ctypes.c_void_p * len(addresses))(*addresses)
        self._function = cuda.native("cuLaunchKernelEx", *[ctypes.c_void_p] * 4)
        self._stages = [
            (x.name, config, (ctypes.byref(config), ctypes.c_void_p(x.program.entries[0]), parameters, None))
            for x, config in zip(compiled, configs, strict=True)
        ]

    def __call__(self, stream: int, programs: Sequence[int], words: Sequence[int]) -> None:
        address = 0
        if self._scratch_bytes:
            address = (_scratch := allocated((self._scratch_bytes * max(programs),), (1,), torch.uint8)).data_ptr()
        with self._lock:
            self._pack(self._words, 0, *words, address)
            for at, (name, config, arguments) in enumerate(self._stages):
                config.programs, config.stream = programs[at], stream
                if programs[at] and (status := self._function(*arguments)):
                    raise KernfoldError(f"The launch of {name} failed with CUDA's error {status}.")
