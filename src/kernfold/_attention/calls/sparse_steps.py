"""The steps of sparse attention, on checked arrays with any batch axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kernfold._attention.backends import lists
from kernfold._attention.backends.lists import Pair
from kernfold._attention.calls import dense_arguments
from kernfold._attention.dispatch.ops import OPS
from kernfold._attention.problems.sparse import LOST, BestBlocks, BestKeys, Pool, Selected
from kernfold._core.dispatch.routines import run
from kernfold._core.dispatch.sharded import sharded
from kernfold._core.errors import ValidationError
from kernfold._core.jax import arguments
from kernfold._core.jax.auto_axes import split_like, with_auto_axes
from kernfold._core.jax.dots import accumulator
from kernfold._core.jax.pullback import is_zero, with_pullback
from kernfold._core.jax.sharding import Split, numbered
from kernfold._core.options import Options
from kernfold._core.runtime.arrays import NumpyArray
from kernfold._core.sizes import Sizes


def floats(name: str, value: object, shape: Sequence[int | str], meaning: str) -> Array:
    """An array of exactly this shape, in which a letter stands for any length of at least 1."""
    result = dense_arguments.floats(name, value)
    fits = (n > 0 if isinstance(m, str) else n == m for n, m in zip(result.shape, shape, strict=False))
    if result.ndim != len(shape) or not all(fits):
        raise ValidationError(f"{name} has shape {result.shape}. Expected {meaning} = ({', '.join(map(str, shape))}).")
    return result


def scale_of(scale: object, q: Array) -> Array:
    number = q.shape[-1] ** -0.5 if scale is None else arguments.number("scale", scale, "float", "integer")
    return jnp.asarray(number, accumulator(q.dtype))


def checked_blocks(blocks: object, q: Array, k: Array, block_size: int) -> Array:
    """(..., T, G, n), in which a traced block past the last is LOST, and one that repeats or is negative is -1."""
    count = -(-k.shape[-3] // block_size)
    result, shape = arguments.clipped("blocks", blocks, -1, count), (*q.shape[:-2], k.shape[-2])
    if result.ndim != q.ndim or any(n not in (1, m) for n, m in zip(result.shape, shape, strict=False)):
        raise ValidationError(
            f"blocks has shape {result.shape}. Expected (B, T, G, n) = ({', '.join(map(str, shape))}, n)."
        )
    arguments.when_known(_require_blocks, blocks, keys=k.shape[-3], block_size=block_size)
    return jnp.broadcast_to(_distinct(result, jnp.asarray(count)), (*shape, result.shape[-1]))


def _require_blocks(blocks: NumpyArray, keys: int, block_size: int) -> None:
    count, ordered = -(-keys // block_size), np.sort(blocks)
    if ((blocks < -1) | (blocks >= count)).any():
        raise ValidationError(
            f"blocks runs from {blocks.min()} to {blocks.max()}, but {keys} keys make {count} blocks of "
            f"{block_size}. Expected their numbers, from 0, and -1 for padding."
        )
    for *query, at in np.argwhere((np.diff(ordered) == 0) & (ordered[..., 1:] >= 0)).tolist():
        raise ValidationError(
            f"blocks{query} lists block {ordered[*query, at]} twice. Expected distinct blocks, and -1 for padding."
        )


@jax.jit
def _distinct(blocks: Array, count: Array) -> Array:
    if (listed := blocks.shape[-1]) <= 32:  # So few are compared sooner than they are sorted.
        is_earlier = jnp.broadcast_to(jnp.tri(listed, k=-1, dtype=bool), (*blocks.shape, listed))
        is_repeat = ((blocks[..., None] == blocks[..., None, :]) & is_earlier).any(-1)
    else:
        blocks = jnp.sort(blocks)
        is_repeat = (blocks == jnp.roll(blocks, 1, -1)) & (jnp.arange(listed) > 0)
    return jnp.where(blocks == count, LOST, jnp.where(is_repeat, -1, blocks))


def lost_where(is_unsure: Array, blocks: Array) -> Array:
    """A choice that rests on a score of NaN is no choice."""
    return jnp.where(is_unsure[..., None] & (jnp.arange(blocks.shape[-1]) == blocks.shape[-1] - 1), LOST, blocks)


def for_each_token(function: Callable[[Any, Any], Array], own: Any, shared: Any) -> Array:
    """`function(own, shared)`, which is (..., T, H, D). The arrays of `own` are (..., T, any, any).

    A token whose result nothing uses adds nothing to the gradient, where it would add 0 · NaN.
    """

    def pullback(_: None, floats: Any, _out: Array, cotangent: Array) -> Any:
        is_used = ~is_zero(cotangent).all((-2, -1), keepdims=True)
        own = jax.tree.map(lambda each: jnp.where(is_used | jnp.isfinite(each), each, 0), floats[0])
        return jax.vjp(function, own, floats[1])[1](cotangent)

    return with_pullback(lambda _, floats: function(*floats), pullback, None, (own, shared))


def _run(
    name: str, options: Options, problem: Hashable, columns: int, arrays: Sequence[Array], axes: str, heads: str
) -> Pair:
    """`axes` labels the arrays and results after the batch, as einsum does. `heads` is "h" if heads may be split."""
    batch, grouped = numbered("b", arrays[0].ndim - 3), "h" if isinstance(problem, Selected) else None
    labels, result = axes.split("->")
    given = [f"{batch} {own}" if each.ndim else "" for each, own in zip(arrays, labels.split(","), strict=True)]
    results = [f"{batch} {result}"] * 2
    return sharded(_on_shard, options, (name, problem, columns), arrays, given, results, f"{batch} {heads}", grouped)


def _on_shard(options: Options, static: tuple[str, Hashable, int], _: Split, *arrays: Array) -> Pair:
    (name, problem, columns), (*batch, tokens, heads, _width) = static, arrays[0].shape
    flat = [each.reshape(math.prod(batch), *each.shape[len(batch) :]) if each.ndim else each for each in arrays]
    results = run(OPS[name], options, problem, Sizes((*batch, heads), tokens, columns), flat)
    return jax.tree.map(lambda each: each.reshape(*batch, *each.shape[1:]), results)


def attend(problem: Selected, options: Options, q: Array, k: Array, v: Array, blocks: Array, scale: Array) -> Pair:
    """out and lse."""
    if 0 in (q.size, k.size, blocks.size):
        rows = jnp.repeat(lists.losses(blocks), q.shape[-2] // k.shape[-2], -1)
        out = jnp.broadcast_to(rows[..., None], (*q.shape[:-1], v.shape[-1]))
        return out.astype(q.dtype), (rows - jnp.inf).astype(scale.dtype)
    columns = min(blocks.shape[-1] * problem.block_size, k.shape[-3])
    labels = "t h, . h, . h, t h, -> t h"
    return _run("selected_attention", options, problem, columns, (q, k, v, blocks, scale), labels, "h")


def choose_keys(problem: BestKeys, options: Options, q: Array, k: Array, weights: Array) -> Pair:
    if 0 in (q.size, k.size):
        return jnp.full((*q.shape[:-2], problem.kept), -1, "int32"), jnp.zeros(q.shape[:-2], bool)
    arrays = lax.stop_gradient((q, k, weights))
    return _run("choose_keys", options, problem, k.shape[-2], arrays, "t, , t -> t", "")


def choose_blocks(problem: BestBlocks, options: Options, q: Array, compressed: Array, scale: Array) -> Pair:
    *batch, count, key_heads, width = compressed.shape
    if 0 in (q.size, problem.keys):
        shape = *q.shape[:-2], key_heads
        return jnp.full((*shape, problem.kept), -1, "int32"), jnp.zeros(shape, bool)
    if not count:  # No query sees this key, since its tokens run past the last.
        compressed = jnp.zeros((*batch, 1, key_heads, width), compressed.dtype)
    # All the query heads of a KV head choose together.
    arrays, heads = lax.stop_gradient((q, compressed, scale)), "h" * (key_heads > 1)
    return _run("choose_blocks", options, problem, count, arrays, "t h, . h, -> t h", heads)


def pool(problem: Pool, options: Options, x: Array, axis: int) -> Array:
    before, tokens, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    shape = (*before, problem.windows(tokens), *after)
    if not x.size:
        return jnp.zeros(shape, x.dtype)
    sizes = Sizes(before, shape[axis], problem.size)

    def with_three_axes(x: Array) -> Array:
        flat = x.reshape(math.prod(before), tokens, math.prod(after))
        return run(OPS["mean_pool"], options, problem, sizes, [flat]).reshape(shape)

    return with_auto_axes(with_three_axes, [x], split_like(x, whole=axis))
