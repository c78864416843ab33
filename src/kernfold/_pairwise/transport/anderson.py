"""Anderson acceleration of g ← image(g): the mixture of the last images whose residuals cancel best.

Near its solution Sinkhorn's iteration is linear, and this needs about the square root of its number of steps.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.frameworks.base import Framework
from kernfold._pairwise.linalg.columns import dot

_MEMORY = 16


class History(NamedTuple):
    """The changes from each iteration to the next, as the rows of (..., memory, N), and the residuals' Gram matrix.

    Nothing here is a matmul: for so little work, a BLAS would mostly wait for its threads.
    """

    images: AnyArray
    residuals: AnyArray
    gram: AnyArray

    @classmethod
    def empty(cls, framework: Framework, like: AnyArray) -> History:
        zeros = framework.namespace.concatenate([0 * like.swapaxes(-1, -2)] * _MEMORY, -2)
        return cls(zeros, zeros, zeros[..., :1] + zeros[..., :1].swapaxes(-1, -2))

    def extended(
        self, framework: Framework, turn: Any, image: AnyArray, residual: AnyArray, weights: AnyArray, is_kept: AnyArray
    ) -> History:
        """With these changes in place of the oldest, or else emptied."""
        xp, is_new = framework.namespace, framework.arange(_MEMORY, image)[:, None] == turn % _MEMORY
        images = xp.where(is_new, image.swapaxes(-1, -2), self.images)
        residuals = xp.where(is_new, residual.swapaxes(-1, -2), self.residuals)
        products = _products(residuals, weights * residual)
        gram = xp.where(is_new, products.swapaxes(-1, -2), xp.where(is_new.T, products, self.gram))
        return History._make(xp.where(is_kept, each, 0) for each in (images, residuals, gram))

    def extrapolation(self, framework: Framework, residual: AnyArray, weights: AnyArray) -> AnyArray:
        """What to add to the latest image. It has a mean of 0 under the weights, which sum to 1, and points uphill."""
        xp, dtype, rows = framework.namespace, framework.dtype(residual), framework.arange(_MEMORY, residual)
        identity, weighted = framework.cast(rows[:, None] == rows, dtype), weights * residual
        lengths = (self.gram * identity).sum(axis=-1, keepdims=True) ** 0.5
        lengths = xp.where(lengths > 0, lengths, np.inf)
        gram = xp.nan_to_num(self.gram / lengths / lengths.swapaxes(-1, -2))
        ridge = identity * float(np.finfo(dtype).eps) ** 0.6
        shares = xp.linalg.solve(gram + ridge, _products(self.residuals, weighted) / lengths) / lengths
        step = (self.images * shares).sum(axis=-2)[..., None]
        step = step - dot(weights, step)
        return xp.where(dot(weighted, step) < 0, -step, step)


def _products(rows: AnyArray, column: AnyArray) -> AnyArray:
    return (rows * column.swapaxes(-1, -2)).sum(axis=-1, keepdims=True)
