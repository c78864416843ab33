"""`LinearOperator`, `solve` and `conjugate_gradient`."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernfold._errors import ConvergenceError, ValidationError
from kernfold._formula import terms
from kernfold._formula.call import Prepared, Spec, Variable, compute, prepare
from kernfold._formula.compiled import overrides_of
from kernfold._formula.formula import Formula
from kernfold._formula.ranges import Ranges, checked_ranges
from kernfold._formula.terms import Term, whole_number
from kernfold._formula.variables import index
from kernfold._frameworks.base import Framework
from kernfold._frameworks.detect import framework_of
from kernfold._linalg import cg
from kernfold._linalg.cg import Solution
from kernfold._runtime.arrays import Array


class LinearOperator:
    """A formula of one component, as an (..., M, N) matrix that is never stored. It is 0 outside `ranges`.

    It has that `shape`, and the `dtype` of its products. SciPy's `aslinearoperator` takes it.
    """

    __array_ufunc__ = None

    def __init__(self, formula: Formula, *, ranges: Ranges | None = None, backend: str | None = None) -> None:
        if not isinstance(formula, Formula) or formula.dim != 1 or formula._term.named:
            raise ValidationError(
                f"LinearOperator got {formula!r}. Expected a real formula of arrays, with one component."
            )
        self._formula, self._ranges, self._backend = formula, checked_ranges(ranges), backend
        self._overrides = overrides_of(backend, None)
        # Each direction is checked, so that both lengths are known.
        prepare(Spec(formula._term, "sum", "i", ranges=ranges), {})
        call = prepare(Spec(formula._term, "sum", "j", ranges=ranges), {})
        self.shape: tuple[int, ...] = call.shape
        self.dtype: Any = call.framework.dtype_object(call.dtype)

    def __repr__(self) -> str:
        return f"LinearOperator({self._formula!r}, shape={self.shape})"

    @property
    def T(self) -> LinearOperator:  # noqa: N802
        """The transpose."""
        return LinearOperator(self._formula.T, ranges=self._ranges and self._ranges.T, backend=self._backend)

    def _product(self, variable: Variable) -> Spec:
        term = terms.apply("mul", self._formula._term, Term("array", (), variable, variable.dim, "float"))
        is_vector = variable.source.ndim == 1
        return Spec(term, "sum", "j", overrides=self._overrides, drop_last_axis=is_vector, ranges=self._ranges)

    def __matmul__(self, b: Array) -> Array:
        """(..., M, E) for b (..., N, E), and (..., M) for b (N,)."""
        return compute(self._product(Variable(b, "j")), {})

    def matvec(self, b: Array) -> Array:
        """`self @ b`."""
        return self @ b

    def rmatvec(self, b: Array) -> Array:
        """The product with the transpose."""
        return self.T @ b

    matmat, rmatmat = matvec, rmatvec

    def _require_square(self, what: str) -> None:
        if self.shape[-2] != self.shape[-1]:
            raise ValidationError(f"{what} needs a square matrix, but this one has shape {self.shape}.")

    def diagonal(self) -> Array:
        """(..., N), in time linear in N, or with ranges in the pairs kept."""
        self._require_square("diagonal")
        if self._ranges is not None:
            entries, where = Formula(terms.as_kind(self._formula._term, "float")), index("i") == index("j")
            return entries.sum("j", where=where, ranges=self._ranges, backend=self._backend)[..., 0]
        term = Term("diagonal", (terms.as_kind(self._formula._term, "float"),), None, 1, "float")
        return compute(Spec(term, "evaluate", overrides=self._overrides, drop_last_axis=True), {})

    def solve(self, b: Array, alpha: Any = 0.0, **cg: Any) -> Array:
        """x with (K + alpha · I) x = b, for a symmetric positive definite sum. `cg` goes to `conjugate_gradient`.

        b and x are (..., N, E) or (N,), and `alpha` is a number or (N,).
        Raises `ConvergenceError` if it fails. Under `jit` or `vmap` the columns that failed are NaN.
        """
        return System(self, b, alpha, **cg).differentiable()


def solve(
    formula: Formula, b: Array, alpha: Any = 0.0, *, ranges: Ranges | None = None, backend: str | None = None, **cg: Any
) -> Array:
    """x with (formula + alpha · I) x = b, differentiably. It is `LinearOperator(formula).solve(b, alpha, **cg)`."""
    return LinearOperator(formula, ranges=ranges, backend=backend).solve(b, alpha, **cg)


setattr(Formula, "solve", solve)  # noqa: B010


def conjugate_gradient(
    op: Any,
    b: Array,
    *,
    alpha: Any = 0.0,
    x0: Array | None = None,
    rtol: float = 1e-6,
    max_iter: int | None = None,
    preconditioner: Any = None,
    backend: str | None = None,
) -> Solution:
    """Solve (op + alpha · I) x = b, and report how that went. For gradients, use `solve`.

    `op` is a formula, a `LinearOperator`, or any callable that takes an array of b's shape. So is
    `preconditioner`, which may also be "nystrom". b and `x0` are (..., N, E) or (N,), and `alpha` is a number or (N,).
    It stops when the residual is below `rtol` times the norm of b, or after `max_iter` iterations (default 10 N).
    It returns a `Solution`, and raises nothing if that has not converged.
    """
    op = LinearOperator(op, backend=backend) if isinstance(op, Formula) else op
    system = System(op, b, alpha, x0=x0, rtol=rtol, max_iter=max_iter, preconditioner=preconditioner)
    detached = [system.framework.detach(array) for array in (*system.parameters, system.b)]
    x, iterations, residual, converged = system.iterate(detached[:-1], detached[-1], system.x0)
    if system.is_vector:
        residual, converged = residual[..., 0], converged[..., 0]
    return Solution(system.restored(x), iterations, residual, converged)


class System:
    """A checked system, in columns of float32 or float64. Its parameters are the matrix's operands, then alpha."""

    def __init__(
        self,
        op: Any,
        b: Array,
        alpha: Any,
        *,
        x0: Array | None = None,
        rtol: float = 1e-6,
        max_iter: int | None = None,
        preconditioner: Any = None,
    ) -> None:
        rhs = Variable(b, "j", "b")
        self.is_vector, length = rhs.source.ndim == 1, rhs.array.shape[-2]
        if isinstance(op, LinearOperator):
            op._require_square("A solve")
            # A view, so that b is an operand of its own even if the formula holds the same array.
            own = Variable(rhs.array[...], "j", "b")
            own.foreign = rhs.foreign
            self._call: Prepared | None = prepare(op._product(own), {})
            call = self._call
            self._slot = call.variables.index(own)
        elif callable(op):
            self._call, self._function, self._slot = None, op, 0
            call = prepare(Spec(Term("array", (), rhs, rhs.dim, "float"), "sum", "j"), {})
        else:
            raise ValidationError(f"op is a {type(op).__name__}. Expected a formula, a LinearOperator or a callable.")
        self.framework: Framework = call.framework
        self._dtype, like = call.dtype, call.operands[self._slot]
        self.b = self.framework.namespace.broadcast_to(like, (*call.shape[:-2], length, rhs.dim))
        self.parameters = [*call.operands, self._alpha(alpha)]
        self.x0 = None if x0 is None else self._start(x0)

        if not isinstance(rtol, numbers.Real) or not 0 <= float(rtol) < 1:
            raise ValidationError(f"rtol is {rtol!r}. Expected a number from 0 up to 1.")
        if length == 0:
            raise ValidationError("b has no rows, so there is nothing to solve.")
        self._rtol: float = float(rtol)
        self._max_iter: int = min(10 * length if max_iter is None else whole_number("max_iter", max_iter, 0), 2**31 - 1)
        if isinstance(preconditioner, Formula | LinearOperator):
            preconditioner = preconditioner.__matmul__
        if not (preconditioner is None or callable(preconditioner) or str(preconditioner).lower() == "nystrom"):
            raise ValidationError(f'preconditioner is {preconditioner!r}. Expected None, "nystrom" or a callable.')
        self._preconditioner: Any = preconditioner

    def _like_b(self, name: str, value: Any) -> Array:
        framework, dtype = framework_of(value), self.framework.dtype(self.b)
        if framework not in (None, self.framework) and not isinstance(value, np.ndarray):
            raise ValidationError(f"{name} and b belong to different frameworks. Convert them to one kind.")
        array = value if framework is self.framework else np.asarray(value, dtype)
        return self.framework.cast(self.framework.adopt(array, self.b), dtype)

    def _alpha(self, alpha: Any) -> Array:
        array, length = self._like_b("alpha", alpha), self.b.shape[-2]
        if tuple(array.shape) not in ((), (1,), (length,)):
            raise ValidationError(f"alpha has shape {tuple(array.shape)}. Expected a number, or ({length},).")
        return array.reshape(-1, 1)

    def _start(self, x0: Array) -> Array:
        array = self.framework.detach(self._like_b("x0", x0))
        if tuple(array.shape) != tuple(self.restored(self.b).shape):
            raise ValidationError(f"x0 has shape {tuple(array.shape)}. Expected {tuple(self.restored(self.b).shape)}.")
        return array.reshape(self.b.shape)

    def restored(self, x: Array) -> Array:
        return self.framework.cast(x[..., 0] if self.is_vector else x, self._dtype)

    def _on_columns(self, function: Callable[[Array], Array], x: Array) -> Array:
        """A user's function, which expects arrays of the shape that b had."""
        width = self.b.shape[-1]
        if x.shape[-1] != width:  # a sketch
            xp = self.framework.namespace
            copies = (xp.broadcast_to(x[..., at : at + 1], self.b.shape) for at in range(x.shape[-1]))
            return xp.stack([self._on_columns(function, copy)[..., 0] for copy in copies], -1)
        given = x[..., 0] if self.is_vector else x
        result = function(given)
        if tuple(result.shape) != tuple(given.shape):
            raise ValidationError(
                f"A callable turned shape {tuple(given.shape)} into {tuple(result.shape)}. Expected the same."
            )
        return self.framework.cast(result, self.framework.dtype(x)).reshape(x.shape)

    def _matrix(self, parameters: Sequence[Array], x: Array) -> Array:
        if self._call is None:
            return self._on_columns(self._function, x)
        return self._call.run_with(parameters[:-1], self._slot, x)

    def product(self, parameters: Sequence[Array], x: Array) -> Array:
        return self._matrix(parameters, x) + parameters[-1] * x

    def iterate(self, parameters: Sequence[Array], b: Array, x0: Array | None = None) -> Solution:
        def precondition(residual: Array) -> Array:
            return residual if self._preconditioner is None else self._on_columns(self._preconditioner, residual)

        with np.errstate(all="ignore"):
            chosen: cg.Product = precondition
            if isinstance(self._preconditioner, str):
                chosen = cg.nystrom(self.framework, lambda x: self._matrix(parameters, x), parameters[-1], b)
            return cg.iterate(
                self.framework, lambda x: self.product(parameters, x), b, x0, self._rtol, self._max_iter, chosen
            )

    def differentiable(self) -> Array:
        def checked(parameters: Sequence[Array], b: Array, x0: Array | None) -> Array:
            x, iterations, residual, converged = self.iterate(parameters, b, x0)
            if self.framework.is_traced(converged):
                return self.framework.namespace.where(converged[..., None, :], x, np.nan)
            if not converged.all():
                raise ConvergenceError(
                    f"The solve did not converge: after {int(iterations)} of at most {self._max_iter} iterations, the "
                    f"relative residual is {float(residual.max()):.2g} and rtol is {self._rtol:g}. The matrix plus "
                    "alpha must be finite, symmetric and positive definite. "
                    "Try a larger alpha, a preconditioner or float64."
                )
            return x

        return self.restored(self.framework.solve(self.product, checked, self.parameters, self.b, self.x0))
