"""MINRES, which minimizes |b - A x| over the Krylov space of a symmetric matrix that need not be definite.

    beta[k + 1] v[k + 1] = A v[k] - alpha[k] v[k] - beta[k] v[k - 1],   alpha[k] = v[k] · A v[k]     (Lanczos)

Givens rotations keep the QR factorization of that tridiagonal matrix, so x follows by a three-term recurrence.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.frameworks.base import Framework
from kernfold._pairwise.linalg.columns import Estimate, MatVec, dot, norm


class _Step(NamedTuple):
    """A Lanczos vector, the direction in which x moves for it, and the Givens rotation of its column."""

    vector: AnyArray
    direction: AnyArray
    cos: AnyArray
    sin: AnyArray


class _State(NamedTuple):
    iterations: int
    x: AnyArray
    before: _Step
    last: _Step
    vector: AnyArray
    beta: AnyArray  # the tridiagonal matrix's entry between `vector` and the one before
    residual: AnyArray  # the residual's norm, with a sign
    inverse_norm: AnyArray
    running: AnyArray


def minres(
    framework: Framework, product: MatVec, b: AnyArray, tolerance: AnyArray, iterations: int, max_iter: int
) -> Estimate:
    """Solve from x = 0, counting on from `iterations`. The matrix's norm must be about 1."""
    xp, eps = framework.namespace, float(np.finfo(framework.dtype(b)).eps)
    length = norm(b)

    def step(state: _State) -> _State:
        before, last, vector, beta = state.before, state.last, state.vector, state.beta
        image = product(vector) - beta * last.vector
        diagonal = dot(vector, image)
        image = image - diagonal * vector
        below = norm(image)

        # The two earlier rotations act on the new column, and a new one clears what is below its diagonal.
        far = before.sin * beta
        near = last.cos * before.cos * beta + last.sin * diagonal
        pivot = last.cos * diagonal - last.sin * before.cos * beta
        # A residual that the matrix turns into 0 can get no shorter.
        running = state.running & (xp.hypot(pivot, last.cos * below) > eps)
        radius = xp.where(running, xp.hypot(pivot, below), 1)
        direction = xp.where(running, (vector - near * last.direction - far * before.direction) / radius, 0)
        new = _Step(vector, direction, xp.where(running, pivot / radius, 0), xp.where(running, below / radius, 1))

        x, residual = state.x + new.cos * state.residual * direction, -new.sin * state.residual
        # Once rounding x alone misses b by its whole length, the matrix is singular in this dtype.
        running = running & (abs(residual) > tolerance) & (eps * norm(x) < length)
        following = xp.where(running, image / xp.where(running, below, 1), 0)
        # The matrix turns each direction into a unit vector.
        inverse_norm = xp.maximum(state.inverse_norm, norm(direction))
        beta = xp.where(running, below, 0)
        return _State(state.iterations + 1, x, last, new, following, beta, residual, inverse_norm, running)

    zeros, zero, running = xp.zeros_like(b), xp.zeros_like(length), length > tolerance
    nothing = _Step(zeros, zeros, zero + 1, zero)
    first = xp.where(running, b / xp.where(running, length, 1), 0)
    start = _State(iterations, zeros, nothing, nothing, first, zero, length, zero, running)
    end = framework.while_loop(lambda state: state.running.any() & (state.iterations < max_iter), step, start)
    return Estimate(end.x, end.iterations, abs(end.residual) <= tolerance, end.inverse_norm)
