"""The randomized Nyström preconditioner for K + alpha · I.

    Y = K Ω,   K ≈ Y (Ωᵀ Y)⁻¹ Yᵀ = U Λ Uᵀ,   P⁻¹ = (min Λ + alpha) U (Λ + alpha)⁻¹ Uᵀ + I - U Uᵀ

Ω is a random orthonormal sketch. P⁻¹ brings the eigenvalues that it finds down to the least of them.
"""

from __future__ import annotations

import math

import numpy as np

from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.frameworks.base import Framework
from kernfold._pairwise.linalg.columns import MatVec, dot, scale_of

RANK = 64


def nystrom(framework: Framework, product: MatVec, alpha: AnyArray, like: AnyArray) -> MatVec:
    xp, dtype, length = framework.namespace, framework.dtype(like), like.shape[-2]
    sketch = np.linalg.qr(np.random.default_rng(0).standard_normal((length, min(length, RANK)))).Q
    sketch = xp.broadcast_to(framework.adopt(sketch.astype(dtype), like), (*like.shape[:-1], sketch.shape[1]))
    image = framework.gathered(product(sketch))
    # NaN would make the factorizations raise. The iteration meets it again, and reports it.
    image = xp.where(xp.isfinite(image), image, 0)
    scale = xp.amax(scale_of(xp, image), axis=-1, keepdims=True)
    image = image / scale
    # The shift keeps the small matrix invertible, which rounding alone would not.
    noise = math.sqrt(length) * float(np.finfo(dtype).eps)
    shift = noise * (dot(image, image).sum(axis=-1, keepdims=True) ** 0.5).clip(1, None)
    image = image + shift * sketch
    times = framework.matmul
    values, vectors = xp.linalg.eigh(times(sketch.swapaxes(-1, -2), image))
    root = times(image, vectors / xp.maximum(values[..., None, :], shift / 2) ** 0.5)
    basis, singular, _ = xp.linalg.svd(root, full_matrices=False)
    ridge = abs(framework.gathered(alpha)).mean(axis=-2, keepdims=True) / scale
    shifted = singular[..., None] ** 2 + ridge.clip(0, 1 / noise**2)
    # Below this the subtraction cancels, and the preconditioner is no longer positive.
    damping = (shifted[..., -1:, :] / shifted).clip(noise * 16, 1) - 1
    return lambda residual: residual + times(basis, damping * times(basis.swapaxes(-1, -2), residual))
