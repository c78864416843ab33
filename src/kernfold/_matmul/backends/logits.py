"""The steps from a head to its logits, and from their online softmax to a loss.

The derivatives let a share of exactly 0 add 0, even beside an infinity.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kernfold._core.jax.pullback import with_pullback
from kernfold._core.jax.softmax import Softmax, floored
from kernfold._matmul.backends.blocks import dot
from kernfold._matmul.problems.products import Divergences, Entropies, Normalizer

# Past this, tanh is 1 in float64.
_SATURATED = 40.0


def finite(array: Array) -> Array:
    return jnp.where(jnp.isfinite(array), array, 0)


def times(share: Array, value: Array) -> Array:
    """The result is 0 where the share is, whatever the value."""
    return share * jnp.where(share == 0, finite(value), value)


def weighted(share: Array, value: Array) -> Array:
    """This is `times` for arrays of one type, where a cotangent of 0 gives 0 too."""
    return with_pullback(
        lambda _, pair: times(*pair),
        lambda _, pair, __, cotangent: (times(cotangent, pair[1]), times(cotangent, pair[0])),
        None,
        (share, value),
    )


@jax.custom_jvp
def projected(hidden: Array, w: Array) -> Array:
    """An operand that is not finite gives logits that have no share, or else make the loss NaN or infinite."""
    return dot("td,dsv->tsv", hidden, w)


projected.defjvps(
    lambda d_hidden, _, hidden, w: dot("td,dsv->tsv", d_hidden, finite(w)),
    lambda d_w, _, hidden, w: dot("td,dsv->tsv", finite(hidden), d_w),
)


def _ratio(x: Array, softcap: Array) -> Array:
    # XLA multiplies by the inverse of a divisor that is a plain broadcast, and that of a huge one is 0.
    is_saturated = jnp.abs(x) / _SATURATED > softcap
    ratio = jnp.where(is_saturated, 0, x) / jnp.where(is_saturated, 1, softcap)
    return jnp.where(is_saturated, jnp.sign(x) * _SATURATED, ratio)


@jax.custom_jvp
def _capped(x: Array, softcap: Array) -> Array:
    ratio = _ratio(x, softcap)
    # A small ratio is its own tanh, and may have underflowed.
    return jnp.where(ratio**2 < jnp.finfo(x.dtype).eps, x, softcap * jnp.tanh(ratio))


@_capped.defjvp
def _capped_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    tanh = jnp.tanh(ratio := _ratio(*primals))
    slope = (1 - tanh) * (1 + tanh)
    return _capped(*primals), slope * tangents[0] + (tanh - ratio * slope) * tangents[1]


@jax.custom_jvp
def _tempered(x: Array, temperature: Array) -> Array:
    # As a product by the inverse, it would fuse with the shift, and then the greatest logit would not cancel.
    is_infinite = jnp.isinf(x)
    return jnp.where(is_infinite, x, x / jnp.where(is_infinite, 1, temperature))


@_tempered.defjvp
def _tempered_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    logits = _tempered(*primals)
    return logits, (tangents[0] - finite(logits) * tangents[1]) / primals[1]


def shaped(projected: Array, softcap: Array | None, temperature: Array | None) -> Array:
    logits = projected if softcap is None else _capped(projected, softcap)
    return logits if temperature is None else _tempered(logits, temperature)


def normalizer_of(softmax: Softmax) -> Normalizer:
    return Normalizer(jnp.where(softmax.total == 0, -jnp.inf, softmax.shift).ravel(), jnp.log(softmax.divisor).ravel())


def entropies(softmax: Softmax, labels: Array, picked: Array, mean: Array) -> Entropies:
    """Compute the losses from the label's logit and the mean of all logits."""
    normalizer = normalizer_of(softmax)
    of_label, uniform = (floored(normalizer.shift) - logit + normalizer.log_sum for logit in (picked, mean))
    return jnp.where(labels < 0, 0, of_label), uniform, normalizer


def is_muted(results: Sequence[Array], cotangents: Entropies | Divergences) -> Array:
    """Find the tokens that have a result that is not finite, and that nothing depends on. Gradients leave them out."""
    is_unused = (jnp.stack(jax.tree.leaves(cotangents)) == 0).all(0)
    return is_unused & ~jnp.isfinite(jnp.stack(results)).all(0)


class Pull(NamedTuple):
    """For each token, what gives d_z = factor · exp(z - shift) - (d_own at the label, and d_each elsewhere)."""

    label: Array
    shift: Array
    factor: Array
    d_own: Array
    d_each: Array

    @classmethod
    def of(cls, labels: Array, classes: int, out: Entropies, cotangents: Entropies) -> Pull:
        (shift, log_sum), (d_label, d_uniform, d_normalizer) = out[2], cotangents
        d_label, d_each = jnp.where(labels < 0, 0, d_label), d_uniform / classes
        factor = times(d_label + d_uniform + d_normalizer.log_sum, jnp.exp(-log_sum))
        return cls(labels, floored(shift), factor, d_label + d_each, d_each)
