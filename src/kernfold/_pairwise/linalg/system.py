"""The arguments of a solve, checked."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernfold._core.errors import ValidationError
from kernfold._core.options import overrides_of
from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.formula.tape import PreparedCall, Variable
from kernfold._pairwise.formula.terms import whole_number
from kernfold._pairwise.frameworks.base import NUMPY, Framework
from kernfold._pairwise.linalg.cg import Solution
from kernfold._pairwise.linalg.equation import (
    MAX_ITER,
    Equation,
    OpenMatVec,
    Settings,
    SumMatrix,
    approximate,
    default_max_iter,
)
from kernfold._pairwise.linalg.logdet import logdet
from kernfold._pairwise.linalg.nystrom import MIN_RANK, Nystrom, default_rank
from kernfold._pairwise.linalg.sketch import draw

OPTIONS = ("x0", "rtol", "max_iter", "preconditioner", "tolerance")
# Other libraries' options, and what to write here.
MISTAKEN = {
    **{name: "Write rtol=." for name in ("tol", "eps", "atol")},
    **{name: "Write max_iter=." for name in ("maxiter", "max_iters", "iterations")},
    **{name: "Write preconditioner=." for name in ("M", "precond")},
    "rank": 'Write preconditioner="nystrom", or preconditioner=kf.nystrom(op, rank).',
    "config": "Solve inside `with kf.options(config=...)`.",
}
# Probes that had gone into the preconditioner would bias the trace.
_SKETCHES, _PROBES = range(2)


class System:
    """Columns of float32 or float64, and their equation.

    The unknown is the variable `name` of `call`. The matrix is that call's sum, or else `function`. If the system is
    `coupled`, all the unknown's components make one column.
    """

    def __init__(
        self,
        call: PreparedCall,
        name: str,
        alpha: Any,
        options: Mapping[str, Any],
        *,
        function: Callable[[AnyArray], AnyArray] | None = None,
        coupled: bool = False,
    ) -> None:
        for unknown in [key for key in options if key not in OPTIONS][:1]:
            advice = MISTAKEN.get(unknown, f"Expected alpha, {', '.join(OPTIONS)}.")
            raise ValidationError(f"A solve has no option {unknown}=. {advice}")
        call = call._replace(overrides=call.overrides + overrides_of(None, None, options.get("tolerance")))
        self._framework: Framework = call.framework
        slot = [variable.name for variable in call.variables].index(name)
        framework, (operands, poison), self._dtype = call.framework, call.poisoned(), call.dtype
        if poison is not None:  # Every entry of a solution depends on every pair, so all of b becomes NaN.
            operands[slot] = poison.result(operands[slot], "")
        like = operands[slot]
        if like.shape[-2] == 0:
            raise ValidationError("b has no rows, so there is nothing to solve.")
        shape = (*call.shape[:-2], *like.shape[-2:])
        b = framework.namespace.broadcast_to(like, shape)
        self._b = b.reshape(*shape[:-2], shape[-2] * shape[-1], 1) if coupled else b
        self._shape = shape[:-1] if call.variables[slot].source.ndim == 1 else shape
        # A user's function takes arrays of this shape.
        self._given_shape = tuple(self._b.shape) if coupled else self._shape

        matrix: OpenMatVec
        if function is None:
            matrix = SumMatrix.of(call, [name], shape if coupled else None)
        else:
            # One product stands for whatever the function reads.
            operands = [self._on_columns(function, self._b)]
            matrix = lambda _, x: framework.detach(self._on_columns(function, x))  # noqa: E731
        *self._parameters, self._b = framework.aligned([*operands, self._alpha(alpha, shape[-2]), self._b])
        self._x0 = None if options.get("x0") is None else self._start(options["x0"], shape, coupled)
        limits = _tolerance(options.get("rtol", 1e-6)), self._most(options.get("max_iter"))
        self._equation = Equation(framework, matrix, None)
        preconditioner, arrays = self._preconditioner(options.get("preconditioner"))
        self._equation, self._settings = Equation(framework, matrix, preconditioner), Settings(*limits, arrays)

    def _like_b(self, name: str, value: Any) -> AnyArray:
        given, framework = Variable(value, "", name), self._framework
        if given.framework not in (NUMPY, framework):
            raise ValidationError(f"{name} and b belong to different frameworks. Convert them to one kind.")
        dtype = framework.dtype(self._b)
        array = np.array(given.source, dtype) if given.framework is NUMPY else given.source
        return framework.cast(framework.adopt(array, self._b), dtype)

    def _alpha(self, alpha: Any, points: int) -> AnyArray:
        array, length = self._like_b("alpha", alpha), self._b.shape[-2]
        if tuple(array.shape) in ((points,), (points, 1)) and points != length:
            array = self._framework.namespace.broadcast_to(array.reshape(-1, 1), (points, length // points))
        elif tuple(array.shape) not in ((), (1,), (1, 1), (length,), (length, 1)):
            raise ValidationError(f"alpha has shape {tuple(array.shape)}. Expected a number, or ({points},).")
        return array.reshape(-1, 1)

    def _start(self, x0: Any, shape: tuple[int, ...], coupled: bool) -> AnyArray:
        array = self._like_b("x0", x0)
        found = (*array.shape, 1) if coupled and array.ndim == 1 else tuple(array.shape)
        if found != (expected := shape if coupled else self._shape):
            raise ValidationError(f"x0 has shape {tuple(array.shape)}. Expected {expected}.")
        return self._framework.aligned([array.reshape(self._b.shape), self._b])[0]

    def _most(self, max_iter: Any) -> int:
        if max_iter is None:
            return default_max_iter(self._b)
        return min(whole_number("max_iter", max_iter, 0), MAX_ITER)

    def _preconditioner(self, given: Any) -> tuple[OpenMatVec | None, Sequence[AnyArray]]:
        if given is None:
            return None, ()
        if isinstance(given, Nystrom):
            return None, self._fitted(given)
        if isinstance(given, str) and given.lower() == "nystrom":
            is_cheap = isinstance(matrix := self._equation.matrix, SumMatrix) and matrix.can_regroup
            return None, self.nystrom(default_rank(self._b.shape[-2]) if is_cheap else MIN_RANK, 0)
        if not callable(given):
            shown = repr(given) if isinstance(given, str) else f"a {type(given).__name__}"
            raise ValidationError(
                f'preconditioner is {shown}. Expected None, "nystrom", kf.nystrom(...), an operator or a callable.'
            )
        return self._framework.opened(lambda x: self._framework.detach(self._on_columns(given, x)), self._b)

    def _fitted(self, given: Nystrom) -> Nystrom:
        *own_batch, _, own_length = given.eigenvectors.shape
        *batch, length, _ = self._b.shape
        fits = all(own in (1, size) for own, size in zip(own_batch[::-1], batch[::-1], strict=False))
        if own_length != length or len(own_batch) > len(batch) or not fits:
            raise ValidationError(
                f"The preconditioner was built for shape {(*own_batch, own_length, own_length)}, and this system has "
                f"{(*batch, length, length)}. Build it from a matrix of that shape."
            )
        return Nystrom(*(self._framework.detach(self._like_b("The preconditioner", each)) for each in given))

    def _on_columns(self, function: Callable[[AnyArray], AnyArray], x: AnyArray) -> AnyArray:
        """A user's function, which expects arrays of the shape that b had."""
        if x.shape[-1] != self._b.shape[-1]:  # a sketch
            xp = self._framework.namespace
            copies = (xp.broadcast_to(x[..., at : at + 1], self._b.shape) for at in range(x.shape[-1]))
            return xp.stack([self._on_columns(function, copy)[..., 0] for copy in copies], -1)
        result = function(x.reshape(self._given_shape))
        if (found := tuple(getattr(result, "shape", ()))) != self._given_shape:
            raise ValidationError(f"A callable turned shape {self._given_shape} into {found}. Expected the same.")
        return self._like_b("A callable's result", result).reshape(x.shape)

    def _restored(self, x: AnyArray) -> AnyArray:
        return self._framework.cast(x.reshape(self._shape), self._dtype)

    def solution(self) -> AnyArray:
        """Solve for x, with derivatives by the implicit function theorem."""
        x0 = None if self._x0 is None else self._framework.detach(self._x0)
        return self._restored(self._framework.solve(self._equation, self._parameters, self._b, x0, self._settings))

    def nystrom(self, rank: int, seed: int) -> Nystrom:
        framework = self._framework
        sketch = draw(framework, self._b, rank, seed, _SKETCHES)
        *operands, _, like = map(framework.detach, [*self._parameters, self._b])
        run = framework.compiled(approximate) if self._equation.is_reusable else approximate
        with np.errstate(all="ignore"):
            return run(self._equation, operands, like, sketch)

    def logdet(self, probes: int, seed: int) -> AnyArray:
        if self._equation.preconditioner is not None:
            raise ValidationError(
                "logdet must know its preconditioner's determinant, so it takes no operator or callable. "
                'Expected "nystrom", kf.nystrom(...) or None.'
            )
        framework, like = self._framework, self._framework.detach(self._b)
        sketch = draw(framework, like, probes, seed, _PROBES)
        return framework.cast(logdet(self._equation, self._parameters, like, sketch, self._settings), self._dtype)

    def report(self) -> Solution:
        """x need not satisfy the equation, so it has no derivative."""
        framework, arrays = self._framework, [*self._parameters, self._b]
        *parameters, b = map(framework.detach, arrays)
        x0 = None if self._x0 is None else framework.detach(self._x0)
        x, iterations, residual, converged = self._equation.iterate(parameters, b, x0, self._settings)
        x = framework.without_derivative(
            x,
            arrays if self._x0 is None else [*arrays, self._x0],
            "conjugate_gradient has no derivative. Use kf.solve, which has. To treat x as a constant, give "
            "conjugate_gradient arrays that are detached, or have gone through stop_gradient.",
        )
        if len(self._shape) < len(self._b.shape):
            residual, converged = residual[..., 0], converged[..., 0]
        return Solution(self._restored(x), iterations, residual, converged)


def _tolerance(rtol: Any) -> float:
    if not isinstance(rtol, numbers.Real) or not 0 <= float(rtol) < 1:
        raise ValidationError(f"rtol is {rtol!r}. Expected a number from 0 up to 1.")
    return float(rtol)
