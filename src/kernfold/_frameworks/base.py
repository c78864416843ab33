"""A framework is a kind of array that can also run a fold, and the rules that its transformations share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from kernfold import _options
from kernfold._dispatch import choice
from kernfold._options import Options, Overrides
from kernfold._problems.derivatives import transpose
from kernfold._problems.problem import Problem
from kernfold._runtime.arrays import Array, Arrays, CupyArrays, numpy_dtype
from kernfold._runtime.opencl_arrays import OpenclArrays

# From a request in plain data, and the dtype of indices, to its problem.
Builder = Callable[[Any, str], Problem]
Runner = Callable[[Problem, Sequence[Array]], Sequence[Array]]
# A matrix's product with x, from the matrix's parameters and x; and its inverse, from them, b and a first guess.
Product = Callable[[Sequence[Array], Array], Array]
Solver = Callable[[Sequence[Array], Array, Array | None], Array]


class Framework(Arrays):
    def numbers(self, values: Sequence[float], dtype: str) -> Array:
        """A formula's Python numbers. They stay on the host until a kernel needs them."""
        return Arrays.cast(self, np.array(values, "int64" if dtype == "int32" else "float64"), dtype)

    def dtype_object(self, name: str) -> Any:
        return np.dtype(numpy_dtype(name))

    def is_traced(self, array: Array) -> bool:
        return False

    def detach(self, array: Array) -> Array:
        return array

    def complex(self, real: Array, imag: Array) -> Array:
        """Not real + 1j * imag, in which an infinite imaginary part would make the real one NaN."""
        result = real + 0j
        result.imag = imag
        return result

    def transposed(self, array: Array) -> Array:
        """With the last two axes exchanged."""
        return array.swapaxes(-1, -2)

    def matmul(self, a: Array, b: Array) -> Array:
        """At the arrays' full precision."""
        return a @ b

    def while_loop(self, condition: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
        while condition(state):
            state = step(state)
        return state

    def solve(self, product: Product, solver: Solver, parameters: Sequence[Array], b: Array, x0: Array | None) -> Array:
        """Run `solver` on a symmetric system. Derivatives come from the equation, and not from its iterations."""
        return solver(parameters, b, x0)

    def prepare(self, build: Builder, request: Hashable, overrides: Overrides) -> tuple[Problem, Options]:
        options = _options.resolve(overrides)
        if options.backend is not None:
            choice.require(options.backend)
        return build(request, options.index_dtype or self.index_dtype), options

    def fold(
        self, build: Builder, request: Hashable, overrides: Overrides, operands: Sequence[Array]
    ) -> Sequence[Array]:
        """The results of a request. Building it is left to the framework, which may be tracing Python itself."""
        return self.run(*self.prepare(build, request, overrides), operands)

    def run(self, problem: Problem, options: Options, operands: Sequence[Array]) -> Sequence[Array]:
        return choice.run(problem, options, self, operands, self.target(operands[0]))


class Cupy(CupyArrays, Framework):
    pass


class Pyopencl(OpenclArrays, Framework):
    def complex(self, real: Array, imag: Array) -> Array:
        return self.adopt(super().complex(self.to_numpy(real), self.to_numpy(imag)), real)

    def transposed(self, array: Array) -> Array:
        """A copy, since few of pyopencl's functions take a view."""
        return self.contiguous(self.transposed_view(array))

    def transposed_view(self, array: Array) -> Array:
        return array.transpose((*range(array.ndim - 2), array.ndim - 1, array.ndim - 2))


NUMPY, CUPY, PYOPENCL = Framework(), Cupy(), Pyopencl()


def pull_back(
    run: Runner, problem: Problem, operands: Sequence[Array], wrt: Sequence[int], cotangents: Sequence[Array | None]
) -> dict[int, Array]:
    """The cotangents of the operands `wrt`, in which `problem` is linear. Only their shapes are read."""
    given = {at: cotangent for at, cotangent in enumerate(cotangents) if cotangent is not None}
    found: dict[int, Array] = {}
    for pullback in transpose(problem, tuple(wrt), tuple(given)):
        results = run(pullback.problem, [*operands, *given.values()])
        for position, result in zip(pullback.targets, results, strict=False):
            if not problem.operands[position].attr.axes:
                result = result.sum(axis=-2)
            result = _unbroadcast(result, tuple(operands[position].shape))
            found[position] = found[position] + result if position in found else result
    return found


def _unbroadcast(array: Array, shape: tuple[int, ...]) -> Array:
    if added := tuple(range(array.ndim - len(shape))):
        array = array.sum(axis=added)
    stretched = tuple(axis for axis, length in enumerate(shape) if length != array.shape[axis])
    return array.sum(axis=stretched, keepdims=True) if stretched else array


def with_new_batch_axis(
    problem: Problem, operands: Sequence[Array], axes: Sequence[int | None], move: Callable[..., Array]
) -> list[Array]:
    """For vmap: bring each mapped axis in front of all the batch axes."""
    ranks = [
        len(node.attr.batch(array.shape)) - (axis is not None)
        for node, array, axis in zip(problem.operands, operands, axes, strict=True)
    ]
    return [
        array if axis is None else move(array, axis, 0)[(slice(None), *[None] * (max(ranks) - rank))]
        for array, axis, rank in zip(operands, axes, ranks, strict=True)
    ]
