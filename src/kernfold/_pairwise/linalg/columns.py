"""Vectors as the columns of (..., N, E) arrays. What is measured of them is (..., 1, E)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kernfold._core.runtime.arrays import AnyArray, NumpyArray

MatVec = Callable[[AnyArray], AnyArray]


class Estimate(NamedTuple):
    """Where a Krylov method ended."""

    x: AnyArray
    iterations: int
    reached_tolerance: AnyArray  # by the recurrence's own residual
    inverse_norm: AnyArray  # a lower bound on |A⁻¹|


class Zeros:
    """Like a list, they follow the other arrays in framework, device and dtype."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape

    def __array__(self, *args: Any, **kwargs: Any) -> NumpyArray:
        return np.zeros(self._shape)


def dot(a: AnyArray, b: AnyArray) -> AnyArray:
    return (a * b).sum(axis=-2, keepdims=True)


def norm(a: AnyArray) -> AnyArray:
    return dot(a, a) ** 0.5


def scale_of(xp: Any, a: AnyArray) -> AnyArray:
    """The greatest magnitude, or 1 for zeros. Divided by it, a column's square neither overflows nor underflows."""
    greatest = xp.amax(abs(a), axis=-2, keepdims=True)
    return xp.where(greatest == 0, 1, greatest)
