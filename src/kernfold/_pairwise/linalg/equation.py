"""(K + alpha · I) x = b, apart from its arrays. Equal equations share what JAX has compiled."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernfold._core.errors import ConvergenceError
from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.formula.build import build
from kernfold._pairwise.formula.trees import with_trees
from kernfold._pairwise.frameworks.base import Framework, Solved, pull_back
from kernfold._pairwise.linalg import cg
from kernfold._pairwise.linalg.cg import Solution
from kernfold._pairwise.linalg.columns import MatVec
from kernfold._pairwise.linalg.nystrom import InverseRoot, Nystrom, factorize
from kernfold._pairwise.linalg.open_fold import OpenFold
from kernfold._pairwise.linalg.sketch import Sketch

# A product with columns that closes over no array: those that it reads are its first argument.
OpenMatVec = Callable[[Sequence[AnyArray], AnyArray], AnyArray]
MAX_ITER = 2**31 - 1  # Iterations are counted in 32 bits.


@dataclasses.dataclass(frozen=True)
class SumMatrix(OpenFold):
    """A sum that is linear in its one changing operand, as an `OpenMatVec`.

    With a `shape` the sum may mix that operand's components, so all of them make one column. Without, it ends by
    multiplying with the operand, and each component is a column.
    """

    shape: tuple[int, ...] | None

    def __call__(self, operands: Sequence[AnyArray], x: AnyArray) -> AnyArray:
        if self.shape is None:
            return self._widened(x.shape[-1]).run(operands, x)
        columns = [self.run(operands, x[..., at].reshape(self.shape)) for at in range(x.shape[-1])]
        return self.framework.namespace.stack(columns, -1).reshape(x.shape)

    @property
    def can_regroup(self) -> bool:
        return self.shape is None and self.ignores_order

    def by_groups(self, operands: Sequence[AnyArray], sketch: Sketch) -> AnyArray:
        """(K Ω)ᵀ for the work of one product: each group of columns is an entry of a new, last batch axis."""
        (slot,), one = self.slots, self._widened(1)
        grouped = one.taken([*operands[:slot], sketch.labels, *operands[slot + 1 :]], j=sketch.members)
        grouped = [
            each[..., None, :, :] if layout == "i" else each if layout else each[..., None, :]
            for each, layout in zip(grouped, self.layouts, strict=True)
        ]
        return one.run(grouped, sketch.signs[..., None])[..., 0]

    def _widened(self, width: int) -> SumMatrix:
        lines, roots, slots, *rest = self.request
        if slots[self.slots[0]][1] == width:
            return self
        slots = tuple((slot[0], width, *slot[2:]) if at in self.slots else slot for at, slot in enumerate(slots))
        # The operand and the product are the formula's last two lines.
        lines = (*lines[:-2], *((op, args, attr, width, kind) for op, args, attr, _, kind in lines[-2:]))
        request: Any = (lines, roots, slots, *rest)
        return dataclasses.replace(self, request=request)

    def transposed(self, operands: Sequence[AnyArray], x: AnyArray) -> AnyArray:
        """The product with the transpose, which is the sum's gradient."""
        request = self._widened(x.shape[-1]).request if self.shape is None else self.request
        problem, options = self.framework.prepare(build, request, self.overrides)
        if self.shape is not None and x.shape[-1] > 1:
            columns = [self.transposed(operands, x[..., at : at + 1]) for at in range(x.shape[-1])]
            return self.framework.namespace.concatenate(columns, -1)
        shaped = x if self.shape is None else x.reshape(self.shape)
        found = pull_back(
            lambda problem, arrays: self.framework.run(problem, options, arrays),
            problem,
            self.filled(operands, shaped),
            self.slots,
            [shaped],
        )
        return found[self.slots[0]].reshape(x.shape) if found else 0 * x


def default_max_iter(b: AnyArray) -> int:
    # Rounding delays a small system by many times its size.
    return int(min(max(10 * b.shape[-2], 10_000), MAX_ITER))


class Settings(NamedTuple):
    """The stopping rule and the preconditioner's arrays. No solution depends on it, so it has no derivative."""

    rtol: float
    max_iter: int
    preconditioner_arrays: Sequence[AnyArray]  # a `Nystrom`, or what a user's function reads

    def failure(self, what: str, found: Solution, requirement: str, dtype: str) -> ConvergenceError:
        advice = (
            "Raise max_iter, or try a preconditioner. kf.conjugate_gradient gives the last iterate without raising."
            if found.iterations >= self.max_iter and self.max_iter < default_max_iter(found.x)
            else f"The matrix plus alpha must be finite, symmetric, and {requirement} in {dtype}. "
            "Try a larger alpha, a preconditioner or float64, or a larger rtol if that residual will do."
        )
        return ConvergenceError(
            f"{what} did not converge: after {int(found.iterations)} of at most {self.max_iter} iterations, the "
            f"relative residual is {float(found.residual.max()):.2g} and rtol is {self.rtol:g}. {advice}"
        )


@dataclasses.dataclass(frozen=True)
class Equation:
    """A linear system whose parameters are the matrix's operands, and then alpha."""

    framework: Framework
    matrix: SumMatrix | OpenMatVec
    preconditioner: OpenMatVec | None

    @property
    def is_reusable(self) -> bool:
        """A user's function may read other values the next time, so nothing that holds one is kept."""
        return isinstance(self.matrix, SumMatrix) and self.preconditioner is None

    def product(self, parameters: Sequence[AnyArray], x: AnyArray) -> AnyArray:
        return self.matrix(parameters[:-1], x) + parameters[-1] * x

    def with_trees(self, parameters: Sequence[AnyArray]) -> tuple[Equation, Sequence[AnyArray]]:
        """The same equation, whose products share their far field's trees."""
        if not isinstance(matrix := self.matrix, SumMatrix):
            return self, parameters
        request, operands = with_trees(self.framework, matrix.request, matrix.overrides, parameters[:-1])
        matrix = dataclasses.replace(matrix, request=request)
        return dataclasses.replace(self, matrix=matrix), [*operands, parameters[-1]]

    def iterate(
        self,
        parameters: Sequence[AnyArray],
        b: AnyArray,
        x0: AnyArray | Solved | None,
        settings: Settings,
        transposed: bool = False,
    ) -> Solution:
        run = self.framework.compiled(_iterate) if self.is_reusable else _iterate
        with np.errstate(all="ignore"):
            return run((self, transposed), parameters, b, x0, settings)

    def solution(
        self,
        parameters: Sequence[AnyArray],
        b: AnyArray,
        x0: AnyArray | Solved | None,
        settings: Settings,
        transposed: bool = False,
    ) -> AnyArray:
        """x, or `ConvergenceError`. Where nothing can be raised, the columns that failed are NaN."""
        found = self.iterate(parameters, b, x0, settings, transposed)
        if self.framework.has_failed(found.converged):
            what = f"The solve{' with the transpose, for a gradient,' * transposed}"
            raise settings.failure(what, found, "not singular", self.framework.dtype(b))
        return self.framework.namespace.where(found.converged[..., None, :], found.x, np.nan)

    def inverse_root(self, parameters: Sequence[AnyArray], settings: Settings) -> InverseRoot | None:
        given = settings.preconditioner_arrays
        return InverseRoot(self.framework, given, parameters[-1]) if isinstance(given, Nystrom) else None


def approximate(equation: Equation, operands: Sequence[AnyArray], like: AnyArray, sketch: Sketch) -> Nystrom:
    """The Nyström approximation of the matrix without alpha."""
    framework, matrix = equation.framework, equation.matrix
    if isinstance(matrix, SumMatrix) and matrix.can_regroup:
        return factorize(framework, sketch, matrix.by_groups(operands, sketch))
    return factorize(framework, sketch, matrix(operands, sketch.dense(framework, like)).swapaxes(-1, -2))


def _iterate(
    fixed: tuple[Equation, bool],
    parameters: Sequence[AnyArray],
    b: AnyArray,
    x0: AnyArray | Solved | None,
    settings: Settings,
) -> Solution:
    equation, transposed = fixed
    given = equation.preconditioner
    precondition: MatVec | None = given and functools.partial(given, settings.preconditioner_arrays)
    if root := equation.inverse_root(parameters, settings):
        precondition = root.twice
    equation, (*operands, alpha) = equation.with_trees(parameters)
    matrix = equation.matrix
    times = matrix.transposed if transposed and isinstance(matrix, SumMatrix) else matrix
    slack = (matrix.options.tolerance or 0) if isinstance(matrix, SumMatrix) else 0
    limits = settings.rtol, settings.max_iter
    return cg.iterate(equation.framework, lambda x: times(operands, x) + alpha * x, b, x0, *limits, precondition, slack)
