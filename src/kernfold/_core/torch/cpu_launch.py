"""Launching an LLVM kernel on PyTorch tensors, and on PyTorch's own threads."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernfold._core.errors import KernfoldError
from kernfold._core.runtime import cpu, xla_ffi
from kernfold._core.runtime.launch import CpuKernel, contiguous_strides

_Handler = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 2, ctypes.c_char_p, *[ctypes.c_int64] * 3)


@functools.cache
def _handler() -> Callable[[int, bytes, int, int, int], int]:
    """`torch_parallel_for` is in PyTorch's stable ABI. Only Windows does not look in a library's dependencies."""
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    parallel_for = ctypes.cast(library.torch_parallel_for, ctypes.c_void_p)
    return functools.partial(_Handler(xla_ffi.torch_handler()), parallel_for)


class CpuLaunch:
    """One launch of a program. Its kernel is compiled in the first call."""

    def __init__(self, kernel: CpuKernel, views: Sequence[int], strided: Sequence[int]) -> None:
        """`views` has the places of the `Strided` tensors, and `strided` of those that may not be contiguous."""
        self._source, self._names = kernel.source, tuple(each.name for each in kernel.stages)
        self._views, self._strided = views, strided

    @functools.cached_property
    def _program(self) -> cpu.CpuProgram:
        return cpu.program_of(self._source, self._names)

    def __call__(
        self, _: None, grid: Sequence[int], integers: Sequence[int], shapes: Sequence[Any], *given: Tensor
    ) -> None:
        """`grid` has each stage's blocks and work. There is a shape for each `Strided` argument."""
        tensors, strides = list(given), list[int]()
        for at, shape in zip(self._views, shapes, strict=True):
            if at in self._strided and tensors[at].stride(-1) != 1:
                tensors[at] = tensors[at].contiguous()
            strides += (tensors[at].stride() if at in self._strided else contiguous_strides(shape))[:-1]
        numbers = *map(Tensor.data_ptr, tensors), *integers, *strides
        words = struct.pack(f"{len(numbers)}q", *numbers)
        for at, entry in enumerate(self._program.entries):
            blocks, step = grid[2 * at], cpu.blocks_in_a_task(grid[2 * at + 1], cpu.SHORT_TASK_WORK)
            threads = 1 if blocks <= step else min(cpu.thread_count(), -(-blocks // step))
            if _handler()(entry, words, blocks, step, threads):
                raise KernfoldError(f"PyTorch's threads failed to run {self._names[at]}.")
