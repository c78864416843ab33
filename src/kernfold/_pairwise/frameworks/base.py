"""A framework is a kind of array that can also run a fold, and the rules that its transformations share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from kernfold._core.dispatch.dry_run import is_dry_run
from kernfold._core.options import Options, Overrides, resolve
from kernfold._core.runtime import devices
from kernfold._core.runtime.arrays import AnyArray, Arrays, CupyArrays, numpy_dtype, transposed_view
from kernfold._core.runtime.opencl_arrays import OpenclArrays
from kernfold._pairwise.dispatch import choice
from kernfold._pairwise.problems.derivatives import transpose
from kernfold._pairwise.problems.problem import Problem

# From a request in plain data, and the dtype of indices, to its problem.
Builder = Callable[[Any, str], Problem]
Runner = Callable[[Problem, Sequence[Any]], Sequence[Any]]
# A function of (moved parameters, parameters, value, constants). See `Framework.with_derivative`.
Surrogate = Callable[[Any, Any, Any, Any], AnyArray]
# CuPy's numbers for float16, bfloat16 and TF32.
_COARSE_COMPUTE_TYPES = (3, 6, 7)


class Solved(NamedTuple):
    """An earlier right side and its solution, in place of a first guess."""

    b: AnyArray
    x: AnyArray


class Solvable(Protocol):
    """A linear system, apart from its arrays. `linalg` has the one kind."""

    @property
    def is_reusable(self) -> bool: ...

    def product(self, parameters: Sequence[AnyArray], x: AnyArray) -> Any: ...

    def solution(
        self,
        parameters: Sequence[AnyArray],
        b: AnyArray,
        x0: AnyArray | Solved | None,
        settings: Any,
        transposed: bool = False,
    ) -> AnyArray: ...


class Framework(Arrays):
    def __reduce__(self) -> str:
        """Frameworks are compared by identity, so a copy is the module's own constant."""
        return self.name.upper().replace("PYTORCH", "TORCH")

    def is_readable(self, array: Any) -> bool:
        """Whether the host can have its values now."""
        return not self.is_traced(array)

    def can_branch(self, like: Any) -> bool:
        return self.is_readable(like)

    def cond(self, condition: AnyArray, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        """Both branches must be right. While a CUDA graph is captured, nothing can be read, and the second runs."""
        return if_true() if self.is_readable(condition) and condition else if_false()

    def is_on_host(self, array: AnyArray) -> bool:
        return self.target(array).platform == "cpu"

    def memory(self, array: AnyArray) -> int:
        """The bytes of the device that holds a readable array, or 0 if they are not known."""
        return devices.memory(self.target(array))

    def placed(self, array: AnyArray, like: AnyArray) -> AnyArray:
        """As `adopt`, for an array that is kept, and so must not travel again in each call."""
        return self.adopt(array, like)

    def extent(self, array: Any) -> tuple[int, int]:
        """The least and the greatest of some integers, which are readable."""
        array = np.asarray(self.to_numpy(array))
        return int(array.min()), int(array.max())

    def numbers(self, values: Sequence[float], dtype: str) -> AnyArray:
        """A formula's Python numbers. They stay on the host until a kernel needs them."""
        return Arrays.cast(self, np.array(values, "int64" if dtype == "int32" else "float64"), dtype)

    def dtype_object(self, name: str) -> Any:
        return np.dtype(numpy_dtype(name))

    def is_traced(self, array: AnyArray) -> bool:
        return False

    def is_differentiated(self, array: Any) -> bool:
        """Whether a derivative in the array may be asked for."""
        return self.is_traced(array)

    def sum_by_label(self, values: Any, labels: Any, count: int) -> AnyArray:
        """The segment sum (count, D) of values (M, D)."""
        return self.namespace.stack([self.namespace.bincount(labels, column, count) for column in values.T], -1)

    def detach(self, array: AnyArray) -> AnyArray:
        return array

    def complex(self, real: Any, imag: Any) -> AnyArray:
        """Join two parts. In real + 1j * imag, an infinite imaginary part would make the real one NaN."""
        result = real + 0j
        result.imag = imag
        return result

    def transposed(self, array: Any) -> AnyArray:
        """Exchange the last two axes."""
        return array.swapaxes(-1, -2)

    def matmul(self, a: Any, b: Any) -> AnyArray:
        """Multiply at the arrays' full precision, whatever TF32 or autocast allow."""
        return a @ b

    def while_loop(self, condition: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
        while condition(state):
            state = step(state)
        return state

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function as one program for each value of its first argument, where loops would else be built anew."""
        return function

    def aligned(self, arrays: Sequence[AnyArray]) -> Sequence[AnyArray]:
        """Make the arrays vary over the same mesh axes, so that they can meet in a loop's state."""
        return arrays

    def gathered(self, array: Any, batch: int = 0) -> Any:
        """The whole array on each device, for functions that cannot take one that is split. `batch` axes stay split."""
        return array

    def opened(
        self, function: Callable[[AnyArray], AnyArray], like: AnyArray
    ) -> tuple[Callable[..., AnyArray], Sequence[AnyArray]]:
        """A function that may be called after this trace has ended, and the arrays that it then needs first."""
        return lambda _, x: function(x), ()

    def solve(
        self, equation: Solvable, parameters: Sequence[AnyArray], b: AnyArray, x0: AnyArray | None, settings: Any
    ) -> AnyArray:
        """Derivatives come from the equation, and not from its iterations."""
        return equation.solution(parameters, b, x0, settings)

    def has_failed(self, succeeded: Any) -> bool:
        """Whether to raise an error now. A trace cannot know, and under `explain` every kernel gives zeros."""
        return not (self.is_traced(succeeded) or is_dry_run() or succeeded.all())

    def with_derivative(self, surrogate: Surrogate, value: AnyArray, parameters: Any, constants: Any) -> AnyArray:
        """A value that an iteration has found, with the derivative that `surrogate` has in its first argument.

        That runs only for a derivative. Higher ones also follow its other two, so it may close over no array.
        """
        return value

    def without_derivative(self, result: AnyArray, sources: Sequence[AnyArray], message: str) -> AnyArray:
        """The result, whose derivative in any of the sources raises `UnsupportedError`."""
        return result

    def prepare(self, build: Builder, request: Hashable, overrides: Overrides) -> tuple[Problem, Options]:
        options = resolve(overrides)
        if options.backend is not None:
            choice.require(options.backend)
        return build(request, options.index_dtype or self.index_dtype), options

    def fold(
        self, build: Builder, request: Hashable, overrides: Overrides, operands: Sequence[AnyArray]
    ) -> Sequence[AnyArray]:
        """The results of a request. Building it is left to the framework, which may be tracing Python itself."""
        return self.run(*self.prepare(build, request, overrides), operands)

    def run(self, problem: Problem, options: Options, operands: Sequence[Any]) -> Sequence[Any]:
        return choice.run(problem, options, self, operands, self.target(operands[0]))


class Cupy(CupyArrays, Framework):
    def is_readable(self, array: Any) -> bool:
        return not self.namespace.cuda.get_current_stream().is_capturing()

    def extent(self, array: Any) -> tuple[int, int]:
        with array.device:
            return int(array.min()), int(array.max())

    def matmul(self, a: Any, b: Any) -> AnyArray:
        # CUPY_TF32 sets the compute type of the whole process. float64 has none that is coarser.
        core = self.namespace._core._routines_linalg
        if a.dtype == "float32" and core.get_compute_type(a.dtype) in _COARSE_COMPUTE_TYPES:
            return (a.astype("float64") @ b.astype("float64")).astype("float32")
        return a @ b


class Pyopencl(OpenclArrays, Framework):
    def complex(self, real: Any, imag: Any) -> AnyArray:
        return self.adopt(super().complex(self.to_numpy(real), self.to_numpy(imag)), real)

    def transposed(self, array: Any) -> AnyArray:
        """It copies, since few of pyopencl's functions take a view."""
        return self.contiguous(transposed_view(array))


NUMPY, CUPY, PYOPENCL = Framework(), Cupy(), Pyopencl()


def pull_back(
    run: Runner,
    problem: Problem,
    operands: Sequence[AnyArray],
    wrt: Sequence[int],
    cotangents: Sequence[AnyArray | None],
) -> dict[int, Any]:
    """The cotangents of the operands `wrt`, in which `problem` is linear. Only their shapes are read."""
    given = {at: cotangent for at, cotangent in enumerate(cotangents) if cotangent is not None}
    found: dict[int, AnyArray] = {}
    for pullback in transpose(problem, tuple(wrt), tuple(given)):
        results = run(pullback.problem, [*operands, *given.values()])
        shares = [
            (position, result if problem.operands[position].attr.axes else result.sum(axis=-2))
            for position, result in zip(pullback.targets, results, strict=False)
        ]
        for at, block in enumerate(pullback.blocks):
            values, labels = results[len(pullback.targets) + 2 * at :][:2]
            shares.append((block.target, block.arranged(run(block.totals, [values[..., None], labels])[0])))
        for position, result in shares:
            result = _unbroadcast(result, tuple(operands[position].shape))
            found[position] = found[position] + result if position in found else result
    return found


def _unbroadcast(array: AnyArray, shape: tuple[int, ...]) -> AnyArray:
    if added := tuple(range(array.ndim - len(shape))):
        array = array.sum(axis=added)
    stretched = tuple(axis for axis, length in enumerate(shape) if length != array.shape[axis])
    return array.sum(axis=stretched, keepdims=True) if stretched else array


def with_new_batch_axis(
    problem: Problem, operands: Sequence[AnyArray], axes: Sequence[int | None], move: Callable[..., AnyArray]
) -> list[AnyArray]:
    """For vmap: bring each mapped axis in front of all the batch axes."""
    ranks = [
        len(node.attr.batch(array.shape)) - (axis is not None)
        for node, array, axis in zip(problem.operands, operands, axes, strict=True)
    ]
    return [
        array if axis is None else move(array, axis, 0)[(slice(None), *[None] * (max(ranks) - rank))]
        for array, axis, rank in zip(operands, axes, ranks, strict=True)
    ]
