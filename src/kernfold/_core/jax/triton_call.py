"""Launching a Triton kernel on JAX arrays: from its PTX by XLA, or in the interpreter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from kernfold._core.runtime import triton


def launch(
    kernel: triton.Kernel, inputs: Sequence[Any], like: Sequence[Any], architecture: str | None, zeroed: int = 0
) -> Sequence[jax.Array]:
    """`call`, for results with the shapes and dtypes of `like`. With no architecture, the interpreter runs it."""
    results = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), like)
    if architecture is None:
        from kernfold._core.runtime import triton_interpreter

        return triton_interpreter.call(kernel, inputs, results, zeroed)
    return call(kernel, inputs, results, architecture, zeroed)


def call(
    kernel: triton.Kernel, inputs: Sequence[Any], results: Sequence[Any], architecture: str, zeroed: int = 0
) -> Sequence[jax.Array]:
    """The results, flattened. The last `zeroed` of them are the last inputs, updated in place."""
    compiled = triton.compile_kernel(kernel, [*inputs, *results], architecture)
    arrays, blanks = jax.tree.leaves(inputs), jax.tree.leaves(results)
    aliases = {len(arrays) - back: len(blanks) - back for back in range(1, zeroed + 1)}
    # Triton adds two pointers to scratch memory. The second is for its profiler.
    scratch = [jax.ShapeDtypeStruct((size,), "uint8") for size in (compiled.scratch_bytes * kernel.programs + 16, 16)]
    sizes = {"grid_x": kernel.programs, "block_x": compiled.threads, "shared_mem_bytes": compiled.shared_bytes}
    sizes |= dict.fromkeys(("grid_y", "grid_z", "block_y", "block_z"), 1)
    # This call is internal to XLA. It passes the kernel each operand's address, and then each result's.
    run = jax.ffi.ffi_call(
        "__gpu$xla.gpu.ptx", [*blanks, *scratch], input_output_aliases=aliases, vmap_method="sequential"
    )
    attributes: dict[str, Any] = {key: np.int32(size) for key, size in sizes.items()}
    return run(*arrays, name=kernel.name, kernel_type="ptx", kernel_data=compiled.assembly, **attributes)[:-2]
