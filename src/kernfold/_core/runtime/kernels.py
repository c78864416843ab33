"""Compiling the kernel of a launch, in either of its languages."""

from __future__ import annotations

import functools
from typing import Any

from kernfold._core.runtime import cuda, triton
from kernfold._core.runtime.launch import Kernel


def compile_kernel(kernel: Kernel, signature: tuple[Any, ...], architecture: str) -> triton.Compiled:
    if kernel.cuda_shared_bytes is None:
        return triton.compile_kernel(kernel, signature, architecture)
    return _from_cuda(kernel._replace(programs=1), architecture)


@functools.lru_cache(maxsize=256)
def _from_cuda(kernel: Kernel, architecture: str) -> triton.Compiled:
    """The suffix allows the instructions that only this architecture has, such as wgmma."""
    binary, shared_bytes = cuda.compile_source(kernel.source, f"{architecture}a"), kernel.cuda_shared_bytes or 0
    return triton.Compiled(kernel.name, architecture, binary, kernel.source, 32 * kernel.warps, shared_bytes, 0, 0)
