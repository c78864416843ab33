"""Launching a kernel on JAX arrays: on XLA's stream, on its threads, or in Triton's interpreter."""

from __future__ import annotations

import concurrent.futures
import ctypes
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_batching import sequential_vmap
from jax.extend.core import Primitive

from kernfold._core.jax.primitive import Lowering, Staged
from kernfold._core.runtime import cpu, kernels, launch, triton, xla_ffi
from kernfold._core.runtime.devices import traced_for
from kernfold._core.runtime.launch import CpuKernel, InPlace, Kernel, Layout, Output, Parameter, Strided
from kernfold._core.runtime.native import Program


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    """Its arguments hold the types of arrays. In a program for tensors, its integers may be lengths."""

    kernel: Kernel | CpuKernel
    arguments: tuple[Any, ...]

    @property
    def results(self) -> list[Any]:
        given = (each for _, each in launch.leaves(self.arguments) if isinstance(each, Output | InPlace))
        return [ShapedArray(each.shape, jax.numpy.dtype(each.dtype)) for each in map(launch.array_of, given)]


launch_p = Primitive("kernfold_launch")
launch_p.multiple_results = True
launch_p.def_abstract_eval(lambda *_, call: call.results)


def _with_arrays(change: Callable[[Any], Any], kinds: Any, arguments: tuple[Any, ...]) -> Any:
    """Change each argument of these kinds, in order."""

    def changed(argument: Any) -> Any:
        if isinstance(argument, InPlace | Strided):
            return dataclasses.replace(argument, array=changed(argument.array))
        return change(argument) if isinstance(argument, kinds) else argument

    return launch.mapped(changed, arguments)


def _apart(kernel: Kernel | CpuKernel, arguments: tuple[Any, ...]) -> tuple[Launch, list[Array]]:
    operands = []

    def typed(array: Array) -> Any:
        operands.append(array)
        return jax.typeof(array)

    return Launch(kernel, _with_arrays(typed, Array | np.ndarray, arguments)), operands


def _staged(kernel: Kernel | CpuKernel, arguments: tuple[Any, ...]) -> list[Array]:
    call, operands = _apart(kernel, arguments)
    return list(launch_p.bind(*operands, call=call))


@dataclasses.dataclass(frozen=True)
class JaxLauncher:
    architecture: str | None  # With none, the interpreter runs the kernel.

    def __call__(self, kernel: Kernel, *arguments: Any) -> list[Array]:
        if traced_for():
            return _staged(kernel, arguments)
        signature = launch.parameters(arguments, _layout)
        if self.architecture is None:
            count = len(launch.pointees(signature))
            return _run(_interpreter(kernel, signature), [(1, 1)], signature, [0] * count, range(count))
        chain = [(each.programs, kernels.compile_kernel(each, signature, self.architecture)) for each in kernel.chain]
        scratch = triton.scratch(max(programs * each.scratch_bytes for programs, each in chain))
        signature += scratch
        stages = [(n | each.starts_early << 32, each.threads | each.shared_bytes << 32) for n, each in chain]
        found = _run(xla_ffi.Chain([each.program for _, each in chain]), stages, signature, *launch.packed(signature))
        return found[: len(found) - scratch[0].is_pointer]


@functools.cache
def _compiler(process: int) -> concurrent.futures.Executor:
    """One thread takes the kernels in the order in which they are needed. A forked process lacks its parent's."""
    return concurrent.futures.ThreadPoolExecutor(1)


class BackgroundLauncher(JaxLauncher):
    """For small kernels round a Mosaic kernel: another thread compiles them while JAX traces and lowers that one."""

    def __call__(self, kernel: Kernel, *arguments: Any) -> list[Array]:
        if traced_for() or self.architecture is None:
            return super().__call__(kernel, *arguments)
        (call, operands), thread = _apart(kernel, arguments), _compiler(os.getpid())
        signature = launch.parameters(call.arguments, _layout)
        compiling = [thread.submit(kernels.compile_kernel, each, signature, self.architecture) for each in kernel.chain]
        return list(_WhenCompiled(functools.partial(super().__call__, kernel), call, compiling).bind(*operands))


@dataclasses.dataclass(frozen=True, eq=False)
class _WhenCompiled(Staged):
    launch: Callable[..., list[Array]]
    call: Launch
    compiling: Sequence[concurrent.futures.Future[Any]]

    def result_types(self, *types: ShapedArray) -> Sequence[ShapedArray]:
        return self.call.results

    def lowered(self, lowering: Lowering, *operands: Array) -> Sequence[Array]:
        concurrent.futures.wait(self.compiling)
        arrays = iter(operands)
        return self.launch(*_with_arrays(lambda _: next(arrays), ShapedArray, self.call.arguments))


def launch_on_cpu(kernel: CpuKernel, *arguments: Any) -> list[Array]:
    """Launch the kernel, and return the array of each `Output` and `InPlace`, in order."""
    if traced_for():
        return _staged(kernel, arguments)
    signature, given = launch.parameters(arguments, _layout), [each for _, each in launch.leaves(arguments)]
    views = [each.array.shape for each in given if isinstance(each, Strided)]
    strides = [stride for shape in views for stride in launch.contiguous_strides(shape)[:-1]]
    count, integers = len(launch.pointees(signature)), [each for each in given if isinstance(each, int)]
    program = cpu.program_of(kernel.source, tuple(each.name for each in kernel.stages))
    stages = [(each.blocks, cpu.blocks_in_a_task(each.work, cpu.SHORT_TASK_WORK)) for each in kernel.stages]
    return _run(program, stages, signature, [0] * count + integers + strides, range(count))


def _layout(array: Array) -> Layout:
    return Layout(array.dtype.name, launch.contiguous_strides(array.shape))


def _run(
    program: Program | xla_ffi.Chain,
    stages: Sequence[tuple[int, int]],
    signature: tuple[Any, ...],
    words: Iterable[int],
    places: Sequence[int],
) -> list[Array]:
    operands, results = _buffers(signature)
    aliases = {list(operands).index(at): list(results).index(at) for at in results if at in operands}
    places = [places[at] for at in (*operands, *results)]
    types, words = list(results.values()), list(words)

    def run(*arrays: Array) -> list[Array]:
        return list(xla_ffi.run(program, stages, words, places, arrays, types, aliases))

    # `vmap` makes a loop of slices too, so the barriers must be inside it.
    return (sequential_vmap(unfused(run)) if aliases else run)(*operands.values())


def unfused(call: Callable[..., Any]) -> Callable[..., Any]:
    """For a custom call with aliases. In JAX 0.11, XLA forgets them once it has fused slices into the call."""
    return lambda *arrays: lax.optimization_barrier(call(*lax.optimization_barrier(arrays)))


def _buffers(signature: tuple[Any, ...]) -> tuple[dict[int, Array], dict[int, jax.ShapeDtypeStruct]]:
    """XLA's operands and results, by the number of their pointer. What is updated in place is both."""
    arrays = dict(enumerate(launch.pointees(signature)))
    is_written = [isinstance(each.value, Output | InPlace) for _, each in launch.leaves(signature) if each.is_pointer]
    operands = {at: each for at, each in arrays.items() if not isinstance(each, Output)}
    return operands, {at: jax.ShapeDtypeStruct(x.shape, x.dtype) for at, x in arrays.items() if is_written[at]}


def _interpreter(kernel: Kernel, signature: tuple[Any, ...]) -> Program:
    from kernfold._core.runtime import triton_interpreter

    pointees = launch.pointees(signature)
    outputs = {at: each for at, each in enumerate(pointees) if isinstance(each, Output)}
    # The callback outlives the trace, so it must hold no tracer.
    signature = launch.mapped(lambda each: Parameter(each.type) if each.is_pointer else each, signature)

    def run(addresses: Sequence[int]) -> None:
        for at, output in outputs.items():
            with np.errstate(invalid="ignore"):  # NaN shows what a kernel fails to write.
                poison = np.full(output.shape, np.nan, jax.numpy.dtype(output.dtype))
            ctypes.memmove(addresses[at], poison.ctypes.data, poison.nbytes)
        triton_interpreter.run(kernel, signature, addresses)

    return xla_ffi.Callback(repr((kernel, signature, outputs)), run, len(pointees))
