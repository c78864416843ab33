"""log det A by stochastic Lanczos quadrature, for a positive definite A. With the preconditioner's root S, M = Sᵀ A S:

    log det A ≈ Σ z · log(M) z - 2 log det S,      d log det A ≈ Σ (S z) · dA (S M⁻¹ z),      over the probes z

Conjugate gradients on M x = z give both. As log λ = ∫ 1 / (1 + t) - 1 / (λ + t) dt, the quadrature needs only
z · (M + t)⁻¹ z at some shifts t, which follows from the iteration's two coefficients. So no Lanczos matrix is stored or
factorized, and the number of steps need not be known.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.linalg import cg
from kernfold._pairwise.linalg.columns import dot, norm
from kernfold._pairwise.linalg.equation import Equation, Settings
from kernfold._pairwise.linalg.sketch import Sketch

# A negative eigenvalue leaves its share of the probes, about 1 / sqrt(N), in the residual. This shows it up to N = 10⁷.
RTOL = 1e-4
# The products' rounding may leave so much of a probe. Being random, it biases a row by half its square.
_WORST_RESIDUAL = 0.1


class _Quadrature(NamedTuple):
    """For each shift t and probe z, (..., shifts, probes)."""

    total: AnyArray  # z · (M + t)⁻¹ z so far
    rho: AnyArray  # the squared residual of the shifted system
    excess: AnyArray  # by which its pivot exceeds that of M


def logdet(
    equation: Equation, parameters: Sequence[AnyArray], like: AnyArray, probes: Sketch, settings: Settings
) -> AnyArray:
    """The estimate (...), or `ConvergenceError`. Where nothing can be raised, the entries that failed are NaN."""
    framework, xp = equation.framework, equation.framework.namespace
    fixed = list(map(framework.detach, parameters))
    with np.errstate(all="ignore"):
        value, left, found = framework.compiled(_estimate)(equation, fixed, like, probes, settings)
    if framework.has_failed(found.converged):
        raise settings.failure("The log-determinant", found, "positive definite", framework.dtype(like))
    is_right = found.converged.all(axis=-1)
    value, right = xp.where(is_right, value, np.nan), xp.where(is_right[..., None, None], found.x, np.nan)
    return framework.with_derivative(functools.partial(_trace, equation), value, parameters, (left, right, settings))


def _estimate(
    equation: Equation, parameters: Sequence[AnyArray], like: AnyArray, probes: Sketch, settings: Settings
) -> tuple[AnyArray, AnyArray, cg.Solution]:
    """The value, S z, and S M⁻¹ z as a solution."""
    framework, xp, dtype = equation.framework, equation.framework.namespace, equation.framework.dtype(like)
    root = equation.inverse_root(parameters, settings)
    split, back = (root, root.transposed) if root else (lambda x: x, lambda x: x)
    equation, parameters = equation.with_trees(parameters)
    # With a matrix of about 1, nothing overflows, and the same shifts serve for any.
    unit = cg.matrix_norm(framework, lambda x: back(equation.product(parameters, split(x))), like) ** 0.5

    def product(x: AnyArray) -> AnyArray:
        return framework.gathered(back(equation.product(parameters, split(x / unit))) / unit, x.ndim - 2)

    # In log t, the trapezoidal rule's error is about exp(-2 π² / spacing).
    digits = -math.log(np.finfo(dtype).eps)
    spacing = 16 / digits
    shifts = framework.adopt(np.exp(np.arange(-2 * digits, digits + 4, spacing))[:, None].astype(dtype), like)

    def follow(last: _Quadrature, step: AnyArray, ratio: AnyArray) -> _Quadrature:
        shrink = 1 / (1 + step * last.excess)
        total = last.total + last.rho * step * shrink
        return _Quadrature(total, last.rho * ratio * shrink**2, shifts + ratio * last.excess * shrink)

    z = probes.dense(framework, like)
    squares = dot(z, z)
    zeros = 0 * squares * shifts
    found, end = cg.conjugate_gradients(
        framework,
        product,
        z,
        None,
        settings.rtol**2 * squares,
        settings.max_iter,
        follow=follow,
        record=_Quadrature(zeros, zeros + squares, zeros + shifts),
    )
    value = spacing * (shifts * (squares / (shifts + 1) - end.total)).sum(axis=(-2, -1))
    value = value + 2 * like.shape[-2] * xp.log(unit[..., 0, 0]) - (2 * root.logdet() if root else 0)
    residual = norm(z - product(found.x)) / squares**0.5
    converged = found.reached_tolerance & (residual <= settings.rtol + _WORST_RESIDUAL)
    solution = cg.Solution(split(found.x / unit), found.iterations, residual[..., 0, :], converged[..., 0, :])
    return value, split(z / unit), solution


def _trace(
    equation: Equation, moved: Sequence[AnyArray], parameters: Sequence[AnyArray], value: AnyArray, known: Any
) -> AnyArray:
    left, right, settings = known
    right = equation.framework.with_derivative(functools.partial(_solution, equation), right, parameters, settings)
    return (left * equation.product(moved, right)).sum(axis=(-2, -1))


def _solution(
    equation: Equation, moved: Sequence[AnyArray], parameters: Sequence[AnyArray], x: AnyArray, settings: Settings
) -> AnyArray:
    """How x changes while A x stays the same. Only second derivatives need it."""
    change = equation.product(parameters, x) - equation.product(moved, x)
    return equation.framework.solve(equation, parameters, change, None, settings)
