"""A tiled map-reduce in `jax.numpy`: a loop over bands of rows, around a loop over tiles of columns.

state[band] = merge(state[band], reduce over j in tile of F(i, j))
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.ir import graph
from kernfold._core.runtime.arrays import AnyArray, Arrays
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.backends.arrays import arrange, evaluate, finish, indices, sum_at
from kernfold._pairwise.backends.base import FormulaKernel, Job
from kernfold._pairwise.problems.histogram import Histogram
from kernfold._pairwise.problems.numerics import with_accumulators

# A scatter adds in order, so a longer run of columns would lose digits.
_MAX_SCATTERED = 512


class XlaKernel(FormulaKernel):
    def __init__(self, job: Job, elements: int) -> None:
        self._problem, self._elements = with_accumulators(job.problem.without_hints, job.numerics), elements
        self._platform = job.target.platform
        self._jitted = jax.jit(self.compute)

    @property
    def source(self) -> str:
        return graph.listing(self._problem.results)

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        return arrays.call_jax(self._jitted, operands, self._problem.result_types(sizes))

    def compute(self, *operands: Array) -> Sequence[Array]:
        sizes = self._problem.sizes([operand.shape for operand in operands])
        if self._problem.has_batched_ranges(operands):
            indices = jnp.indices(sizes.batch, "int32").reshape(len(sizes.batch), -1)
            entries = lax.map(lambda index: self.compute(*self._problem.batch_entry(operands, index)), list(indices))
            return [entry.reshape(*sizes.batch, *entry.shape[1:]) for entry in entries]
        return finish(self._problem, self._states(operands, sizes) if self._problem.folds else [], operands, sizes)

    def _tile(self, sizes: Sizes) -> tuple[int, int]:
        by_pair = (node for node in self._problem.nodes if node.axes == graph.I | graph.J and node.op != "spread")
        widest = max((node.dim for node in by_pair), default=1)
        # A tile is merged into the whole of each state, so it has at least as many columns as a list or bins.
        bins = [fold.args[0].dim for fold in self._problem.folds if isinstance(fold.attr, Histogram)]
        fewest = max([*bins, *(2 * fold.attr.slots - 1 for fold in self._problem.folds)])
        pairs = max(1, self._elements // (widest * math.prod(sizes.batch)))
        if self._problem.ranges:
            # Small, since a tile is computed whole however little of it is kept.
            side = max(1, math.isqrt(pairs) // 4)
            return min(sizes.rows, side), max(1, min(sizes.columns, max(fewest, 2 * side)))
        columns = min(max(4 * math.isqrt(pairs), pairs // sizes.rows), _MAX_SCATTERED if bins else sizes.columns)
        columns = max(1, min(sizes.columns, max(fewest, columns)))
        rows = max(1, min(sizes.rows, pairs // columns))
        # Even tiles, so that the last one repeats little of the one before it.
        return ceil_div(sizes.rows, ceil_div(sizes.rows, rows)), columns

    def _binned(self, weights: Array, bins: Array, count: int) -> Array:
        """The histogram (count, *batch, rows, 1) of one tile."""
        rows = math.prod(weights.shape[:-1])
        places = bins * rows + jnp.arange(rows, dtype="int32").reshape(*weights.shape[:-1], 1)
        places = jnp.broadcast_to(places, weights.shape).reshape(-1)
        return sum_at(weights.reshape(-1, 1), places, count * rows, self._platform).reshape(-1, *weights.shape[1:-1], 1)

    def _states(self, operands: Sequence[Array], sizes: Sizes) -> Any:
        problem, rank, (height, width) = self._problem, len(sizes.batch), self._tile(sizes)
        folds = problem.folds
        arranged = {problem.operands[at]: arrange(problem.operands[at], operands[at], rank) for at in problem.used}

        def initial(rows: int) -> Any:
            return [
                [
                    jnp.full((arg.dim, *sizes.batch, rows, fold.attr.slots), value.attr, arg.dtype)
                    for arg, value in zip(fold.args, fold.attr.initial(fold.args), strict=True)
                ]
                for fold in folds
            ]

        def fold_tile(top: Array, start: Array, states: Any, stop: Any = None, members: Any = None) -> Any:
            # The last tile moves back to fit, and leaves out the columns that it would repeat.
            left = jnp.minimum(start, sizes.columns - width)
            leaves = {
                graph.index("i"): indices("i", top, height, rank),
                graph.index("j"): indices("j", left, width, rank),
            }
            for node, array in arranged.items():
                array = lax.dynamic_slice_in_dim(array, top, height, -2) if node.axes & graph.I else array
                leaves[node] = lax.dynamic_slice_in_dim(array, left, width, -1) if node.axes & graph.J else array
            terms = [fold.args[0].args if isinstance(fold.attr, Histogram) else fold.args for fold in folds]
            values = iter(evaluate([arg for term in terms for arg in term], leaves, rank))
            j = leaves[graph.index("j")]
            fresh = j >= start if stop is None else (j >= start) & (j < stop) & members[:, None]
            masks = stop is not None or sizes.columns % width
            merged = []
            for fold, state in zip(folds, states, strict=True):
                if isinstance(fold.attr, Histogram):
                    weights = jnp.broadcast_to(jnp.where(fresh, next(values), 0), (1, *sizes.batch, height, width))
                    merged.append([state[0] + self._binned(weights, next(values), fold.args[0].dim)])
                    continue
                term = []
                for arg, neutral in zip(fold.args, fold.attr.neutral(fold.args), strict=True):
                    value = jnp.broadcast_to(next(values), (arg.dim, *sizes.batch, height, width))
                    term.append(jnp.where(fresh, value, neutral.attr) if masks else value)
                merged.append(list(fold.attr.merge(jnp, state, fold.attr.reduce(jnp, *term))))
            return merged

        def in_ranges(top: Array) -> Any:
            """The clusters that share a band take turns, and the others are masked meanwhile."""
            spans, intervals = (operands[node.attr.position] for node in problem.ranges)
            spans = lax.dynamic_slice_in_dim(spans, top, height)

            def cluster(carried: tuple[Array, Any]) -> tuple[Array, Any]:
                waiting, states = carried
                span = spans[waiting.argmax()]
                members = (spans == span).all(axis=-1)

                def interval(at: Array, states: Any) -> Any:
                    start, stop = intervals[at]
                    tiles = (stop - start + width - 1) // width
                    return lax.fori_loop(
                        jnp.int32(0),
                        tiles,
                        lambda n, held: fold_tile(top, start + n * width, held, stop, members),
                        states,
                    )

                return waiting & ~members, lax.fori_loop(span[0], span[1], interval, states)

            start = spans[:, 0] < spans[:, 1], initial(height)
            return lax.while_loop(lambda carried: carried[0].any(), cluster, start)[1]

        def band(step: Array, everything: Any) -> Any:
            top = jnp.minimum(step * height, sizes.rows - height)
            if problem.ranges and sizes.columns:
                states = in_ranges(top)
            else:
                tiles = ceil_div(sizes.columns, width)
                states = _repeat(tiles, lambda at, held: fold_tile(top, at * width, held), initial(height))
            return jax.tree.map(
                lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, top, -2), everything, states
            )

        return _repeat(ceil_div(sizes.rows, height), band, initial(sizes.rows))


def _repeat(count: int, body: Any, state: Any) -> Any:
    if count <= 1:
        return body(jnp.int32(0), state) if count else state
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), body, state)
