"""The step between an expert layer's two products."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from kernfold._matmul.problems.activation import Activation
from kernfold._matmul.problems.experts import SKIPPED, Operands


def gated(activation: Activation, both: Array, captured: Sequence[Array], used: Array) -> Array:
    """The activation of the first `used` rows. The others repeat the first, so that they add no NaN to a gradient."""
    is_used = jnp.arange(both.shape[0])[:, None] < used
    return activation(jnp.where(is_used, both, jnp.where(used > 0, both[:1], 1)), captured)


def mistakes(experts: Array, operands: Operands) -> Array:
    """NaN for a token that names an unknown expert, as are the gradients in it and in that weight. Otherwise 0."""
    is_wrong = (experts < SKIPPED) | (experts >= operands.count)
    factor = jnp.where(is_wrong, operands.weights * jnp.where(is_wrong, jnp.nan, 0), 0).sum(1, keepdims=True)
    return jnp.where(is_wrong.any(1, keepdims=True), operands.x, 0) * factor
