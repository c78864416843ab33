"""Launching a Triton kernel on JAX arrays: on XLA's stream, or in the interpreter."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from kernfold._core.runtime import launch, triton, xla_ffi
from kernfold._core.runtime.launch import InPlace, Kernel, Layout, Output, Parameter


@dataclasses.dataclass(frozen=True)
class JaxLauncher:
    architecture: str | None  # With none, the interpreter runs the kernel.

    def __call__(self, kernel: Kernel, *arguments: Any) -> list[Array]:
        signature = launch.parameters(arguments, lambda x: Layout(x.dtype.name, launch.contiguous_strides(x.shape)))
        if self.architecture is None:
            return _interpreted(kernel, signature)
        compiled = triton.compile_kernel(kernel, signature, self.architecture)
        scratch = compiled.scratch(kernel)
        words, places = launch.packed((*signature, *scratch))
        operands, results = _buffers((*signature, *scratch))
        found = xla_ffi.run(
            compiled.program,
            [(kernel.programs, compiled.threads)],
            words,
            [places[at] for at in (*operands, *results)],
            list(operands.values()),
            list(results.values()),
            {list(operands).index(at): list(results).index(at) for at in results if at in operands},
        )
        return list(found[: len(found) - scratch[0].is_pointer])


def _buffers(signature: tuple[Any, ...]) -> tuple[dict[int, Array], dict[int, jax.ShapeDtypeStruct]]:
    """XLA's operands and results, by the number of their pointer. What is updated in place is both."""
    arrays = dict(enumerate(launch.pointees(signature)))
    is_written = [isinstance(each.value, Output | InPlace) for _, each in launch.leaves(signature) if each.is_pointer]
    operands = {at: each for at, each in arrays.items() if not isinstance(each, Output)}
    return operands, {at: jax.ShapeDtypeStruct(x.shape, x.dtype) for at, x in arrays.items() if is_written[at]}


def _interpreted(kernel: Kernel, signature: tuple[Any, ...]) -> list[Array]:
    from kernfold._core.runtime import triton_interpreter

    operands, results = _buffers(signature)
    # The callback outlives the trace, so it must hold no tracer.
    read = list(operands)
    signature = launch.mapped(lambda each: Parameter(each.type) if each.is_pointer else each, signature)

    def run(*given: Array) -> list[Any]:
        arrays = {at: np.array(x, order="C", copy=at in results or None) for at, x in zip(read, given, strict=True)}
        with np.errstate(invalid="ignore"):  # NaN shows what a kernel fails to write.
            arrays |= {at: np.full(x.shape, np.nan, x.dtype) for at, x in results.items() if at not in arrays}
        triton_interpreter.run(kernel, signature, [arrays[at].ctypes.data for at in sorted(arrays)])
        return [arrays[at] for at in results]

    return list(jax.pure_callback(run, list(results.values()), *operands.values(), vmap_method="sequential"))
