"""FlashAttention-2 in `jax.numpy`, for any device: loops over the tiles that the mask leaves.

With s a tile's logits, m and ℓ the online softmax's final shift and total, and w dropout's weight:

    forward     p = exp(factor · (s - m)) / ℓ          out = (w ∘ p) v
    backward    ds = factor · p ∘ (w ∘ d_out vᵀ - Δ)    dq = ds k    dk = dsᵀ q    dv = (w ∘ p)ᵀ d_out

Δ is each row's d_out · out. The backward pass recomputes p, and takes ds back through the score to q kᵀ.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._attention.backends import masked, tiles
from kernfold._attention.backends.base import AttentionBackend, ByRole, Inputs, Job, Pull, Rows
from kernfold._attention.backends.tile import Tile, add_at, add_in_order
from kernfold._attention.problems.dense import FIRST_TABLE
from kernfold._core.dispatch.backend import Config
from kernfold._core.jax.softmax import Softmax, along
from kernfold._core.sizes import ceil_div

# The cotangents of k, of v and of the tables, summed over the tiles so far.
_Totals = tuple[Array, Array, ByRole]


class Xla(AttentionBackend):
    choices = dict.fromkeys(("rows", "columns"), range(1, 2**16 + 1))
    has_every_derivative = True

    def configure(self, job: Job) -> Config:
        # A CPU wants a tile's logits in its cache, and an accelerator wants few steps.
        shape, on_cpu = job.shape, job.target.platform == "cpu"
        pairs = (1 << (19 if on_cpu else 26)) // max(shape.items * shape.heads, 1)
        side = 2 ** (min(max(pairs, 2**14), 2 ** (15 if on_cpu else 19)).bit_length() // 2)
        return {"rows": side, "columns": side * max(1, side // max(shape.rows, 16))}

    def tile(self, job: Job, config: Config) -> tuple[int, int]:
        return min(config["rows"], job.shape.rows), min(config["columns"], job.shape.columns)

    def forward(self, job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
        sweep = _Sweep(job, self.tile(job, config), inputs)

        def start(tile: Tile) -> tuple[Softmax, Array]:
            sinks = jnp.broadcast_to(tile.sink, (*tile.size[:3], 1))
            return Softmax.of(sinks, job.problem.factor), sweep.zeros(inputs.v)

        def visit(place: _Place, state: tuple[Softmax, Array], _: None) -> tuple[tuple[Softmax, Array], None]:
            (softmax, out), values = state, place.columns(sweep.v)
            weighted_sum = functools.partial(place.weighted, masked.ROWS, second=values)
            return softmax.attend(out, place.tile.logits(place.dot), along(-1), weighted_sum, job.shape.dtype), None

        (softmax, out), _ = sweep.run(start, visit, None)
        return _from_heads(out), softmax.shift[..., 0], softmax.log_sum[..., 0]

    def tangent(self, job: Job, config: Config, inputs: Inputs, rows: Rows, changes: ByRole) -> Sequence[Array]:
        sweep, factor = _Sweep(job, self.tile(job, config), inputs, rows), job.problem.factor
        dq, dk, dv = (sweep.padded(changes[at], min(at, 1)) if at in changes else None for at in range(FIRST_TABLE))
        tables = {
            at - FIRST_TABLE: change.reshape(job.shape.matrix(at - FIRST_TABLE))
            for at, change in changes.items()
            if at >= FIRST_TABLE
        }
        shift, log_sum, _ = sweep.statistics(rows)

        def visit(place: _Place, state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            pairs = [(a, b) for a, b in ((dq, sweep.k), (sweep.q, dk)) if a is not None and b is not None]
            terms = (place.matmul(masked.PAIRS, place.rows(a), place.columns(b)) for a, b in pairs)
            logits, moves = place.tile.push(place.dot, sum(terms, jnp.zeros_like(place.dot)), tables)
            p = jnp.exp(factor * (logits - place.each_pair(shift)) - place.each_pair(log_sum))
            moves = _share(p, factor * moves)
            out = state[0] + place.weighted(masked.ROWS, moves, place.columns(sweep.v))
            if dv is not None:
                out += place.weighted(masked.ROWS, p, place.columns(dv))
            return (out, state[1] + moves.sum(-1, keepdims=True)), None

        (out, total), _ = sweep.run(lambda _: (sweep.zeros(inputs.v), sweep.zeros(shift)), visit, None)
        return _from_heads(out), total[..., 0]

    def backward(self, job: Job, config: Config, inputs: Inputs, pull: Pull) -> Sequence[Array]:
        d_out, rows, tables = pull
        sweep, factor, shape = _Sweep(job, self.tile(job, config), inputs, rows), job.problem.factor, job.shape
        (shift, log_sum, delta), d_out = sweep.statistics(rows), sweep.padded(d_out, 0)
        add = add_in_order if job.deterministic and job.target.platform != "cpu" else add_at

        def visit(place: _Place, dq: Array, totals: _Totals) -> tuple[Array, _Totals]:
            def probabilities(logits: Array) -> Array:
                return jnp.exp(factor * (logits - place.each_pair(shift)) - place.each_pair(log_sum))

            dk, dv, sums = totals
            excess = place.weighted(masked.PAIRS, place.rows(d_out), place.columns(sweep.v)) - place.each_pair(delta)
            logits, d_dot, sums = place.tile.pull(
                place.dot, lambda logits: _share(factor * probabilities(logits), excess), sums, add
            )
            dk = place.add(dk, place.matmul(masked.COLUMNS, d_dot, place.rows(sweep.q)))
            dv = place.add(dv, place.weighted(masked.COLUMNS, probabilities(logits), place.rows(d_out)))
            return dq + place.matmul(masked.ROWS, d_dot, place.columns(sweep.k)), (dk, dv, sums)

        dk, dv = (jnp.zeros(each.shape, shape.accumulator) for each in (sweep.k, sweep.v))
        sums = {at: jnp.zeros(shape.matrix(at), shape.accumulator) for at in tables}
        dq, (dk, dv, sums) = sweep.run(lambda _: sweep.zeros(inputs.q), visit, (dk, dv, sums))
        dk, dv = (each[:, :, : shape.columns] for each in (dk, dv))
        return [*map(_from_heads, (dq, dk, dv)), *(sums[at] for at in tables)]


def _share(p: Array, values: Array) -> Array:
    """Return p · values, which is 0 where p is. Unlike `masked.times`, it keeps NaN out of its derivative too."""
    return p * jnp.where(p == 0, 0, values)


def _from_heads(array: Array) -> Array:
    return jnp.swapaxes(array, 1, 2)


class _Place:
    """A tile, and the parts of (N, heads, tokens, D) arrays that it covers."""

    def __init__(self, sweep: _Sweep, item: Array, row: Array, column: Array) -> None:
        self._starts = item, jnp.int32(0), row * sweep.size[2], column * sweep.size[3]
        shape, order = sweep.job.shape, sweep.job.step.order
        self.tile = Tile(sweep.located, shape, sweep.matrices, self._starts, sweep.size, order)
        self._settings, is_differentiated = (sweep.matmul_dtype, shape.key_heads), order > 1
        q, k = self.rows(sweep.q), self.columns(sweep.k)
        self.dot = masked.plain_matmul(masked.PAIRS, q, k, *self._settings)
        self.tile.narrow(self.dot, sweep.in_use is None or self.rows(sweep.in_use), is_differentiated)
        if is_differentiated:
            self.dot = self.matmul(masked.PAIRS, q, k)

    def matmul(self, result: str, first: Array, second: Array) -> Array:
        return masked.matmul(result, self.tile.keep, first, second, *self._settings)

    def weighted(self, result: str, first: Array, second: Array) -> Array:
        """Multiply as `matmul` does, with dropout's weights on the pairs."""
        weight = self.tile.weight
        keep = self.tile.keep & (weight != 0)
        if result == masked.PAIRS:
            return masked.matmul(result, keep, first, second, *self._settings) * weight
        return masked.matmul(result, keep, first * weight, second, *self._settings)

    def each_pair(self, of_rows: Array) -> Array:
        return self.tile.guarded(self.rows(of_rows))

    def _corner(self, axis: int) -> tuple[Array, ...]:
        return self._starts[0], jnp.int32(0), self._starts[axis], jnp.int32(0)

    def _part(self, array: Array, axis: int) -> Array:
        size = self.tile.size
        return lax.dynamic_slice(array, self._corner(axis), (size[0], array.shape[1], size[axis], array.shape[3]))

    def rows(self, array: Array) -> Array:
        return self._part(array, 2)

    def columns(self, array: Array) -> Array:
        return self._part(array, 3)

    def add(self, total: Array, part: Array) -> Array:
        return lax.dynamic_update_slice(total, self.columns(total) + part, self._corner(3))

    def put(self, whole: Array, part: Array) -> Array:
        return lax.dynamic_update_slice(whole, part, self._corner(2))


class _Sweep:
    """The loop over the rows of tiles, and within each over the tiles that are not empty."""

    def __init__(self, job: Job, tile: tuple[int, int], inputs: Inputs, rows: Rows | None = None) -> None:
        shape, problem = job.shape, job.problem.within(job.shape, tile)
        self.job, self.located, self.matrices = job, problem.located(shape), inputs.matrices(shape)
        kinds = tiles.kinds(problem.keep, shape, list(map(lax.stop_gradient, inputs.tables)), tile)
        # A tile holds every head, and every item too unless their masks differ.
        self._visits = jnp.asarray(tiles.visits(kinds.min(1)))
        self.size = (shape.items // kinds.shape[0], shape.heads, *tile)
        self.matmul_dtype = shape.accumulator if job.target.platform == "cpu" else shape.dtype
        self.q, self.k, self.v = self.padded(inputs.q, 0), self.padded(inputs.k, 1), self.padded(inputs.v, 1)
        self.in_use = None if rows is None else self.statistics(rows)[1] != jnp.inf

    def padded(self, array: Array, axis: int) -> Array:
        """Turn (N, tokens, heads, D) into whole tiles of (N, heads, tokens, D). `axis` is 0 for queries, 1 for keys."""
        return jnp.pad(_from_heads(array), [(0, 0), (0, 0), (0, -array.shape[1] % self.size[2 + axis]), (0, 0)])

    def statistics(self, rows: Rows) -> list[Array]:
        return [self.padded(_from_heads(each[..., None]), 0) for each in rows]

    def zeros(self, like: Array) -> Array:
        return jnp.zeros((*self.size[:3], like.shape[-1]), self.job.shape.accumulator)

    def run(self, start: Callable[[Tile], Any], visit: Callable[..., Any], totals: Any) -> tuple[Any, Any]:
        """Return each row's final state, and the totals. `visit(place, state, totals)` updates both."""
        shape, zero = self.job.shape, jnp.int32(0)
        visits = self._visits.reshape(-1, self._visits.shape[-1])

        def row_of_tiles(number: Array, carried: Any) -> Any:
            item, row = number // self._visits.shape[1] * self.size[0], visits[number, tiles.TILE]
            first = _Place(self, item, row, zero)
            state, totals = self._repeat(
                visits[number, tiles.COUNT],
                ceil_div(shape.columns, self.size[3]),
                lambda at, held: visit(_Place(self, item, row, visits[number, tiles.FIRST_VISIT + at]), *held),
                (start(first.tile), carried[1]),
            )
            return jax.tree.map(first.put, carried[0], state), totals

        types = jax.eval_shape(lambda: start(_Place(self, zero, zero, zero).tile))
        whole = jax.tree.map(lambda part: jnp.zeros((*self.q.shape[:3], part.shape[3]), part.dtype), types)
        count = math.prod(self._visits.shape[:2])
        whole, totals = self._repeat(jnp.int32(count), count, row_of_tiles, (whole, totals))
        return jax.tree.map(lambda each: each[:, :, : shape.rows], whole), totals

    def _repeat(self, count: Array, most: int, body: Callable[[Array, Any], Any], state: Any) -> Any:
        if most == 1:
            return body(jnp.int32(0), state)
        if self.job.step.order < 2:
            return lax.fori_loop(jnp.int32(0), count, body, state)

        # JAX differentiates only loops of a fixed length. Reverse mode recomputes tiles, or it would keep them all.
        @jax.checkpoint
        def step(state: Any, at: Array) -> Any:
            return lax.cond(at < count, body, lambda _, same: same, at, state), None

        return lax.scan(step, state, jnp.arange(most, dtype="int32"))[0]
