"""Grouped GEMM on TPUs: out[rows of g] = x[rows of g] w[g], and d_w[g] = x[rows of g]ᵀ d_out[rows of g].

Blocks of rows lie on a fixed grid, and each group visits those that it has rows in.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kernfold._core.dispatch.backend import Config, Site
from kernfold._core.jax.interpreter import interpreted
from kernfold._matmul.backends.schedule import END, GROUP, LOST, TOP, TOTAL, row_tiles
from kernfold._matmul.problems.products import Product

Ref = Any


def matmul(site: Site, config: Config, problem: Product, x: Array, w: Array, bounds: Array, *_: Array) -> Array:
    (length, inner), width = x.shape, problem.width(w)
    rows, depth, columns = _tile(config, length, inner, width)
    table, steps = row_tiles(bounds, length, rows, on_grid=True), pl.cdiv(inner, depth)
    axis, order = int(problem.transpose_w), -1 if problem.transpose_w else 1

    def kernel(table: Ref, x: Ref, w: Ref, out: Ref, total: Ref) -> None:
        visit, step = pl.program_id(1), pl.program_id(2)
        first = _block(table, visit, rows, length) * rows
        _clear_if(step == 0, total, table)

        @pl.when((table[GROUP, visit] >= 0) & (table[TOP, visit] < table[END, visit]))
        def _() -> None:
            a, b = x[...], w[...]
            if inner % depth:
                a, b = (_only(each, at, 0, inner - step * depth) for each, at in ((a, 1), (b, axis)))
            total[...] += _dot(a, b, 1, axis)

        @pl.when(step == steps - 1)
        def _() -> None:
            out[...] = _only(total[...], 0, table[TOP, visit] - first, table[END, visit] - first, out[...])

    def matrix(n: Array, visit: Array, k: Array, table: Ref) -> tuple[Array, ...]:
        return jnp.maximum(table[GROUP, visit], 0), *(k, n)[::order]

    specs = [
        pl.BlockSpec((rows, depth), lambda n, visit, k, table: (_block(table, visit, rows, length), k)),
        pl.BlockSpec((None, *(depth, columns)[::order]), matrix),
        pl.BlockSpec((rows, columns), lambda n, visit, k, table: (_block(table, visit, rows, length), n)),
    ]
    out, across = jax.ShapeDtypeStruct((length, width), problem.dtype), pl.cdiv(width, columns)
    return _call(site, kernel, lambda table: (across, table[TOTAL, 0], steps), specs, out, table, x, w)


def weight_gradient(site: Site, config: Config, a: Array, b: Array, bounds: Array, dtype: str) -> Array:
    (length, height), width, groups = a.shape, b.shape[1], len(bounds) - 1
    rows, depth, columns = _tile(config, length, height, width)
    table = row_tiles(bounds, length, rows, on_grid=True)
    # The visits of the rows that no group has are left out.
    is_used = table[GROUP] >= 0
    table = jnp.roll(table, -is_used.argmax(), 1).at[TOTAL].set(is_used.sum(dtype="int32"))

    def kernel(table: Ref, a: Ref, b: Ref, out: Ref, total: Ref) -> None:
        visit = pl.program_id(2)
        first, group = _block(table, visit, rows, length) * rows, table[GROUP, visit]
        _clear_if((visit == 0) | (table[GROUP, jnp.maximum(visit - 1, 0)] != group), total, table)
        own = (_only(each[...], 0, table[TOP, visit] - first, table[END, visit] - first) for each in (a, b))
        total[...] += _dot(next(own), next(own), 0, 0)

        @pl.when(table[GROUP, visit + 1] != group)
        def _() -> None:
            out[...] = total[...].astype(out.dtype)

    specs = [
        pl.BlockSpec((rows, depth), lambda k, n, visit, table: (_block(table, visit, rows, length), k)),
        pl.BlockSpec((rows, columns), lambda k, n, visit, table: (_block(table, visit, rows, length), n)),
        pl.BlockSpec((None, depth, columns), lambda k, n, visit, table: (table[GROUP, visit], k, n)),
    ]
    out = jax.ShapeDtypeStruct((groups, height, width), dtype)
    tiles = pl.cdiv(height, depth), pl.cdiv(width, columns)
    return _call(site, kernel, lambda table: (*tiles, table[TOTAL, 0]), specs, out, table, a, b)


def _tile(config: Config, *lengths: int) -> list[int]:
    sizes = config["rows"], config["depth"], pl.cdiv(config["columns"], 128) * 128
    return list(map(min, sizes, lengths))


def _block(table: Ref, visit: Array, rows: int, length: int) -> Array:
    return lax.div(jnp.minimum(table[TOP, visit], length - 1), rows)


def _clear_if(condition: Array, total: Ref, table: Ref) -> None:
    @pl.when(condition)
    def _() -> None:
        total[...] = jnp.full(total.shape, jnp.where(table[LOST, 0] != 0, jnp.nan, 0), total.dtype)


def _only(block: Array, axis: int, start: int | Array, end: Array, rest: Array | None = None) -> Array:
    """Put `rest`, or else zeros, outside a range. Older TPUs select only among 32-bit values."""
    index, rest = lax.broadcasted_iota("int32", block.shape, axis), jnp.zeros_like(block) if rest is None else rest
    is_inside = (start <= index) & (index < end)
    return jnp.where(is_inside, block.astype("float32"), rest.astype("float32")).astype(rest.dtype)


def _dot(a: Array, b: Array, *contracted: int) -> Array:
    axes, precision = ((contracted[:1], contracted[1:]), ((), ())), "highest" if a.dtype == "float32" else "default"
    return lax.dot_general(a, b, axes, precision, "float32")


def _call(
    site: Site,
    kernel: Callable[..., None],
    grid: Callable[[Array], Any],
    specs: Sequence[Any],
    out: jax.ShapeDtypeStruct,
    *arrays: Array,
) -> Array:
    def call(table: Array, *operands: Array) -> Array:
        total = pltpu.VMEM(specs[-1].block_shape[-2:], jnp.float32)
        return pl.pallas_call(
            kernel,
            out,
            grid_spec=pltpu.PrefetchScalarGridSpec(1, grid(table), specs[:-1], specs[-1], [total]),
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary", "arbitrary")),
            interpret=site.interpret and pltpu.InterpretParams(),
        )(table, *operands)

    return interpreted(call, out, *arrays) if site.interpret else jax.custom_batching.sequential_vmap(call)(*arrays)
