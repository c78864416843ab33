"""Grouped GEMM on `xla`, out[rows of g] = x[rows of g] w[g]: one loop over tiles, each of which lies in one group."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.dispatch.backend import Config
from kernfold._core.jax.dots import accumulator
from kernfold._core.jax.pullback import with_pullback
from kernfold._matmul.backends.activations import on_floats
from kernfold._matmul.backends.blocks import dot, filled, read, write
from kernfold._matmul.backends.learned_scales import PlainProduct
from kernfold._matmul.backends.packing import dense
from kernfold._matmul.backends.scaling import needs_scaling
from kernfold._matmul.backends.schedule import initial_sum
from kernfold._matmul.problems.formats import Packed
from kernfold._matmul.problems.products import Product

State = TypeVar("State")


class RowTile(NamedTuple):
    group: Array
    is_first: Array  # of its group
    top: Array
    inside: Array  # (rows, 1): the rows that are this tile's own

    def of(self, array: Array) -> Array:
        return read(array, self.top, self.inside.shape[0])


@jax.custom_batching.custom_vmap
def _for_all_items(count: Array) -> Array:
    """Under vmap, return the greatest count. Loops of unequal lengths would copy their whole state in every step."""
    return count


_for_all_items.def_vmap(lambda size, is_mapped, counts: (_for_all_items(counts.max(initial=0)), False))


def _over_tiles(step: Callable[[RowTile, State], State], state: State, bounds: Array, length: int, rows: int) -> State:
    """There are at most length / rows + groups tiles. Under vmap, empty tiles of the last group may follow."""
    rows = min(rows, length)
    counts = (jnp.diff(bounds) + (rows - 1)) // rows
    ends = jnp.cumsum(counts, dtype="int32")

    def visit(at: Array, state: State) -> State:
        group = (ends[:-1] <= at).sum(dtype="int32")
        before = at - (ends - counts)[group]
        start = bounds[group] + jnp.minimum(before, counts[group]) * rows
        top = jnp.minimum(start, length - rows)
        index = top + jnp.arange(rows, dtype="int32")[:, None]
        return step(RowTile(group, before == 0, top, (start <= index) & (index < bounds[group + 1])), state)

    return lax.fori_loop(jnp.int32(0), _for_all_items(ends[-1]), visit, state)


def _matmul_loop(problem: Product, rows: int, bounds: Array, x: Array, w: Array | Packed) -> Array:
    def matrix(group: Array) -> Array:
        return dense(jax.tree.map(lambda array: read(array, group, 1)[0], w), problem.storage).astype(x.dtype)

    def step(tile: RowTile, out: Array) -> Array:
        block = dot("mk,nk->mn" if problem.transpose_w else "mk,kn->mn", tile.of(x), matrix(tile.group))
        return write(out, jnp.where(tile.inside, block.astype(out.dtype), tile.of(out)), tile.top)

    start = filled(x, (x.shape[0], problem.width(w)), problem.dtype, initial_sum(bounds))
    return _over_tiles(step, start, bounds, x.shape[0], rows)


def _weight_gradient_loop(rows: int, bounds: Array, pair: tuple[Array, Array]) -> Array:
    """Return each group's aᵀ b. Only the current group's sum is kept in float32."""
    a, b = pair

    def step(tile: RowTile, state: tuple[Array, Array]) -> tuple[Array, Array]:
        out, total = state
        own = (jnp.where(tile.inside, tile.of(array), 0) for array in pair)
        total = jnp.where(tile.is_first, 0, total) + dot("mk,mn->kn", *own)
        return write(out, total[None], tile.group), total

    shape = a.shape[1], b.shape[1]
    state = filled(a, (len(bounds) - 1, *shape), a.dtype, initial_sum(bounds)), filled(a, shape, accumulator(a.dtype))
    return _over_tiles(step, state, bounds, a.shape[0], rows)[0]


def _matmul(problem: Product, rows: int, bounds: Array, x: Array, w: Array | Packed) -> Array:
    """The gradients of this and of `_weight_gradient` are these two again, so there is every order."""
    transposed = Product(x.dtype.name, problem.storage, not problem.transpose_w)

    def narrowed(d_out: Array) -> Array:
        return d_out if needs_scaling(d_out, transposed.dtype) else d_out.astype(transposed.dtype)

    if problem.storage:
        out = with_pullback(
            lambda fixed, x: _matmul_loop(problem, rows, fixed[0], x, fixed[1]),
            lambda fixed, x, _, d_out: _matmul(transposed, rows, fixed[0], narrowed(d_out), fixed[1]),
            (bounds, w),
            x,
        )
        return Grouped().with_scales(problem, out, x, w, bounds)

    def pullback(bounds: Array, pair: tuple[Array, Array], _: Array, d_out: Array) -> tuple[Array, Array]:
        (x, w), d_out = pair, narrowed(d_out)
        rows_in = x.astype(d_out.dtype)
        d_w = _weight_gradient(rows, bounds, *((d_out, rows_in) if problem.transpose_w else (rows_in, d_out)))
        return _matmul(transposed, rows, bounds, d_out, w), d_w.astype(w.dtype)

    return with_pullback(lambda bounds, pair: _matmul_loop(problem, rows, bounds, *pair), pullback, bounds, (x, w))


def _weight_gradient(rows: int, bounds: Array, a: Array, b: Array) -> Array:
    def pullback(bounds: Array, pair: tuple[Array, Array], _: Array, d_out: Array) -> tuple[Array, Array]:
        d_a = _matmul(Product(d_out.dtype.name, transpose_w=True), rows, bounds, pair[1], d_out)
        return d_a, _matmul(Product(d_out.dtype.name), rows, bounds, pair[0], d_out)

    return with_pullback(functools.partial(_weight_gradient_loop, rows), pullback, bounds, (a, b))


class Grouped(PlainProduct):
    choices = {"rows": range(1, 2**16 + 1)}

    def configure(self, problem: Product, x: Array, w: Array | Packed, bounds: Array) -> Config:
        return self.tiles(x.shape[0], len(bounds) - 1)

    @staticmethod
    def tiles(length: int, groups: int) -> Config:
        average = 2 ** ((length - 1) // groups).bit_length()
        # Each group wastes half a tile on average, but each tile reads its group's matrix again.
        return {"rows": max(8, min(average, 128), min(average // 4, 2048))}

    def run(self, problem: Product, config: Config, x: Array, w: Array | Packed, bounds: Array) -> Array:
        problem, x = on_floats(problem, x)
        return _matmul(problem, config["rows"], bounds, x, w)

    def of_decoded(self, problem: Product, x: Array, w: Array, *bounds: Array) -> Array:
        return self.by_default(Product(x.dtype.name, None, problem.transpose_w), x, w, *bounds)
