"""PagedAttention in `jax.numpy`, for any device: out = softmax(factor · s) v, over the pages of a KV cache.

A tile is some queries of one sequence and some of the keys that they can see. All the tiles of a call are numbered
through, and each step of the loop takes the next few, one for each lane. Lanes that hold the same queries share an
online softmax, as in split-K decoding, so one long sequence fills the lanes as well as many short ones do.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._attention.backends import masked, storage
from kernfold._attention.backends.storage import BothPages, Operands, Pages
from kernfold._attention.backends.tile import Tile
from kernfold._attention.problems.paged import Cache, Layout, Paged, Sequences
from kernfold._core.dispatch.backend import Config, Routine
from kernfold._core.jax.dots import accumulator, product
from kernfold._core.jax.indexing import searchsorted
from kernfold._core.jax.softmax import Reducer, Softmax
from kernfold._core.lengths import value_of
from kernfold._core.runtime.devices import jax_platform
from kernfold._core.sizes import ceil_div

# The tile height for speculative decoding, between a decode's 1 and a prefill's `rows`.
_FEW_ROWS = 8
# A step with taller tiles than this has fewer lanes, in proportion.
_MOST_ROWS_FOR_ALL_LANES = 16
# For each token and head, the online softmax as (tokens, H, 1) and the output so far as (tokens, H, Dv).
_State = tuple[Softmax, Array]


class _QueryTiles(NamedTuple):
    """Tiles of queries, all of one height. Spare ones have no rows and no keys."""

    sequence: Array
    first_token: Array
    first_position: Array
    rows: Array
    first_key: Array
    end_key: Array


class Attend(Routine):
    choices = {"rows": range(1, 4097), "columns": range(1, 2**16 + 1), "lanes": range(1, 1025)}
    tracks_varying_axes = False

    def configure(self, problem: Paged, operands: Operands) -> Config:
        # A CPU wants a step's keys in its cache, and an accelerator wants few steps.
        shape, on_cpu = problem.shape, jax_platform() == "cpu"
        rows, columns, numbers, lanes = (128, 256, 2**19, 8) if on_cpu else (256, 512, 2**26, 128)
        each = columns * shape.key_heads * (shape.width + shape.value_width)
        return {"rows": rows, "columns": columns, "lanes": min(max(numbers // each, 1), lanes)}

    def run(self, problem: Paged, config: Config, operands: Operands) -> tuple[Array, Array]:
        q, cache, sequences, reach, _ = operands
        shape, tokens, sweep = problem.shape, q.shape[0], _Sweep(problem, operands)
        state = sweep.start()

        tallest = 1 if problem.is_decode else min(config["rows"], tokens)
        heights = sorted({1, min(_FEW_ROWS, tallest), tallest})
        # A sequence takes the taller of two heights once its tokens pass their geometric mean.
        pairs = itertools.pairwise(map(value_of, heights))
        limits = [0, *(int((low * high / 2) ** 0.5) if low > 1 else 1 for low, high in pairs)]
        counts = jnp.diff(sequences.starts)
        for height, fewest, most in zip(heights, limits, [*limits[1:], tokens], strict=True):
            own = jnp.where((fewest < counts) & (counts <= most), counts, 0)
            room = min(tokens // height + shape.items, tokens // (fewest + 1) * ceil_div(most, height))
            if room:
                state = sweep.run(state, sweep.query_tiles(own, height, room, reach), height, config)

        softmax, out = state
        out, lse = storage.nan_where_lost(sequences, out, softmax.lse[..., 0])
        if (basis := storage.basis(cache.value_pages)) is not None:
            out = product("thf,fd->thd", out, basis[:, : shape.value_width], out.dtype)
        return _scaled(out, cache.v_scale).astype(q.dtype), lse


def _scaled(array: Array, scale: Array | None) -> Array:
    """Multiply each head of a (..., H, n) array by the scale of its KV head."""
    return array if scale is None else array * jnp.repeat(scale, array.shape[-2] // len(scale))[:, None]


class _Sweep:
    def __init__(self, problem: Paged, operands: Operands) -> None:
        q, cache, sequences, _, tables = operands
        self._problem, self._cache, self._sequences, self._tables = problem, cache, sequences, tables
        self._capacity = sequences.table.shape[1] * cache.k_pages.shape[1]
        k_basis, v_basis = storage.basis(cache.k_pages), storage.basis(cache.value_pages)
        self._q = q if k_basis is None else product("thd,fd->thf", q, k_basis, problem.shape.accumulator)
        self._k_scale, self._dtype = cache.k_scale, _common(q, cache)
        if self._dtype != "float16":
            self._q, self._k_scale = storage.balanced(self._q, cache.k_scale)
        self._value_width = problem.shape.value_width if v_basis is None else len(v_basis)

    def _tile(self, starts: Sequence[int | Array], size: Sequence[int]) -> Tile:
        return Tile(self._problem.pairs, self._problem.shape, self._tables, starts, size)

    def start(self) -> _State:
        shape, rows = self._problem.shape, self._q.shape[:2]
        sink = jnp.reshape(self._tile((0,) * 4, (1, shape.heads, 1, 1)).sink, (-1, 1))
        sink = jnp.broadcast_to(sink, (*rows, 1)).astype(shape.accumulator)
        return Softmax.of(sink, self._problem.pairs.factor), jnp.zeros((*rows, self._value_width), sink.dtype)

    def query_tiles(self, counts: Array, height: int, room: int, reach: Array) -> _QueryTiles:
        """Cover `counts` tokens of each sequence, with a static total of `room` tiles."""
        lengths, starts = self._sequences.lengths, self._sequences.starts
        sequence, query_tile = _Runs(-(-counts // height)).find(jnp.arange(room, dtype="int32"))
        rows = jnp.clip(counts[sequence] - query_tile * height, 0, height)
        position = lengths[sequence] - counts[sequence] + jnp.where(rows > 0, query_tile * height, 0)
        first = jnp.maximum(position - reach[0], 0)
        last = jnp.minimum(position + (rows - 1) + reach[1], lengths[sequence] - 1)
        end = jnp.where(rows > 0, jnp.maximum(last + 1, first), first)
        return _QueryTiles(sequence, starts[sequence] + query_tile * height, position, rows, first, end)

    def run(self, state: _State, query_tiles: _QueryTiles, height: int, config: Config) -> _State:
        columns = min(config["columns"], self._capacity)
        lanes = config["lanes"] * _MOST_ROWS_FOR_ALL_LANES // max(height, _MOST_ROWS_FOR_ALL_LANES)
        lanes = max(min(lanes, query_tiles.rows.shape[0] * ceil_div(self._capacity, columns)), 1)
        tiles = _Runs(-((query_tiles.first_key - query_tiles.end_key) // columns))

        def step(number: Array, state: _State) -> _State:
            query_tile, key_tile = tiles.find(number * lanes + jnp.arange(lanes, dtype="int32"))
            own = _QueryTiles(*(each[query_tile] for each in query_tiles))
            return self._visit(
                state, query_tile, own._replace(first_key=own.first_key + key_tile * columns), height, columns
            )

        return lax.fori_loop(jnp.int32(0), -(-tiles.total // lanes), step, state)

    def _visit(self, state: _State, query_tile: Array, own: _QueryTiles, height: int, columns: int) -> _State:
        shape, lanes = self._problem.shape, query_tile.shape[0]
        lane, row, column = (jnp.arange(count, dtype="int32") for count in (lanes, height, columns))
        key, token = own.first_key[:, None] + column, own.first_token[:, None] + row
        place, in_use = storage.locate(
            self._cache, self._sequences, own.sequence[:, None], key, key < own.end_key[:, None]
        )
        # XLA may convert pages in order to gather them. Tied to this step, that cannot move before the loop.
        cache, place = lax.optimization_barrier((self._cache, place))
        k, v = storage.read(cache, self._problem.layout, place)
        dtype = self._dtype
        k = storage.with_nan(k.astype(dtype), storage.nan_mark(cache.k_pages))
        grouped = (lanes, shape.key_heads, shape.group * height)

        def by_head(array: Array) -> Array:
            return jnp.swapaxes(array.at[token].get(mode="clip"), 1, 2)

        size = lanes, shape.heads, height, columns
        dot = product("lgid,ljgd->lgij", by_head(self._q).reshape(*grouped, k.shape[-1]), k, dtype)
        dot = _scaled(dot.reshape(lanes, shape.heads, -1), self._k_scale).reshape(size).astype(shape.accumulator)
        # A tile counts its items up from the start, but each lane has a sequence of its own.
        item, first_row, first_column = (
            each.reshape(-1, 1, 1, 1) for each in (own.sequence - lane, own.first_position, own.first_key)
        )
        logits = self._tile((item, 0, first_row, first_column), size).logits(dot)
        logits = jnp.where(in_use[:, None, None], logits, -jnp.inf)

        # Lanes are merged by selection, since a matmul would spread one sequence's NaN to the others.
        together = (query_tile[:, None] == query_tile).reshape(lanes, lanes, 1, 1, 1)
        over_lanes = Reducer(
            lambda x: jnp.where(together, x.max(-1, keepdims=True), -jnp.inf).max(1),
            lambda x: jnp.where(together, x.sum(-1, keepdims=True), 0).sum(1),
        )

        def matmul(p: Array, values: Array) -> Array:
            return product("lgij,ljgd->lgid", p.reshape(*grouped, columns), values, dtype)

        def weighted_sum(p: Array) -> Array:
            out = matmul(p, values := v[..., : self._value_width])
            if height > 1 or self._problem.hides_keys:
                out = masked.unless_masked(out, matmul, logits != -jnp.inf, p, values.astype(dtype))
            return jnp.where(together, out.reshape(*size[:3], -1).astype(p.dtype), 0).sum(1)

        softmax, out = jax.tree.map(by_head, state)
        new = softmax.attend(out, logits, over_lanes, weighted_sum, dtype)
        is_first = (lane == 0) | (query_tile != jnp.roll(query_tile, 1))
        token = jnp.where(is_first[:, None] & (row < own.rows[:, None]), token, self._q.shape[0])
        return jax.tree.map(lambda whole, part: whole.at[token].set(part.swapaxes(1, 2), mode="drop"), state, new)


def _common(q: Array, cache: Cache[Pages]) -> str:
    """Find a dtype that holds both the queries and the pages. Every 16-bit dtype holds the 8-bit ones."""
    return jnp.result_type(q, *(each for each in jax.tree.leaves(cache[:2]) if each.dtype.itemsize > 1)).name


class _Runs:
    """Runs of these lengths, laid end to end."""

    def __init__(self, lengths: Array) -> None:
        self._starts = jnp.cumsum(lengths, dtype="int32") - lengths
        self.total = self._starts[-1] + lengths[-1]

    def find(self, numbers: Array) -> tuple[Array, Array]:
        """Return the run that each number falls in, and its offset there. The last run takes all that lie beyond."""
        method = "compare_all" if numbers.shape[0] * self._starts.shape[0] <= 2**20 else "scan"
        run = searchsorted(self._starts, numbers, "right", method) - 1
        return run, numbers - self._starts[run]


class Append(Routine):
    tracks_varying_axes = False

    def run(
        self, problem: Layout, config: Config, cache: Cache[Pages], sequences: Sequences, k: Array, v: Array | None
    ) -> BothPages:
        place, k, v = storage.destinations(cache, sequences, k, v)
        return storage.write(cache, problem, place, k, v, accumulator(k.dtype if v is None else jnp.result_type(k, v)))
