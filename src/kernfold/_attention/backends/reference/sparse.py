"""The definitions of sparse attention's steps: whole matrices in float64, with JAX's own derivatives."""

from __future__ import annotations

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kernfold._attention.backends import lists
from kernfold._attention.backends.lists import Floats, Pair
from kernfold._attention.backends.reference.dense import softmax, why_too_large
from kernfold._attention.problems.sparse import INITIAL_BLOCKS, LOCAL_BLOCKS, BestBlocks, BestKeys, Pool, Selected
from kernfold._core.dispatch.backend import Config, Routine
from kernfold._core.jax.dots import accumulator

_LOWEST = float(np.finfo("float64").min)
_einsum = functools.partial(jnp.einsum, precision="highest")


class _Dense(Routine):
    def why_unsupported(self, problem: object, q: Array, k: Array, *_: Array) -> str | None:
        return why_too_large(math.prod(q.shape[:3]) * k.shape[1], 2**28)


def _positions(queries: int, keys: int) -> Array:
    """Return the queries' positions among the keys, shaped to broadcast against (B, T, heads, S)."""
    return jnp.arange(keys - queries, keys)[:, None, None]


def _best(scores: Array, count: int) -> Array:
    order = jnp.argsort(-scores, axis=-1, stable=True)[..., :count]
    return jnp.where(jnp.take_along_axis(scores, order, -1) == -jnp.inf, -1, order).astype("int32")


class Attend(_Dense):
    def run(self, problem: Selected, config: Config, q: Array, k: Array, v: Array, blocks: Array, scale: Array) -> Pair:
        return lists.attend(functools.partial(self._attend, problem), blocks, (q, k, v, scale))

    def _attend(self, problem: Selected, blocks: Array, floats: Floats) -> Pair:
        q, k, v, scale = (each.astype("float64") for each in floats)
        (items, queries, heads, _), keys = q.shape, jnp.arange(k.shape[1])

        def attend(own: tuple[Array, ...]) -> Pair:
            """Attend from one token of each batch item. What it does not see may hold NaN."""
            q, blocks, position = own
            keep = (blocks[..., None] == keys // problem.block_size).any(-2)
            keep &= keys <= (position if problem.causal else len(keys))
            own_k, own_v = (jnp.where(keep[..., None], jnp.swapaxes(each, 1, 2), 0) for each in (k, v))
            q = jnp.where(keep.any(-1)[..., None, None], q.reshape(items, k.shape[2], -1, q.shape[-1]), 0)
            factor = 1 + lists.losses(blocks)[..., None]
            logits = jnp.where(keep[:, :, None], scale * _einsum("bgrd,bgjd->bgrj", q, own_k), -jnp.inf)
            weights, shift, log_sum = softmax(logits, _LOWEST)
            out = _einsum("bgrj,bgjd->bgrd", weights, own_v) * factor[..., None]
            return out.reshape(items, heads, v.shape[3]), ((shift + log_sum) * factor).reshape(items, heads)

        tokens = jnp.swapaxes(q, 0, 1), jnp.swapaxes(blocks, 0, 1), _positions(queries, len(keys)).ravel()
        out, lse = (jnp.swapaxes(each, 0, 1) for each in lax.map(jax.checkpoint(attend), tokens))
        return out.astype(floats[0].dtype), lse.astype(accumulator(floats[0].dtype))


class ChooseKeys(_Dense):
    def run(self, problem: BestKeys, config: Config, *arrays: Array) -> Pair:
        q, k, weights = (each.astype("float64") for each in arrays)
        scores = lists.ranked(_einsum("bih,bihj->bij", weights, jnp.maximum(_einsum("bihd,bjd->bihj", q, k), 0)))
        if problem.causal:
            scores = jnp.where(jnp.arange(k.shape[1]) <= _positions(q.shape[1], k.shape[1])[:, 0], scores, -jnp.inf)
        return _best(scores, problem.kept), (scores == jnp.inf).any(-1) & ((scores > -jnp.inf).sum(-1) > problem.kept)


class ChooseBlocks(_Dense):
    def run(self, problem: BestBlocks, config: Config, *arrays: Array) -> Pair:
        q, compressed, scale = (each.astype("float64") for each in arrays)
        positions, size = _positions(q.shape[1], problem.keys), problem.block_size
        starts = jnp.arange(compressed.shape[1]) * problem.compress_stride
        ends, blocks = starts + problem.compress_size, jnp.arange(-(-problem.keys // size))
        logits = scale * _einsum("bihd,bjhd->bihj", q, jnp.repeat(compressed, q.shape[2] // compressed.shape[2], 2))
        weights, *_ = softmax(jnp.where(ends - 1 <= positions, logits, -jnp.inf), _LOWEST)
        overlaps = jnp.minimum(ends[:, None], (blocks + 1) * size) - jnp.maximum(starts[:, None], blocks * size)
        importance = _einsum("bihj,jn->bihn", weights, jnp.maximum(overlaps, 0))
        importance = importance.reshape(*q.shape[:2], compressed.shape[2], -1, len(blocks)).sum(3)
        own = positions // size
        is_fixed = (blocks < INITIAL_BLOCKS) | (own - blocks < LOCAL_BLOCKS)
        is_unsure = (jnp.isnan(importance) & ~is_fixed & (own >= problem.kept)).any(-1)
        importance = jnp.where(is_fixed, jnp.inf, jnp.nan_to_num(importance))
        return _best(jnp.where(blocks <= own, importance, -jnp.inf), problem.kept), is_unsure


class MeanPool(Routine):
    def run(self, problem: Pool, config: Config, x: Array) -> Array:
        starts = jnp.arange(problem.windows(x.shape[1])) * problem.stride
        tokens = starts[:, None] + jnp.arange(min(problem.size, x.shape[1]))
        windows = x.astype("float64").at[:, tokens].get(mode="fill", fill_value=0)
        return windows.mean(2, where=(tokens < x.shape[1])[..., None]).astype(x.dtype)
