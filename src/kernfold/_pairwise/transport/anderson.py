"""Anderson acceleration of g ← image(g): the mixture of the last images whose residuals cancel best.

Near its solution Sinkhorn's iteration is linear, and this needs about the square root of its number of steps.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.frameworks.base import Framework
from kernfold._pairwise.linalg.columns import dot

_MEMORY = 16


class History(NamedTuple):
    """The changes from each iteration to the next, (..., memory, N), the latest first."""

    images: AnyArray
    residuals: AnyArray

    @classmethod
    def empty(cls, framework: Framework, like: AnyArray) -> History:
        zeros = framework.namespace.concatenate([0 * like.swapaxes(-1, -2)] * _MEMORY, -2)
        return cls(zeros, zeros)

    def extended(self, framework: Framework, image: AnyArray, residual: AnyArray, is_kept: AnyArray) -> History:
        """With one more change of each, or else emptied."""
        xp = framework.namespace
        longer = (
            xp.concatenate([new.swapaxes(-1, -2), old[..., :-1, :]], -2)
            for new, old in zip((image, residual), self, strict=True)
        )
        return History(*(xp.where(is_kept, each, 0) for each in longer))

    def extrapolation(self, framework: Framework, residual: AnyArray, weights: AnyArray) -> AnyArray:
        """What to add to the latest image. It has a mean of 0 under the weights, which sum to 1, and points uphill."""
        xp, times, dtype = framework.namespace, framework.matmul, framework.dtype(residual)
        weighted = self.residuals * weights.swapaxes(-1, -2)
        lengths = (weighted * self.residuals).sum(axis=-1, keepdims=True) ** 0.5
        lengths = xp.where(lengths > 0, lengths, np.inf)
        gram = times(weighted, self.residuals.swapaxes(-1, -2)) / lengths / lengths.swapaxes(-1, -2)
        rows = framework.arange(_MEMORY, residual)
        ridge = framework.cast(rows[:, None] == rows, dtype) * float(np.finfo(dtype).eps) ** 0.6
        shares = xp.linalg.solve(xp.nan_to_num(gram) + ridge, times(weighted, residual) / lengths) / lengths
        step = -times(self.images.swapaxes(-1, -2), shares)
        step = step - dot(weights, step)
        return xp.where(dot(weights * residual, step) < 0, -step, step)
