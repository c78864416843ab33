"""Sparse attention in `jax.numpy`, for any device: a loop over tiles of queries that gather what they read.

selected attention    out = softmax(scale · q kᵀ) v, over the keys of each query's listed blocks
lightning indexer     the top keys j by Σ_h weight_h · relu(q_h · k_j), as in DeepSeek Sparse Attention
NSA's selection       the top blocks by the attention that a KV head's queries pay to their compressed keys
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kernfold._attention.backends import lists
from kernfold._attention.backends.lists import Floats, Pair
from kernfold._attention.problems.sparse import INITIAL_BLOCKS, LOCAL_BLOCKS, BestBlocks, BestKeys, Pool, Selected
from kernfold._core.dispatch.backend import Config, Routine
from kernfold._core.jax.dots import accumulator, product, stackable
from kernfold._core.jax.indexing import sparse_indices
from kernfold._core.jax.softmax import Softmax
from kernfold._core.runtime.devices import jax_platform
from kernfold._core.sizes import ceil_div

_SIZES = range(1, 2**16 + 1)


def _rows(numbers_for_each: int) -> int:
    """Choose the height of a tile. A CPU wants it in its cache, and an accelerator wants few steps."""
    return min(max(2 ** (20 if jax_platform() == "cpu" else 27) // max(numbers_for_each, 1), 1), 1024)


def _over_tiles(function: Callable[..., Pair], rows: int, keys: int, *arrays: Array) -> Pair:
    """Map `function(first, *tiles)` over tiles of (B, T, ...) arrays. A derivative recomputes each tile.

    `first` is the position of a tile's first query. It comes from a counter, so PyTorch need not wait to read it.
    """
    tokens = arrays[0].shape[1]
    count = ceil_div(tokens, rows)
    rows = ceil_div(tokens, count)
    if count == 1:
        return jax.checkpoint(function)(jnp.int32(0) + (keys - tokens), *arrays)

    def split(array: Array) -> Array:
        # Copies of the last query read nothing new. Zeros would read block 0, which may hold NaN.
        array = jnp.pad(array, [(0, 0), (0, count * rows - tokens)] + [(0, 0)] * (array.ndim - 2), "edge")
        return jnp.swapaxes(array.reshape(array.shape[0], count, rows, *array.shape[2:]), 0, 1)

    def join(array: Array) -> Array:
        return jnp.swapaxes(array, 0, 1).reshape(array.shape[1], count * rows, *array.shape[3:])[:, :tokens]

    def tile(number: Array, own: list[Array]) -> tuple[Array, Pair]:
        own = [part.astype(whole.dtype) for part, whole in zip(own, arrays, strict=True)]
        return number + 1, function(number * rows + (keys - tokens), *own)

    tiles = [split(stackable(array)) for array in arrays]
    return jax.tree.map(join, lax.scan(jax.checkpoint(tile, prevent_cse=False), jnp.int32(0), tiles)[1])


def _positions(first: Array, q: Array) -> Array:
    return first + jnp.arange(q.shape[1], dtype="int32")


def _take(array: Array, keys: Array) -> Array:
    """Gather the keys (B, T, G, n) from a (B, S, G, D) array. Key S gives 0."""
    items, _, heads, _ = sparse_indices(keys.shape)
    return array.at[items, keys, heads].get(mode="fill", fill_value=0)


@jax.custom_jvp
def _gather(array: Array, wide: Array, keys: Array) -> Array:
    """Values come from `array`, and derivatives from `wide`, which is the same in the accumulator's dtype.

    So the gradient adds up in full precision, and yet `wide` itself is never computed.
    """
    # XLA may convert an array in order to gather from it. Tied to this tile, that cannot move before the loop.
    return _take(*lax.optimization_barrier((array, keys))).astype(wide.dtype)


@_gather.defjvp
def _gather_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Pair:
    return _gather(*primals), _take(tangents[1], primals[2])


class Attend(Routine):
    choices = {"rows": _SIZES}

    def configure(self, problem: Selected, q: Array, k: Array, v: Array, blocks: Array, scale: Array) -> Config:
        keys = q.shape[0] * blocks.shape[3] * problem.block_size
        return {"rows": _rows(keys * (k.shape[2] * (k.shape[3] + v.shape[3]) + q.shape[2]))}

    def run(self, problem: Selected, config: Config, q: Array, k: Array, v: Array, blocks: Array, scale: Array) -> Pair:
        return lists.attend(functools.partial(self._attend, problem, config), blocks, (q, k, v, scale))

    def _attend(self, problem: Selected, config: Config, blocks: Array, floats: Floats) -> Pair:
        q, k, v, scale = floats
        (length, key_heads), size = k.shape[1:3], min(problem.block_size, k.shape[1])
        wide_k, wide_v = (each.astype(accumulator(q.dtype)) for each in (k, v))

        def tile(first: Array, q: Array, blocks: Array) -> Pair:
            keys = (blocks[..., None] * size + jnp.arange(size, dtype="int32")).reshape(*blocks.shape[:3], -1)
            keep = (keys >= 0) & (keys < length)
            if problem.causal:
                keep &= keys <= _positions(first, q)[:, None, None]
            keys, keep = jnp.where(keep, keys, length), keep[..., None, :]
            # A query that sees nothing may hold NaN.
            grouped = jnp.where(keep.any(-1, keepdims=True), q.reshape(*q.shape[:2], key_heads, -1, q.shape[3]), 0)
            logits = scale * product("bigrd,bigjd->bigrj", grouped, _gather(k, wide_k, keys), q.dtype)
            softmax, p = Softmax.over(jnp.where(keep, logits, -jnp.inf), -1)
            softmax = Softmax(softmax.shift, softmax.total * (1 + lists.losses(blocks)[..., None, None]))
            values = _gather(v, wide_v, keys)
            out = softmax.mean(lambda p: product("bigrj,bigjd->bigrd", p, values, q.dtype), p, q.dtype.name)
            return stackable(out.reshape(*q.shape[:3], v.shape[3]).astype(q.dtype)), softmax.lse.reshape(q.shape[:3])

        out, lse = _over_tiles(tile, config["rows"], length, q, blocks)
        return out.astype(q.dtype), lse


def _top_k(scores: Array, indices: Array, count: int) -> Pair:
    """Of equal scores the first wins, so -0 must not count as less than 0."""
    scores, at = lax.top_k(jnp.where(scores == 0, 0, scores), count)
    return scores, jnp.take_along_axis(indices, at, -1)


class ChooseKeys(Routine):
    choices = {"rows": _SIZES, "columns": _SIZES}
    tracks_varying_axes = False

    def configure(self, problem: BestKeys, q: Array, k: Array, weights: Array) -> Config:
        # Each step sorts the best keys so far again, so it should bring many new ones.
        columns = min(max(4 * problem.kept, 1024), k.shape[1], _SIZES[-1])
        return {"rows": _rows(q.shape[0] * q.shape[2] * columns), "columns": columns}

    def run(self, problem: BestKeys, config: Config, q: Array, k: Array, weights: Array) -> Pair:
        length, columns = k.shape[1], min(config["columns"], k.shape[1])

        def tile(first: Array, q: Array, weights: Array) -> Pair:
            last = _positions(first, q) if problem.causal else jnp.full(q.shape[1], length - 1, "int32")
            end = jnp.minimum(first + q.shape[1], length) if problem.causal else jnp.int32(0) + length

            def step(number: Array, best: Pair) -> Pair:
                # The last tile of keys overlaps the one before, where padding would copy the keys.
                start = jnp.minimum(number * columns, length - columns)
                keys = start + jnp.arange(columns, dtype="int32")
                dots = product("bihd,bjd->bihj", q, lax.dynamic_slice_in_dim(k, start, columns, 1), q.dtype)
                scores = (weights[..., None].astype(dots.dtype) * jnp.maximum(dots, 0)).sum(2)
                scores = lists.ranked(scores)
                scores = jnp.where((keys >= number * columns) & (keys <= last[:, None]), scores, -jnp.inf)
                news = scores, jnp.broadcast_to(keys, scores.shape)
                scores, keys = (jnp.concatenate(both, -1) for both in zip(best, news, strict=True))
                return _top_k(scores, keys, problem.kept)

            shape = (*q.shape[:2], problem.kept)
            none = jnp.full(shape, -jnp.inf, accumulator(q.dtype)), jnp.full(shape, -1, "int32")
            best, chosen = lax.fori_loop(jnp.int32(0), (end - 1) // columns + 1, step, none)
            return chosen, (best[..., 0] == jnp.inf) & (last[None] >= problem.kept)

        return _over_tiles(tile, config["rows"], length, q, weights)


class ChooseBlocks(Routine):
    choices = {"rows": _SIZES}

    def configure(self, problem: BestBlocks, q: Array, compressed: Array, scale: Array) -> Config:
        return {"rows": _rows(q.shape[0] * q.shape[2] * compressed.shape[1])}

    def run(self, problem: BestBlocks, config: Config, q: Array, compressed: Array, scale: Array) -> Pair:
        (count, key_heads), stride = compressed.shape[1:3], problem.compress_stride
        blocks = jnp.arange(ceil_div(problem.keys, problem.block_size), dtype="int32")
        ends = jnp.arange(count, dtype="int32") * stride + problem.compress_size
        # A cell is one stride of keys. A compressed key covers so many cells, and a block holds so many.
        covered, held = problem.compress_size // stride, problem.block_size // stride

        def tile(first: Array, q: Array) -> Pair:
            positions = _positions(first, q)[:, None, None]
            grouped = q.reshape(*q.shape[:2], key_heads, -1, q.shape[3])
            logits = scale * product("bigrd,bjgd->bigrj", grouped, compressed, q.dtype)
            softmax, p = Softmax.over(jnp.where(ends <= positions[..., None] + 1, logits, -jnp.inf), -1)
            shares = (p / softmax.divisor).sum(3)
            cells = _window_sums(shares, 3, covered, 1, (covered - 1, blocks.shape[0] * held - count))
            importance = cells.reshape(*cells.shape[:3], blocks.shape[0], held).sum(-1)
            own = positions // problem.block_size
            is_fixed = (blocks < INITIAL_BLOCKS) | (blocks > own - LOCAL_BLOCKS)
            is_unsure = (jnp.isnan(importance) & ~is_fixed & (own >= problem.kept)).any(-1)
            importance = jnp.where(is_fixed, jnp.inf, jnp.where(jnp.isnan(importance), 0, importance))
            best, chosen = lax.top_k(jnp.where(blocks <= own, importance, -jnp.inf), problem.kept)
            return jnp.where(best == -jnp.inf, -1, chosen), is_unsure

        return _over_tiles(tile, config["rows"], problem.keys, q)


def _window_sums(array: Array, axis: int, size: int, stride: int, padding: tuple[int, int]) -> Array:
    def along(value: Any, elsewhere: Any) -> list[Any]:
        return [value if at == axis else elsewhere for at in range(array.ndim)]

    zero = np.zeros((), array.dtype)
    return lax.reduce_window(array, zero, lax.add, along(size, 1), along(stride, 1), along(padding, (0, 0)))


class MeanPool(Routine):
    def run(self, problem: Pool, config: Config, x: Array) -> Array:
        tokens, windows = x.shape[1], problem.windows(x.shape[1])
        size, stride = min(problem.size, tokens), min(problem.stride, tokens)
        # Windows are made of whole cells, so each token is read once however much they overlap.
        cell, end = math.gcd(size, stride), (windows - 1) * stride + size
        padded = jnp.pad(x.astype(accumulator(x.dtype)), [(0, 0), (0, end - tokens), (0, 0)])
        cells = padded.reshape(x.shape[0], end // cell, cell, x.shape[2]).sum(2)
        sums = _window_sums(cells, 1, size // cell, stride // cell, (0, 0))
        counts = jnp.minimum(tokens - jnp.arange(windows, dtype="int32") * stride, size)
        return (sums / counts[:, None]).astype(x.dtype)
