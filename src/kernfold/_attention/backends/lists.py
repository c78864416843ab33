"""How sparse attention treats NaN and infinity, in choosing and in reading lists of blocks (B, T, G, n)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernfold._attention.problems.sparse import LOST
from kernfold._core.jax.pullback import is_zero, with_pullback

Pair = tuple[Array, Array]
# These are q, k, v and the scale.
Floats = Sequence[Array]


def losses(blocks: Array) -> Array:
    """Return NaN for each list that holds LOST, and 0 for the others, to be added to their softmax totals."""
    return jnp.where((blocks == LOST).any(-1), jnp.nan, 0).astype("float32")


def ranked(scores: Array) -> Array:
    """Map an indexer's NaN scores to +inf, and clip the others to finite numbers, since -inf marks masked keys."""
    most = float(np.finfo(scores.dtype).max)
    return jnp.where(jnp.isnan(scores), jnp.inf, jnp.clip(scores, -most, most))


def without_unused(blocks: Array, is_spoiled: Array, cotangents: Pair) -> Array:
    """Empty the lists that have spoiled rows and cotangents of 0, which would add 0 · NaN to a gradient."""
    is_used = ~is_zero(cotangents[0]).all(-1) | (cotangents[1] != 0)
    is_spoiled, is_used = (rows.reshape(*blocks.shape[:3], -1).any(-1, keepdims=True) for rows in (is_spoiled, is_used))
    return jnp.where(is_spoiled & ~is_used, -1, blocks)


def attend(function: Callable[[Array, Floats], Pair], blocks: Array, floats: Floats) -> Pair:
    """Return (out, lse) = `function(blocks, floats)`, with JAX's own gradient over the lists that are used."""

    def pullback(blocks: Array, floats: Floats, results: Pair, cotangents: Pair) -> Floats:
        is_spoiled = ~jnp.isfinite(results[0]).all(-1) | jnp.isnan(results[1])
        used = without_unused(blocks, is_spoiled, cotangents)
        return jax.vjp(functools.partial(function, used), floats)[1](cotangents)[0]

    return with_pullback(function, pullback, blocks, floats)
