"""`LinearOperator`, `solve`, `logdet`, `nystrom` and `conjugate_gradient`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernfold._core.errors import ValidationError
from kernfold._core.options import Overrides, overrides_of
from kernfold._core.runtime.arrays import AnyArray, ArrayLike
from kernfold._pairwise.formula import terms
from kernfold._pairwise.formula.call import complete, compute, prepare
from kernfold._pairwise.formula.formula import Formula
from kernfold._pairwise.formula.ranges import Ranges, checked_ranges
from kernfold._pairwise.formula.tape import PreparedCall, Spec, Variable
from kernfold._pairwise.formula.terms import Term, whole_number
from kernfold._pairwise.formula.variables import index
from kernfold._pairwise.frameworks.base import NUMPY
from kernfold._pairwise.frameworks.detect import framework_of
from kernfold._pairwise.linalg.cg import Solution
from kernfold._pairwise.linalg.columns import Zeros
from kernfold._pairwise.linalg.logdet import RTOL
from kernfold._pairwise.linalg.nystrom import Nystrom
from kernfold._pairwise.linalg.system import System


class MatrixFree:
    """The products by SciPy's names, and `logdet`, for a class that has `@` and `T`."""

    __array_ufunc__ = None

    def _system(self, b: Any, alpha: Any, cg: dict[str, Any], overrides: Overrides = ()) -> System:
        raise NotImplementedError

    def _zeros(self, what: str) -> Zeros:
        """A right side, for the call `what`, which needs a square matrix."""
        raise NotImplementedError

    def __rmatmul__(self, b: ArrayLike) -> Any:
        raise ValidationError("An operator must be on the left of @. For b @ op, write op.T @ b, with b's columns.")

    def matvec(self: Any, b: ArrayLike) -> Any:
        """Return `self @ b`."""
        return self @ b

    def rmatvec(self: Any, b: ArrayLike) -> Any:
        """Return `self.T @ b`."""
        return self.T @ b

    matmat, rmatmat = matvec, rmatvec

    def logdet(
        self,
        alpha: Any = 0.0,
        *,
        probes: int = 32,
        seed: int = 0,
        backend: str | None = None,
        config: Mapping[str, int] | None = None,
        **cg: Any,
    ) -> Any:
        """Estimate log det(K + alpha · I), which is (...). See `Formula.logdet`."""
        probes, seed = whole_number("probes", probes, 1), whole_number("seed", seed, 0)
        if "x0" in cg:
            raise ValidationError("logdet has no option x0=, since its quadrature starts from 0.")
        cg = {"rtol": RTOL, "preconditioner": "nystrom"} | cg
        return self._system(self._zeros("logdet"), alpha, cg, overrides_of(backend, config)).logdet(probes, seed)


class LinearOperator(MatrixFree):
    """A formula of width 1, as an (..., M, N) matrix that is never stored. SciPy's `aslinearoperator` takes it.

    The matrix is 0 outside `ranges`. Its products run on `backend`, and take `tolerance` as `Formula.sum` does.
    """

    def __init__(
        self,
        formula: Formula,
        *,
        ranges: Ranges | None = None,
        backend: str | None = None,
        tolerance: float | None = None,
    ) -> None:
        if not isinstance(formula, Formula) or formula.dim != 1 or formula._term.named:
            raise ValidationError(
                f"LinearOperator got {formula!r}. Expected a real formula of arrays, with one component."
            )
        self._formula, self._ranges, self._backend = formula, checked_ranges(ranges), backend
        self._tolerance, self._overrides = tolerance, overrides_of(backend, None, tolerance)
        self._trees: dict[int, AnyArray] = {}
        # Each direction is checked, so that both lengths are known.
        self._sum("i")
        self._sum("j")

    def _sum(self, over: str) -> PreparedCall:
        return prepare(Spec(self._formula._term, "sum", over, ranges=self._ranges), {})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, (..., M, N)."""
        return self._sum("j").shape

    @property
    def dtype(self) -> Any:
        """The dtype of its products."""
        call = self._sum("j")
        return call.framework.dtype_object(call.dtype)

    def __repr__(self) -> str:
        return f"LinearOperator({self._formula!r}, shape={self.shape})"

    @property
    def T(self) -> LinearOperator:  # noqa: N802
        """The transpose, an (..., N, M) operator."""
        ranges = self._ranges and self._ranges.T
        transposed = LinearOperator(self._formula.T, ranges=ranges, backend=self._backend, tolerance=self._tolerance)
        # The same arrays keep their positions.
        transposed._trees = self._trees
        return transposed

    def _product(self, weights: Term) -> Spec:
        term = terms.apply("mul", self._formula._term, weights)
        return Spec(term, "sum", "j", overrides=self._overrides, ranges=self._ranges)

    def __matmul__(self, b: ArrayLike) -> Any:
        """The product: (..., M, E) for b (..., N, E), and (..., M) for b (N,)."""
        variable = Variable(b, "j")
        spec = self._product(Term("array", (), variable, variable.dim, "float"))
        return complete(prepare(spec._replace(drop_last_axis=variable.source.ndim == 1), {}), self._trees)

    def _require_square(self, what: str) -> None:
        if (shape := self.shape)[-2] != shape[-1]:
            raise ValidationError(f"{what} needs a square matrix, but this one has shape {shape}.")

    def diagonal(self) -> Any:
        """The diagonal (..., N) of a square matrix, in time linear in N, or with ranges in the pairs kept."""
        self._require_square("diagonal")
        if self._ranges is not None:
            entries, where = Formula(terms.as_kind(self._formula._term, "float")), index("i") == index("j")
            return entries.sum("j", where=where, ranges=self._ranges, backend=self._backend)[..., 0]
        term = Term("diagonal", (terms.as_kind(self._formula._term, "float"),), None, 1, "float")
        return compute(Spec(term, "evaluate", overrides=self._overrides, drop_last_axis=True), {})

    def solve(self, b: ArrayLike, alpha: Any = 0.0, **cg: Any) -> Any:
        """Solve (K + alpha · I) x = b for x, which has the shape of b: (..., N, E) or (N,). See `kf.solve`."""
        return self._system(b, alpha, cg).solution()

    def _zeros(self, what: str) -> Zeros:
        self._require_square(what)
        return Zeros((self.shape[-1], 1))

    def _system(self, b: Any, alpha: Any, cg: dict[str, Any], overrides: Overrides = ()) -> System:
        self._require_square("A solve")
        spec = self._product(_unknown(b))._replace(overrides=self._overrides + overrides)
        return System(prepare(spec, {"b": b}, as_floats=["b"], beside=if_traced(alpha)), "b", alpha, with_callables(cg))


def _unknown(b: ArrayLike) -> Term:
    """It is named, so that it is an operand of its own even if the formula holds the same array."""
    return Term("name", (), ("b", "j"), Variable(b, "j", "b").dim, "float")


def if_traced(alpha: Any) -> list[Variable]:
    """A traced alpha makes the system JAX's, with NumPy's arrays as its constants."""
    return [Variable(alpha, "", "alpha")] if (framework_of(alpha) or NUMPY).is_traced(alpha) else []


def with_callables(cg: dict[str, Any]) -> dict[str, Any]:
    given = cg.get("preconditioner")
    return {**cg, "preconditioner": given.__matmul__} if isinstance(given, Formula | LinearOperator) else cg


def solve(
    formula: Formula,
    b: ArrayLike,
    alpha: Any = 0.0,
    *,
    ranges: Ranges | None = None,
    backend: str | None = None,
    **cg: Any,
) -> Any:
    """Solve (K + alpha · I) x = b for x, where K is a symmetric (..., N, N) formula of width 1. It is differentiable.

    b and x are (..., N, E) or (N,), and `alpha` is a number or (N,). `ranges` and `backend` are as in `LinearOperator`.
    `cg` takes `x0`, `rtol`, `max_iter`, `preconditioner` and `tolerance`, as in `conjugate_gradient`. A solve that
    fails raises `ConvergenceError`. Under `jit` or `vmap`, the columns that failed are NaN instead.

    >>> import numpy as np, kernfold as kf
    >>> x, b = np.linspace(0, 1, 50), np.ones(50)
    >>> kernel = kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(x)))
    >>> a = kf.solve(kernel, b, alpha=0.1)
    >>> np.allclose(kernel @ a + 0.1 * a, b)
    True
    """
    return LinearOperator(formula, ranges=ranges, backend=backend).solve(b, alpha, **cg)


def logdet(
    formula: Formula,
    alpha: Any = 0.0,
    *,
    probes: int = 32,
    seed: int = 0,
    ranges: Ranges | None = None,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
    **cg: Any,
) -> Any:
    """Estimate log det(K + alpha · I) by stochastic Lanczos quadrature, for an (..., N, N) formula of width 1.

    The result is (...), and its derivatives are estimates too. K + alpha · I must be symmetric and positive definite.
    Otherwise it raises `ConvergenceError`, or under `jit` or `vmap` gives NaN.

    Parameters
    ----------
    alpha : a number or (N,)
        What is added to the diagonal.
    probes, seed : int
        The number of random vectors, and their seed. The error falls as 1 / sqrt(probes), and N probes leave none.
    cg : keywords
        `rtol` (by default 10⁻⁴), `max_iter`, and `preconditioner`: "nystrom" (the default), `kf.nystrom(...)` or None.

    Examples
    --------
    >>> import numpy as np, kernfold as kf
    >>> x = np.linspace(0, 1, 500)
    >>> round(float(kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(x))).logdet(alpha=0.1)), 1)
    -1131.6
    """
    op = LinearOperator(formula, ranges=ranges)
    return op.logdet(alpha, probes=probes, seed=seed, backend=backend, config=config, **cg)


setattr(Formula, "solve", solve)  # noqa: B010
setattr(Formula, "logdet", logdet)  # noqa: B010


def nystrom(
    op: Any, rank: int, *, seed: int = 0, backend: str | None = None, config: Mapping[str, int] | None = None
) -> Nystrom:
    """Build a preconditioner once, to pass as `preconditioner=` to many solves and to `logdet`, with any `alpha`.

    `op` is a symmetric (..., N, N) formula or operator. The result holds min(rank, N) approximate `eigenvalues`, and
    their `eigenvectors` as rows. It is a constant and a pytree. If the matrix changes, it only helps less.

    >>> import numpy as np, kernfold as kf
    >>> x = np.linspace(0, 1, 500)
    >>> kernel = kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(x)))
    >>> preconditioner = kf.nystrom(kernel, 20)
    >>> kf.conjugate_gradient(kernel, np.sin(x), alpha=0.01, preconditioner=preconditioner).iterations
    1
    """
    op = LinearOperator(op) if isinstance(op, Formula) else op
    if not isinstance(op, MatrixFree):
        raise ValidationError(f"op is a {type(op).__name__}. Expected a formula or an operator.")
    rank, seed = whole_number("rank", rank, 1), whole_number("seed", seed, 0)
    return op._system(op._zeros("nystrom"), 0.0, {}, overrides_of(backend, config)).nystrom(rank, seed)


def conjugate_gradient(
    op: Any,
    b: ArrayLike,
    *,
    alpha: Any = 0.0,
    x0: ArrayLike | None = None,
    rtol: float = 1e-6,
    max_iter: int | None = None,
    preconditioner: Any = None,
    backend: str | None = None,
    tolerance: float | None = None,
) -> Solution:
    """Solve (op + alpha · I) x = b, and return a `Solution` even if it has not converged. For gradients, use `solve`.

    Parameters
    ----------
    op : Formula, LinearOperator or callable
        A symmetric matrix. A callable takes and returns an array of b's shape, and a formula runs on `backend`.
    b, x0, alpha : arrays
        The right-hand side and a first guess are (..., N, E) or (N,). `alpha` is a number or (N,).
    rtol, max_iter : float and int
        It stops at a residual of `rtol` times the norm of b, or after `max_iter` steps: by default max(10 N, 10,000).
    preconditioner : "nystrom", what `nystrom` returns, or as `op`, optional
        An approximate inverse.
    tolerance : float, optional
        The relative error that each product with a formula may have, as in `Formula.sum`. So may the residual.
    """
    cg = {"x0": x0, "rtol": rtol, "max_iter": max_iter, "preconditioner": preconditioner, "tolerance": tolerance}
    op = LinearOperator(op, backend=backend) if isinstance(op, Formula) else op
    if isinstance(op, LinearOperator):
        return op._system(b, alpha, cg).report()
    if not callable(op):
        raise ValidationError(f"op is a {type(op).__name__}. Expected a formula, a LinearOperator or a callable.")
    call = prepare(Spec(_unknown(b), "sum", "j"), {"b": b}, as_floats=["b"])
    return System(call, "b", alpha, with_callables(cg), function=op).report()
