"""The oracles: whole matrices in float64, and JAX's own derivatives."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernfold._attention.backends import lists
from kernfold._attention.problems.sparse import INITIAL_BLOCKS, LOCAL_BLOCKS, BestBlocks, BestKeys, Pool, Selected
from kernfold._core.dispatch.backend import Config, Routine
from kernfold._core.jax.dots import accumulator
from kernfold._core.runtime.arrays import Array

_MOST_PAIRS = 2**28
_einsum = functools.partial(jnp.einsum, precision="highest")


class _Dense(Routine):
    def why_unsupported(self, problem: Any, *arrays: Any) -> str | None:
        q, k, *_ = arrays
        if (pairs := math.prod(q.shape[:3]) * k.shape[1]) > _MOST_PAIRS:
            return f"it stores the matrix, so it takes at most {_MOST_PAIRS} pairs, and this call has {pairs}"
        return None


def _positions(queries: int, keys: int) -> Array:
    """Against (B, T, heads, S)."""
    return jnp.arange(keys - queries, keys)[:, None, None]


def _softmax(logits: Array, keep: Array) -> tuple[Array, Array]:
    """The weights, and the log normalizer."""
    logits = jnp.where(keep, logits, -jnp.inf)
    shift = lax.stop_gradient(logits.max(-1, initial=np.finfo("float64").min))
    weights = jnp.exp(logits - shift[..., None])
    is_empty = weights.sum(-1) == 0
    total = jnp.where(is_empty, 1, weights.sum(-1))
    return weights / total[..., None], jnp.where(is_empty, -jnp.inf, shift + jnp.log(total))


def _best(scores: Array, count: int) -> Array:
    order = jnp.argsort(-scores, axis=-1, stable=True)[..., :count]
    return jnp.where(jnp.take_along_axis(scores, order, -1) == -jnp.inf, -1, order).astype("int32")


class Attend(_Dense):
    def run(self, problem: Selected, config: Config, *arrays: Any) -> tuple[Array, Array]:
        q, k, v, blocks, scale = arrays
        return lists.attend(functools.partial(self._attend, problem), blocks, (q, k, v, scale))

    def _attend(self, problem: Selected, blocks: Array, floats: Any) -> tuple[Array, Array]:
        q, k, v, scale = (each.astype("float64") for each in floats)
        (items, queries, heads, _), keys = q.shape, jnp.arange(k.shape[1])

        def attend(own: tuple[Array, ...]) -> tuple[Array, Array]:
            """One token of each item. What it does not see may hold NaN."""
            q, blocks, position = own
            keep = (blocks[..., None] == keys // problem.block_size).any(-2)
            keep &= keys <= (position if problem.causal else len(keys))
            own_k, own_v = (jnp.where(keep[..., None], jnp.swapaxes(each, 1, 2), 0) for each in (k, v))
            q = jnp.where(keep.any(-1)[..., None, None], q.reshape(items, k.shape[2], -1, q.shape[-1]), 0)
            factor = 1 + lists.losses(blocks)[..., None]
            weights, lse = _softmax(scale * _einsum("bgrd,bgjd->bgrj", q, own_k), keep[:, :, None])
            out = _einsum("bgrj,bgjd->bgrd", weights, own_v) * factor[..., None]
            return out.reshape(items, heads, v.shape[3]), (lse * factor).reshape(items, heads)

        tokens = jnp.swapaxes(q, 0, 1), jnp.swapaxes(blocks, 0, 1), _positions(queries, len(keys)).ravel()
        out, lse = (jnp.swapaxes(each, 0, 1) for each in lax.map(jax.checkpoint(attend), tokens))
        return out.astype(floats[0].dtype), lse.astype(accumulator(floats[0].dtype))


class ChooseKeys(_Dense):
    def run(self, problem: BestKeys, config: Config, *arrays: Any) -> tuple[Array, Array]:
        q, k, weights = (each.astype("float64") for each in arrays)
        scores = lists.ranked(_einsum("bih,bihj->bij", weights, jnp.maximum(_einsum("bihd,bjd->bihj", q, k), 0)))
        if problem.causal:
            scores = jnp.where(jnp.arange(k.shape[1]) <= _positions(q.shape[1], k.shape[1])[:, 0], scores, -jnp.inf)
        return _best(scores, problem.kept), (scores == jnp.inf).any(-1) & ((scores > -jnp.inf).sum(-1) > problem.kept)


class ChooseBlocks(_Dense):
    def run(self, problem: BestBlocks, config: Config, *arrays: Any) -> tuple[Array, Array]:
        q, compressed, scale = (each.astype("float64") for each in arrays)
        positions, size = _positions(q.shape[1], problem.keys), problem.block_size
        starts = jnp.arange(compressed.shape[1]) * problem.compress_stride
        ends, blocks = starts + problem.compress_size, jnp.arange(-(-problem.keys // size))
        logits = scale * _einsum("bihd,bjhd->bihj", q, jnp.repeat(compressed, q.shape[2] // compressed.shape[2], 2))
        weights, _ = _softmax(logits, ends - 1 <= positions)
        overlaps = jnp.minimum(ends[:, None], (blocks + 1) * size) - jnp.maximum(starts[:, None], blocks * size)
        importance = _einsum("bihj,jn->bihn", weights, jnp.maximum(overlaps, 0))
        importance = importance.reshape(*q.shape[:2], compressed.shape[2], -1, len(blocks)).sum(3)
        own = positions // size
        is_fixed = (blocks < INITIAL_BLOCKS) | (own - blocks < LOCAL_BLOCKS)
        is_unsure = (jnp.isnan(importance) & ~is_fixed & (own >= problem.kept)).any(-1)
        importance = jnp.where(is_fixed, jnp.inf, jnp.nan_to_num(importance))
        return _best(jnp.where(blocks <= own, importance, -jnp.inf), problem.kept), is_unsure


class MeanPool(Routine):
    def run(self, problem: Pool, config: Config, *arrays: Any) -> Array:
        (x,) = arrays
        starts = jnp.arange(problem.windows(x.shape[1])) * problem.stride
        tokens = starts[:, None] + jnp.arange(min(problem.size, x.shape[1]))
        windows = x.astype("float64").at[:, tokens].get(mode="fill", fill_value=0)
        return windows.mean(2, where=(tokens < x.shape[1])[..., None]).astype(x.dtype)
