"""The matmuls on one device's shards. m labels the tokens, e the experts, n the columns and k the inner axis."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.dispatch import routines
from kernfold._core.dispatch.sharded import sharded
from kernfold._core.jax.dots import accumulator
from kernfold._core.jax.sharding import Split, numbered
from kernfold._core.options import Options
from kernfold._core.sizes import Sizes
from kernfold._matmul.backends.scaling import in_range
from kernfold._matmul.backends.schedule import bounds_of, sizes_of
from kernfold._matmul.dispatch.ops import OPS
from kernfold._matmul.problems.formats import Packed
from kernfold._matmul.problems.products import Product


def grouped(options: Options, problem: Product, x: Array, w: Array | Packed, sizes: Array, offset: Array) -> Array:
    """If one mesh axis splits both the experts and the tokens, the tokens travel, since they are the smaller."""
    labels = "m k", "e n k" if problem.transpose_w else "e k n", "", ""
    return sharded(_grouped, options, problem, (x, w, sizes, offset), labels, ["m n"], f"e m {_of_weights(problem, w)}")


def quantized(options: Options, problem: Product, x: Array, w: Packed) -> Array:
    tokens, batch = numbered("m", x.ndim - 1), numbered("m", w.codes.ndim - 2)
    labels, splittable = (f"{tokens} k", f"{batch} k n"), f"{tokens} {_of_weights(problem, w)}"
    return sharded(_quantized, options, problem, (x, w), labels, [f"{tokens} n"], splittable)


def _of_weights(problem: Product, w: Array | Packed) -> str:
    """Quantized rows can be split only into whole bytes and whole groups of neighbours."""
    if (storage := problem.storage) and isinstance(w, Packed):
        step = storage.rows if storage.groups == 1 else storage.group_size
        # With 8-bit activations and one group, a row of x has one scale.
        is_whole = w.group_index is not None or (bool(problem.activations) and storage.groups == 1)
        # A single byte would be taken for a broadcast.
        if w.codes.shape[-2] < 2 or storage.rows % step or step % storage.format.unit[0] or is_whole:
            return "k" if problem.transpose_w else "n"
    return "n k"


def _on_shard(problem: Product, split: Split, w: Array | Packed) -> Product:
    """A partial sum is not rounded."""
    dtype = accumulator(problem.dtype) if split("k") else problem.dtype
    storage = problem.storage.held_by(w) if problem.storage and isinstance(w, Packed) else None
    return problem._replace(dtype=dtype, storage=storage)


def _grouped(
    options: Options, problem: Product, split: Split, x: Array, w: Array | Packed, sizes: Array, offset: Array
) -> Array:
    problem, rows = _on_shard(problem, split, w), x.shape[0]
    (experts, *matrix), columns = problem.shape_of(w), problem.width(w)
    if 0 in (rows, experts, *matrix):
        return jnp.zeros_like(x, problem.dtype, (rows, columns))
    bounds = bounds_of(sizes, offset, experts * split.count(split("e")), rows * split.count(split("m")))
    if split("m") or split("e"):
        own = lax.dynamic_slice_in_dim(bounds, split.start("e", experts), experts + 1)
        bounds = jnp.where(own < 0, -1, (own - split.start("m", rows)).clip(0, rows))
        sizes, offset = sizes_of(bounds)

    def multiply(problem: Product, *arrays: Array | Packed) -> Array:
        return routines.run(OPS["grouped_matmul"], options, problem, Sizes((), rows, columns), arrays, (sizes, offset))

    return in_range(multiply, problem, x, w, bounds)


def _quantized(options: Options, problem: Product, split: Split, x: Array, w: Packed) -> Array:
    problem, (*batch, _, columns) = _on_shard(problem, split, w), w.codes.shape

    def product(x: Array, w: Packed) -> Array:
        if w.codes.ndim > 2:
            return jax.vmap(product)(x, w)
        shape, rows = (*x.shape[:-1], columns), math.prod(x.shape[:-1])
        if 0 in (*x.shape, columns):
            return jnp.zeros_like(x, problem.dtype, shape)

        def multiply(problem: Product, *arrays: Array | Packed) -> Array:
            return routines.run(OPS["quantized_matmul"], options, problem, Sizes(tuple(batch), rows, columns), arrays)

        return in_range(multiply, problem, x.reshape(rows, x.shape[-1]), w).reshape(shape)

    return product(x, w)
