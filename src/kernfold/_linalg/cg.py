"""Conjugate gradients, written once for every framework. Vectors are the columns of (..., N, E) arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kernfold._frameworks.base import Framework
from kernfold._runtime.arrays import Array

Product = Callable[[Array], Array]

# A solution whose true residual is above this has failed, even if rounding explains it.
_WORST_RESIDUAL = 1e-2
_NYSTROM_RANK = 64


class Solution(NamedTuple):
    """What `conjugate_gradient` found.

    For each right-hand side, `residual` is |b - A x| / |b| from one more product, and `converged` says whether that is
    small enough.
    """

    x: Any
    iterations: Any
    residual: Any
    converged: Any


class _State(NamedTuple):
    iterations: Array
    x: Array
    residual: Array
    direction: Array
    alignment: Array  # residual · preconditioned residual
    running: Array


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum(axis=-2, keepdims=True)


def iterate(
    framework: Framework,
    product: Product,
    b: Array,
    x0: Array | None,
    rtol: float,
    max_iter: int,
    precondition: Product,
) -> Solution:
    """Solve each column on its own. One that meets NaN, or a direction without positive curvature, stops."""
    xp = framework.namespace
    # With columns of length about 1, no square overflows or underflows.
    scale = xp.amax(abs(b), axis=-2, keepdims=True)
    scale = xp.where(scale == 0, 1, scale)
    b = b / scale
    size = _dot(b, b)
    goal = rtol**2 * size

    def step(state: _State) -> _State:
        image = product(state.direction)
        curvature = _dot(state.direction, image)
        running = state.running & (curvature > 0) & (state.alignment > 0)
        length = state.alignment / xp.where(running, curvature, 1)
        residual = xp.where(running, state.residual - length * image, state.residual)
        smoothed = precondition(residual)
        alignment = _dot(residual, smoothed)
        return _State(
            state.iterations + 1,
            xp.where(running, state.x + length * state.direction, state.x),
            residual,
            xp.where(running, smoothed + alignment / xp.where(running, state.alignment, 1) * state.direction, 0),
            alignment,
            running & (_dot(residual, residual) > goal),
        )

    x = xp.zeros_like(b) if x0 is None else xp.where(size == 0, 0, x0 / scale)
    residual = b if x0 is None else b - product(x)
    direction = precondition(residual)
    start = _State(0, x, residual, direction, _dot(residual, direction), _dot(residual, residual) > goal)
    end = framework.while_loop(lambda state: state.running.any() & (state.iterations < max_iter), step, start)

    # The recurrence drifts from the true residual, by rounding or because the matrix is not symmetric.
    missed = b - product(end.x)
    error, length = _dot(missed, missed) ** 0.5, size**0.5
    # Rounding alone leaves about eps |A| |x|. Two steps of the power method estimate |A|.
    probe = missed
    for _ in range(2):
        probe = product(probe / _dot(probe, probe) ** 0.5)
    magnitude = _dot(probe, probe) ** 0.5 * _dot(end.x, end.x) ** 0.5
    rounding = 16 * float(np.finfo(framework.dtype(b)).eps) * (magnitude + length)
    explained = (_dot(end.residual, end.residual) <= goal) & (error <= rtol * length + rounding)
    converged = (error <= rtol * length) | (explained & (error <= _WORST_RESIDUAL * length))
    relative = error / xp.where(length == 0, 1, length)
    return Solution(end.x * scale, end.iterations, relative[..., 0, :], converged[..., 0, :])


def nystrom(framework: Framework, product: Product, alpha: Array, like: Array) -> Product:
    """An approximate inverse of K + alpha, from K's product with one random sketch.

    It brings the eigenvalues that the sketch finds down to the least of them, and leaves the rest alone.
    """
    xp, dtype, length = framework.namespace, framework.dtype(like), like.shape[-2]
    sketch = np.linalg.qr(np.random.default_rng(0).standard_normal((length, min(length, _NYSTROM_RANK)))).Q
    sketch = xp.broadcast_to(framework.adopt(sketch.astype(dtype), like), (*like.shape[:-1], sketch.shape[1]))
    image = product(sketch)
    # NaN would make the factorizations raise. The iteration meets it again, and reports it.
    image = xp.where(xp.isfinite(image), image, 0)
    # The shift keeps the small matrix invertible, which rounding alone would not.
    noise = math.sqrt(length) * float(np.finfo(dtype).eps)
    shift = noise * _dot(image, image).sum(axis=-1, keepdims=True) ** 0.5 + float(np.finfo(dtype).tiny)
    image = image + shift * sketch
    times = framework.matmul
    values, vectors = xp.linalg.eigh(times(sketch.swapaxes(-1, -2), image))
    root = times(image, vectors / xp.maximum(values[..., None, :], shift / 2) ** 0.5)
    basis, singular, _ = xp.linalg.svd(root, full_matrices=False)
    shifted = singular[..., None] ** 2 + abs(alpha).mean(axis=-2, keepdims=True)
    # Below this the subtraction cancels, and the preconditioner is no longer positive.
    damping = (shifted[..., -1:, :] / shifted).clip(noise * 16, 1) - 1
    return lambda residual: residual + times(basis, damping * times(basis.swapaxes(-1, -2), residual))
