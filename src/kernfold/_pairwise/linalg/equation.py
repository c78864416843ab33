"""(K + alpha · I) x = b, apart from its arrays. Equal equations share what JAX has compiled."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernfold._core.errors import ConvergenceError
from kernfold._core.options import Options, Overrides
from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.formula.build import Request, build
from kernfold._pairwise.frameworks.base import Framework, pull_back
from kernfold._pairwise.linalg import cg
from kernfold._pairwise.linalg.cg import Solution
from kernfold._pairwise.linalg.nystrom import nystrom

# A product with columns that closes over no array: those that it reads are its first argument.
OpenMatVec = Callable[[Sequence[AnyArray], AnyArray], AnyArray]
MAX_ITER = 2**31 - 1  # Iterations are counted in 32 bits.


@dataclasses.dataclass(frozen=True)
class SumMatrix:
    """A sum that is linear in its operand at `slot`, as an `OpenMatVec`.

    With a `shape` the sum may mix that operand's components, so all of them make one column. Without, it ends by
    multiplying with the operand, and each component is a column.
    """

    framework: Framework
    request: Request
    overrides: Overrides
    options: Options  # They decide the kernels too, so they are compared.
    slot: int
    shape: tuple[int, ...] | None

    def __call__(self, operands: Sequence[AnyArray], x: AnyArray) -> AnyArray:
        if self.shape is None:
            return self._sum(self._widened(x.shape[-1]), operands, x)
        columns = [self._sum(self.request, operands, x[..., at].reshape(self.shape)) for at in range(x.shape[-1])]
        return self.framework.namespace.stack(columns, -1).reshape(x.shape)

    def _with(self, operands: Sequence[AnyArray], x: AnyArray) -> list[AnyArray]:
        return [x if at == self.slot else other for at, other in enumerate(operands)]

    def _sum(self, request: Request, operands: Sequence[AnyArray], x: AnyArray) -> AnyArray:
        return self.framework.fold(build, request, self.overrides, self._with(operands, x))[0]

    def _widened(self, width: int) -> Any:
        lines, roots, slots, *rest = self.request
        if slots[self.slot][1] == width:
            return self.request
        slots = tuple((slot[0], width, *slot[2:]) if at == self.slot else slot for at, slot in enumerate(slots))
        # The operand and the product are the formula's last two lines.
        lines = (*lines[:-2], *((op, args, attr, width, kind) for op, args, attr, _, kind in lines[-2:]))
        return (lines, roots, slots, *rest)

    def transposed(self, operands: Sequence[AnyArray], x: AnyArray) -> AnyArray:
        """The product with the transpose, which is the sum's gradient."""
        problem, options = self.framework.prepare(build, self.request, self.overrides)
        shaped = x if self.shape is None else x.reshape(self.shape)
        found = pull_back(
            lambda problem, arrays: self.framework.run(problem, options, arrays),
            problem,
            self._with(operands, shaped),
            [self.slot],
            [shaped],
        )
        return found[self.slot].reshape(x.shape) if found else 0 * x


def default_max_iter(b: AnyArray) -> int:
    # Rounding delays a small system by many times its size.
    return int(min(max(10 * b.shape[-2], 10_000), MAX_ITER))


class Settings(NamedTuple):
    """The stopping rule and the preconditioner's arrays. No solution depends on it, so it has no derivative."""

    rtol: float
    max_iter: int
    preconditioner_arrays: Sequence[AnyArray]


@dataclasses.dataclass(frozen=True)
class Equation:
    """A linear system whose parameters are the matrix's operands, and then alpha."""

    framework: Framework
    matrix: SumMatrix | OpenMatVec
    preconditioner: OpenMatVec | str | None

    @property
    def is_reusable(self) -> bool:
        """A user's function may read other values the next time, so nothing that holds one is kept."""
        return isinstance(self.matrix, SumMatrix) and not callable(self.preconditioner)

    def product(self, parameters: Sequence[AnyArray], x: AnyArray) -> AnyArray:
        return self.matrix(parameters[:-1], x) + parameters[-1] * x

    def iterate(
        self,
        parameters: Sequence[AnyArray],
        b: AnyArray,
        x0: AnyArray | None,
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
        x0: AnyArray | None,
        settings: Settings,
        transposed: bool = False,
    ) -> AnyArray:
        """x, or `ConvergenceError`. Where nothing can be raised, the columns that failed are NaN."""
        x, iterations, residual, converged = self.iterate(parameters, b, x0, settings, transposed)
        if self.framework.is_traced(converged):
            return self.framework.namespace.where(converged[..., None, :], x, np.nan)
        if not converged.all():
            advice = (
                "Raise max_iter, or try a preconditioner. kf.conjugate_gradient gives the last iterate without raising."
                if iterations >= settings.max_iter and settings.max_iter < default_max_iter(b)
                else f"The matrix plus alpha must be finite, symmetric, and not singular in {self.framework.dtype(b)}. "
                "Try a larger alpha, a preconditioner or float64, or a larger rtol if that residual will do."
            )
            raise ConvergenceError(
                f"The solve{' with the transpose, for a gradient,' * transposed} did not converge: after "
                f"{int(iterations)} of at most {settings.max_iter} iterations, the relative residual is "
                f"{float(residual.max()):.2g} and rtol is {settings.rtol:g}. {advice}"
            )
        return x


def _iterate(
    fixed: tuple[Equation, bool], parameters: Sequence[AnyArray], b: AnyArray, x0: AnyArray | None, settings: Settings
) -> Solution:
    (equation, transposed), (*operands, alpha) = fixed, parameters
    framework, matrix, given = equation.framework, equation.matrix, equation.preconditioner
    times = matrix.transposed if transposed and isinstance(matrix, SumMatrix) else matrix
    precondition: Callable[[AnyArray], AnyArray] | None
    if isinstance(given, str):
        precondition = nystrom(framework, lambda x: matrix(operands, x), alpha, b)
    else:
        precondition = given and (lambda residual: given(settings.preconditioner_arrays, residual))
    return cg.iterate(
        framework, lambda x: times(operands, x) + alpha * x, b, x0, settings.rtol, settings.max_iter, precondition
    )
