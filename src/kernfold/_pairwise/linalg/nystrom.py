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
    rows = times(xp.linalg.eigh(times(root, root.swapaxes(-1, -2)))[1].swapaxes(-1, -2), root)
    squares = (rows * rows).sum(axis=-1)
    return Nystrom(squares * scale, rows / xp.where(squares == 0, 1, squares)[..., None] ** 0.5)


class InverseRoot:
    """S, the square root of P⁻¹."""

    def __init__(self, framework: Framework, nystrom: Nystrom, alpha: AnyArray) -> None:
        xp, values = framework.namespace, nystrom.eigenvalues[..., None]
        limits = np.finfo(framework.dtype(values))
        # The eigenvectors are not orthogonal for eigenvalues that are lost in the rounding of the greatest.
        noise = (16 * float(limits.eps) * xp.amax(values, axis=-2, keepdims=True)).clip(float(limits.tiny), None)
        shifted = values + xp.maximum(abs(framework.gathered(alpha)).mean(), noise)
        self._factors = (xp.amin(shifted, axis=-2, keepdims=True) / shifted) ** 0.5
        self._framework, self._rows = framework, nystrom.eigenvectors

    def __call__(self, x: AnyArray) -> AnyArray:
        times, whole = self._framework.matmul, self._framework.gathered(x)
        return x + times(self._rows.swapaxes(-1, -2), (self._factors - 1) * times(self._rows, whole))

    def twice(self, x: AnyArray) -> AnyArray:
        """P⁻¹ x. As a square it stays positive, however it is rounded."""
        return self(self(x))

    def logdet(self) -> AnyArray:
        return self._framework.namespace.log(self._factors).sum(axis=(-2, -1))
