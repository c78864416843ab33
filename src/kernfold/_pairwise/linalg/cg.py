"""Preconditioned conjugate gradients (CG) for A x = b, with MINRES and iterative refinement where CG fails.

    z = M⁻¹ r,   rho = r · z,   p ← z + (rho / previous rho) p,   step = rho / (p · A p),   x += step p,   r -= step A p

The recurrence's r drifts from b - A x, so one more product checks each solution. It is the same for every framework.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.frameworks.base import Framework, Solved
from kernfold._pairwise.linalg.columns import Estimate, MatVec, dot, norm, scale_of
from kernfold._pairwise.linalg.minres import minres

# Even if rounding explains its residual, a solution has failed if that, or the estimate of x's error, is above these.
_WORST_RESIDUAL, _WORST_ERROR = 0.01, 0.05
# The power method starts from this vector, repeated to any length.
_START = np.random.default_rng(0).uniform(-0.5, 1, (1021, 1))


class Solution(NamedTuple):
    """What `conjugate_gradient` found: `x`, in the shape of b, after so many `iterations`.

    For each right-hand side, `residual` is the true |b - A x| / |b|, and `converged` says whether it is small enough.
    """

    x: Any
    iterations: Any
    residual: Any
    converged: Any


class _State(NamedTuple):
    iterations: int
    x: AnyArray
    residual: AnyArray
    direction: AnyArray
    rho: AnyArray  # residual · preconditioned residual
    inverse_norm: AnyArray
    running: AnyArray
    record: Any


class _Refinement(NamedTuple):
    iterations: int
    x: AnyArray
    residual: AnyArray  # b - A x, from a product
    to_beat: AnyArray  # The next round is the last, unless its residual is below this.
    inverse_norm: AnyArray
    converged: AnyArray
    refining: AnyArray


def iterate(
    framework: Framework,
    product: MatVec,
    b: AnyArray,
    x0: AnyArray | Solved | None,
    rtol: float,
    max_iter: int,
    precondition: MatVec | None,
    slack: float = 0.0,
) -> Solution:
    """Solve each column on its own. A product may have the relative error `slack`, besides that of rounding."""
    xp, eps = framework.namespace, float(np.finfo(framework.dtype(b)).eps)
    # With b and the matrix both of about 1, nothing overflows or underflows.
    scale, root = scale_of(xp, b), matrix_norm(framework, product, b) ** 0.5
    b, unit = b / scale, scale / root
    length = norm(b)
    tolerance = rtol * length

    def scaled(x: AnyArray) -> AnyArray:
        return product(x / root) / root

    def check(found: Estimate) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray]:
        """Return the true residual, its norm, whether rounding explains it, and whether x has converged."""
        residual = b - scaled(found.x)
        error, size = norm(residual), norm(found.x)
        # Rounding alone leaves about eps |A| |x|.
        explained = found.reached_tolerance & (error <= tolerance + slack * length + 16 * eps * (size + length))
        harmless = (error <= _WORST_RESIDUAL * length) & (error * found.inverse_norm <= _WORST_ERROR * size)
        return residual, error, explained, (error <= tolerance) | (explained & harmless)

    def refine(last: _Refinement) -> _Refinement:
        """MINRES loses more to rounding than a matrix's condition explains, so it restarts from the true residual."""
        change = minres(
            framework, scaled, xp.where(last.refining, last.residual, 0), tolerance / 2, last.iterations, max_iter
        )
        x, inverse_norm = last.x + change.x, xp.maximum(last.inverse_norm, change.inverse_norm)
        residual, error, _, converged = check(change._replace(x=x, inverse_norm=inverse_norm))
        taken = last.refining & (converged | ~last.converged)
        new = (x, residual, error / 2, inverse_norm, converged)
        kept = [xp.where(taken, *both) for both in zip(new, last[1:-1], strict=True)]
        refining = taken & change.reached_tolerance & (error > tolerance) & (error < last.to_beat)
        return _Refinement._make([change.iterations, *kept, refining])

    def reused(earlier: Solved) -> tuple[AnyArray, AnyArray]:
        """In the gradient of b · A⁻¹ b, the right side is a multiple of an earlier one. If A is symmetric, so is x."""
        size = scale_of(xp, earlier.b)
        share = dot(b, earlier.b / size) / dot(earlier.b / size, earlier.b / size)
        x, is_multiple = earlier.x * root / size * root * share, norm(b - earlier.b / size * share) <= tolerance
        guess = Estimate(x, 0, is_multiple, 0 * length)
        return x, framework.cond(is_multiple.any(), lambda: is_multiple & check(guess)[3], lambda: length < 0)

    limits = tolerance**2, max_iter, precondition
    if isinstance(x0, Solved):
        x, is_known = reused(x0)
        first, _ = conjugate_gradients(framework, scaled, xp.where(is_known, 0, b), None, *limits)
        first = first._replace(x=xp.where(is_known, x, first.x))
    else:
        start = None if x0 is None else xp.where(length == 0, 0, x0 / unit * root)
        first, _ = conjugate_gradients(framework, scaled, b, start, *limits)
    residual, error, explained, converged = check(first)
    refining = ~(converged | explained) & (error < np.inf) & (first.iterations < max_iter)
    # Without positive curvature, conjugate gradients may have ended further off than 0 is.
    diverged = refining & (error > length)
    x, residual = xp.where(diverged, 0, first.x), xp.where(diverged, b, residual)
    attempt = _Refinement(first.iterations, x, residual, length + np.inf, first.inverse_norm, converged, refining)
    found = framework.while_loop(lambda last: last.refining.any() & (last.iterations < max_iter), refine, attempt)
    x, relative = found.x / root * unit, norm(found.residual) / xp.where(length == 0, 1, length)
    return Solution(x, found.iterations, relative[..., 0, :], found.converged[..., 0, :])


def matrix_norm(framework: Framework, product: MatVec, like: AnyArray) -> AnyArray:
    """Estimate |A| by two steps of the power method. The result is positive and finite, whatever the matrix."""
    xp, dtype, length = framework.namespace, framework.dtype(like), like.shape[-2]
    vector = xp.tile(framework.adopt(_START[:length].astype(dtype), like), (-(-length // len(_START)), 1))
    vector = xp.zeros_like(like) + vector[:length]
    for _ in range(2):
        vector = product(vector / norm(vector))
        scale = scale_of(xp, vector)
        vector = vector / scale
    estimate, most = norm(vector) * scale, float(np.finfo(dtype).max)
    return xp.where(estimate == 0, 1, xp.where(estimate < most, estimate, most))


def conjugate_gradients(
    framework: Framework,
    product: MatVec,
    b: AnyArray,
    x0: AnyArray | None,
    tolerance_squared: AnyArray,
    max_iter: int,
    precondition: MatVec | None = None,
    follow: Callable[[Any, AnyArray, AnyArray], Any] = lambda record, step, ratio: record,
    record: Any = (),
) -> tuple[Estimate, Any]:
    """A column stops when it meets NaN, or a direction without positive curvature.

    `follow` updates `record` from each step and rho / previous rho, which are 0 once a column has stopped.
    """
    xp = framework.namespace

    def step(state: _State) -> _State:
        image = product(state.direction)
        curvature = dot(state.direction, image)
        running = state.running & (curvature > 0)
        curvature = xp.where(running, curvature, np.inf)
        length = state.rho / curvature
        residual = state.residual - length * image
        size = rho = dot(residual, residual)
        z, running = residual, running & (size > tolerance_squared)
        if precondition is not None:
            z = precondition(residual) / gain
            rho = dot(residual, z)
            running = running & (rho > 0)
        ratio = rho / xp.where(running, state.rho, np.inf)
        return _State(
            state.iterations + 1,
            state.x + length * state.direction,
            residual,
            z + ratio * state.direction,
            rho,
            xp.maximum(state.inverse_norm, dot(state.direction, state.direction) / curvature),
            running,
            follow(state.record, length, ratio),
        )

    x, residual = (xp.zeros_like(b), b) if x0 is None else (x0, b - product(x0))
    direction, size = residual, dot(residual, residual)
    if precondition is not None:
        direction = precondition(residual)
        gain = scale_of(xp, direction) / scale_of(xp, residual)
        direction = direction / gain
    rho = dot(residual, direction)
    running = (size > tolerance_squared) & (rho > 0)
    start = _State(0, x, residual, direction, rho, xp.zeros_like(size), running, record)
    end = framework.while_loop(lambda state: state.running.any() & (state.iterations < max_iter), step, start)
    reached = dot(end.residual, end.residual) <= tolerance_squared
    return Estimate(end.x, end.iterations, reached, end.inverse_norm), end.record
