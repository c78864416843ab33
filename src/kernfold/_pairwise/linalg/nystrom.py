"""The randomized Nyström preconditioner for K + alpha · I.

    Y = K Ω,   K ≈ Y (Ωᵀ Y)⁻¹ Yᵀ = U Λ Uᵀ,   P⁻¹ = (min Λ + alpha) U (Λ + alpha)⁻¹ Uᵀ + I - U Uᵀ

Ω is a sparse sign sketch. P⁻¹ brings the eigenvalues that it finds down to the least of them.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.frameworks.base import Framework
from kernfold._pairwise.linalg.sketch import Sketch

MIN_RANK = 64
_MAX_RANK, _MAX_ENTRIES = 1024, 2**27


class Nystrom(NamedTuple):
    """What `nystrom` returns: approximate `eigenvalues` (..., rank) and unit `eigenvectors` (..., rank, N), as rows."""

    eigenvalues: Any
    eigenvectors: Any


def default_rank(length: int) -> int:
    """Factorizing takes N · rank² operations, which at this rank is the work of a few products."""
    return max(MIN_RANK, min(math.isqrt(16 * length) // 32 * 32, _MAX_RANK, _MAX_ENTRIES // length))


def factorize(framework: Framework, sketch: Sketch, image: AnyArray) -> Nystrom:
    """`image` is (K Ω)ᵀ. The only factorizations are of rank × rank matrices."""
    xp, times, eps = framework.namespace, framework.matmul, float(np.finfo(framework.dtype(image)).eps)
    # NaN would make the factorizations raise. The iteration meets it again, and reports it.
    image = xp.nan_to_num(framework.gathered(image), nan=0.0, posinf=0.0, neginf=0.0)
    scale = xp.amax(abs(image), axis=(-2, -1))[..., None]
    image = image / xp.where(scale == 0, 1, scale)[..., None]
    values, vectors = xp.linalg.eigh(sketch.reduced(framework, image))
    # A negative eigenvalue shows how large those are that only rounding, or an indefinite K, has made.
    shift = xp.maximum(4 * eps * values[..., -1:].clip(1, None), -2 * values[..., :1])
    root = times((vectors / (values + shift)[..., None, :] ** 0.5).swapaxes(-1, -2), image)
    squares, rows = _decomposed(framework, root)
    return Nystrom(squares * scale, rows)


def _decomposed(framework: Framework, root: AnyArray) -> Nystrom:
    """The eigenpairs of rootᵀ root."""
    xp, times = framework.namespace, framework.matmul
    gram = xp.nan_to_num(times(root, root.swapaxes(-1, -2)), posinf=0.0, neginf=0.0)
    rows = times(xp.linalg.eigh(gram)[1].swapaxes(-1, -2), root)
    squares = (rows * rows).sum(axis=-1)
    return Nystrom(squares, rows / xp.where(squares == 0, 1, squares)[..., None] ** 0.5)


class InverseRoot:
    """S, where S Sᵀ is P⁻¹. With an alpha for each row, S first scales the rows so that all have the same."""

    def __init__(self, framework: Framework, nystrom: Nystrom, alpha: AnyArray) -> None:
        xp, (values, rows), self._framework = framework.namespace, nystrom, framework
        ridge = self._floored(abs(framework.gathered(alpha)), values)
        self._scales = xp.ones_like(ridge)
        if ridge.shape[-2] > 1:
            # The least eigenvalue stands for what the approximation lacks.
            least = xp.amin(values, axis=-1, keepdims=True)[..., None]
            mean = (ridge + least).mean(axis=-2, keepdims=True)
            self._scales = (mean / (ridge + least)) ** 0.5
            root = ((values[..., None] - least) / mean) ** 0.5 * rows * self._scales.swapaxes(-1, -2)
            values, rows = _decomposed(framework, root)
            ridge = self._floored(xp.ones_like(mean), values)
        shifted = values[..., None] + ridge
        self._rows, self._factors = rows, (xp.amin(shifted, axis=-2, keepdims=True) / shifted) ** 0.5

    def _floored(self, ridge: AnyArray, values: AnyArray) -> AnyArray:
        """The eigenvectors are not orthogonal for eigenvalues that are lost in the rounding of the greatest."""
        xp, limits = self._framework.namespace, np.finfo(self._framework.dtype(values))
        noise = 16 * float(limits.eps) * xp.amax(values, axis=-1, keepdims=True)[..., None]
        return xp.maximum(ridge, noise.clip(float(limits.tiny), None))

    def _damped(self, x: AnyArray) -> AnyArray:
        times, whole = self._framework.matmul, self._framework.gathered(x)
        return x + times(self._rows.swapaxes(-1, -2), (self._factors - 1) * times(self._rows, whole))

    def __call__(self, x: AnyArray) -> AnyArray:
        return self._scales * self._damped(x)

    def transposed(self, x: AnyArray) -> AnyArray:
        return self._damped(self._scales * x)

    def twice(self, x: AnyArray) -> AnyArray:
        """P⁻¹ x. As a square it stays positive, however it is rounded."""
        return self(self.transposed(x))

    def logdet(self) -> AnyArray:
        log = self._framework.namespace.log
        return log(self._factors).sum(axis=(-2, -1)) + log(self._scales).sum(axis=(-2, -1))
