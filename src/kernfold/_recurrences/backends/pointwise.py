"""Arithmetic whose gradient is 0 where its cotangent is, even at NaN. So what a loss leaves out reaches nothing."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kernfold._core.jax.pullback import with_pullback


def pointwise(function: Callable[..., Any], *arrays: Array) -> Any:
    """An elementwise function of arrays that broadcast. Where its cotangents are 0 it passes 0 back, never NaN."""

    def widened(arrays: tuple[Array, ...]) -> list[Array]:
        return list(jnp.broadcast_arrays(*(each.astype(jnp.result_type(*arrays)) for each in arrays)))

    def pullback(_constants: None, arrays: tuple[Array, ...], _out: Any, cotangent: Any) -> tuple[Array, ...]:
        wide, narrowed = jax.vjp(widened, arrays)
        is_unused = functools.reduce(operator.and_, (each == 0 for each in jax.tree.leaves(cotangent)))
        # A finite 0 is kept, since it has a derivative of its own.
        changes = jax.vjp(function, *wide)[1](cotangent)
        return narrowed([jnp.where(is_unused & jnp.isnan(each), 0, each) for each in changes])[0]

    return with_pullback(lambda _, arrays: function(*widened(arrays)), pullback, None, arrays)


def times(a: Array, b: Array) -> Array:
    return pointwise(operator.mul, a, b)


def reading(row: Array, state: Array) -> Array:
    """`row @ state`, with the gradient of a sum of `times`. On a CPU that sum itself is slow."""

    def pullback(_constants: None, arrays: Sequence[Array], _out: Array, cotangent: Array) -> Sequence[Array]:
        return jax.vjp(lambda row, state: times(row.mT, state).sum(-2, keepdims=True), *arrays)[1](cotangent)

    return with_pullback(lambda _, arrays: jnp.matmul(*arrays, precision="highest"), pullback, None, (row, state))
