"""What every backend does about numbers that are not finite, in choosing and in reading lists (B, T, G, n)."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernfold._attention.problems.sparse import LOST
from kernfold._core.jax.pullback import with_pullback
from kernfold._core.runtime.arrays import Array


def losses(blocks: Array) -> Array:
    """NaN for each list that is lost, and 0 for the others. It is added to the totals of their rows."""
    return jnp.where((blocks == LOST).any(-1), jnp.nan, 0).astype("float32")


def ranked(scores: Array) -> Array:
    """An indexer's scores with NaN as +inf, and no other infinity, since -inf is for the keys that are left out."""
    most = float(np.finfo(scores.dtype).max)
    return jnp.where(jnp.isnan(scores), jnp.inf, jnp.clip(scores, -most, most))


def without_unused(blocks: Array, is_spoiled: Array, cotangents: tuple[Array, Array]) -> Array:
    """A list whose results nothing uses adds nothing to a gradient, where a spoiled row would add 0 · NaN."""
    is_used = (cotangents[0] != 0).any(-1) | (cotangents[1] != 0)
    is_spoiled, is_used = (rows.reshape(*blocks.shape[:3], -1).any(-1, keepdims=True) for rows in (is_spoiled, is_used))
    return jnp.where(is_spoiled & ~is_used, -1, blocks)


def attend(function: Callable[..., Any], blocks: Array, floats: Any) -> Any:
    """`function(blocks, floats)`, which gives out and lse, with JAX's own gradient over the lists that are used."""

    def pullback(blocks: Array, floats: Any, results: Any, cotangents: Any) -> Any:
        is_spoiled = ~jnp.isfinite(results[0]).all(-1) | jnp.isnan(results[1])
        used = without_unused(blocks, is_spoiled, cotangents)
        return jax.vjp(functools.partial(function, used), floats)[1](cotangents)[0]

    return with_pullback(function, pullback, blocks, floats)
