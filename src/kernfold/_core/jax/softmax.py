"""The online softmax (Milakov and Gimelshein, 2018) in `jax.numpy`, for XLA and for TPU kernels.

A row's state is a shift m and a total ℓ = Σ exp(factor · (s - m)) over its logits s so far. With more logits,

    m' = max(m, max s)    p = exp(factor · (s - m'))    rescale = exp(factor · (m - m'))    ℓ' = rescale · ℓ + Σ p

and whatever was summed with the earlier p is multiplied by `rescale`. The shift is never -inf, so that logits of -inf
give p = 0 and not NaN. Derivatives treat it as a constant.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Reducer(NamedTuple):
    """How a row's logits are reduced. Both results must broadcast against the logits."""

    max: Callable[[Array], Array]
    sum: Callable[[Array], Array]


def along(axis: int | tuple[int, ...]) -> Reducer:
    return Reducer(*(functools.partial(reduce, axis=axis, keepdims=True) for reduce in (jnp.max, jnp.sum)))


def floored(shift: Array) -> Array:
    """Replace -inf by the least finite number."""
    return jnp.maximum(shift, np.finfo(shift.dtype).min)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Softmax:
    shift: Array
    total: Array  # 0 in a row with no logit above -inf
    factor: float = dataclasses.field(default=1.0, metadata={"static": True})

    @classmethod
    def of(cls, logit: Array, factor: float = 1.0) -> Softmax:
        """Start from one logit for each row, such as an attention sink, or from -inf for none."""
        shift = floored(lax.stop_gradient(logit))
        return cls(shift, jnp.exp(factor * (logit - shift)), factor)

    @classmethod
    def over(cls, logits: Array, axis: int) -> tuple[Softmax, Array]:
        """Return the state and p of rows whose logits are all at hand."""
        return cls.of(jnp.full((), -jnp.inf, logits.dtype)).step(logits, along(axis))[:2]

    def step(self, logits: Array, reducer: Reducer) -> tuple[Softmax, Array, Array]:
        """Take in more logits. Return the next state, p and `rescale`."""
        shift = jnp.maximum(self.shift, reducer.max(lax.stop_gradient(logits)))
        p, rescale = jnp.exp(self.factor * (logits - shift)), jnp.exp(self.factor * (self.shift - shift))
        return Softmax(shift, rescale * self.total + reducer.sum(p), self.factor), p, rescale

    def merged(self, reducer: Reducer) -> tuple[Softmax, Array]:
        """Merge the states of disjoint parts of each row. Return the whole row's state, and each part's `rescale`."""
        own = jnp.where(self.total == 0, np.finfo(self.shift.dtype).min, self.shift)
        shift = reducer.max(lax.stop_gradient(own))
        rescale = jnp.exp(self.factor * (own - shift))
        return Softmax(shift, reducer.sum(rescale * self.total), self.factor), rescale

    def merged_across_devices(self, out: Array, axis_name: Hashable) -> tuple[Softmax, Array]:
        """Merge the devices' states, and their means `out` of the values, against which the state broadcasts."""
        reducer = Reducer(*(functools.partial(reduce, axis_name=axis_name) for reduce in (lax.pmax, lax.psum)))
        whole, rescale = self.merged(reducer)
        return whole, reducer.sum(rescale * self.total / whole.divisor * out)

    def mean(self, weighted_sum: Callable[[Array], Array], p: Array, dtype: str) -> Array:
        """Return weighted_sum(p) / ℓ, for a matmul that rounds its operands to `dtype`.

        p is divided first, since the sum could overflow. In float16 it cannot, but small weights would underflow.
        """
        return weighted_sum(p) / self.divisor if dtype == "float16" else weighted_sum(p / self.divisor)

    def attend(
        self, out: Array, logits: Array, reducer: Reducer, weighted_sum: Callable[[Array], Array], dtype: str
    ) -> tuple[Softmax, Array]:
        """Take FlashAttention's step. `out` is the mean of the values so far, and `weighted_sum(p)` is p @ v."""
        state, p, rescale = self.step(logits, reducer)
        return state, rescale * self.total / state.divisor * out + state.mean(weighted_sum, p, dtype)

    @property
    def divisor(self) -> Array:
        """ℓ, or 1 in an empty row."""
        return jnp.where(self.total == 0, 1, self.total)

    @property
    def log_sum(self) -> Array:
        """log ℓ. In an empty row it is -inf, with a derivative of 0."""
        return jnp.where(self.total == 0, -jnp.inf, jnp.log(self.divisor))

    @property
    def lse(self) -> Array:
        """log Σ exp(factor · s)."""
        return self.factor * self.shift + self.log_sum
