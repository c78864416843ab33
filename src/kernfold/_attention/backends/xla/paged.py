"""Any device that JAX has: a loop over the tiles in use, several at a time.

A tile is a band of one sequence's queries and a span of the keys that they can see. All the tiles of a call are
numbered through, and each step takes the next few, one for each lane. So the steps follow the lengths, and one long
sequence fills the lanes as well as many short ones do.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernfold._attention.backends import storage
from kernfold._attention.backends.tile import Tile
from kernfold._attention.problems.paged import Cache, Layout, Paged, Sequences
from kernfold._core.dispatch.backend import Config, Routine
from kernfold._core.jax.dots import accumulator, product
from kernfold._core.runtime.arrays import Array
from kernfold._core.runtime.devices import jax_platform
from kernfold._core.sizes import ceil_div

# The height of a band of speculative tokens, between a decode's 1 and a prefill's `rows`.
_FEW_ROWS = 8
# A step with taller bands than this has fewer lanes, in proportion.
_MOST_ROWS_FOR_ALL_LANES = 16
_WEIGHING = "lgij,ljgd->lgid"


class _Softmax(NamedTuple):
    """For each token and head. Arrays are (..., H, width), with a width of 1 for the last two."""

    out: Array  # a mean, since a sum could overflow
    shift: Array
    total: Array


class _Bands(NamedTuple):
    """The bands of one height. Spare ones have no rows and no keys."""

    sequence: Array
    token: Array  # the first
    position: Array  # that of the first token
    rows: Array
    first_key: Array
    end_key: Array


class Attend(Routine):
    choices = {"rows": range(1, 4097), "columns": range(1, 2**16 + 1), "lanes": range(1, 1025)}
    tracks_varying_axes = False

    def configure(self, problem: Paged, *arrays: Any) -> Config:
        # A CPU wants a step's keys in its cache, and an accelerator wants few steps.
        shape, on_cpu = problem.shape, jax_platform() == "cpu"
        rows, columns, numbers, lanes = (128, 256, 2**19, 8) if on_cpu else (256, 512, 2**26, 128)
        each = columns * shape.key_heads * (shape.width + shape.value_width)
        return {"rows": rows, "columns": columns, "lanes": min(max(numbers // each, 1), lanes)}

    def run(self, problem: Paged, config: Config, *arrays: Any) -> tuple[Array, Array]:
        q, cache, sequences, reach, tables = arrays
        shape, factor, tokens = problem.shape, problem.pairs.factor, len(q)
        sweep = _Sweep(problem, q, cache, sequences, tables)
        state = sweep.start()

        tallest = 1 if problem.is_decode else min(config["rows"], tokens)
        heights = sorted({1, min(_FEW_ROWS, tallest), tallest})
        # A sequence takes the taller of two heights once its tokens pass their geometric mean.
        limits = [0, *(int((low * high / 2) ** 0.5) if low > 1 else 1 for low, high in itertools.pairwise(heights))]
        counts = jnp.diff(sequences.starts)
        for height, fewest, most in zip(heights, limits, [*limits[1:], tokens], strict=True):
            own = jnp.where((fewest < counts) & (counts <= most), counts, 0)
            room = min(tokens // height + shape.items, tokens // (fewest + 1) * ceil_div(most, height))
            if room:
                state = sweep.run(state, sweep.bands(own, height, room, reach), height, config)

        is_lost = storage.lost_tokens(sequences, tokens)[:, None, None]
        out, total = (jnp.where(is_lost, jnp.nan, each) for each in (state.out, state.total))
        if (basis := storage.basis(storage.value_pages(cache))) is not None:
            out = product("thf,fd->thd", out, basis[:, : shape.value_width], out.dtype)
        out = _scaled(out, cache.v_scale)
        return out.astype(q.dtype), (factor * state.shift + jnp.log(total))[..., 0]


def _scaled(array: Array, scale: Array | None) -> Array:
    """(..., H, any), times the scale of each head's key head."""
    return array if scale is None else array * jnp.repeat(scale, array.shape[-2] // len(scale))[:, None]


class _Sweep:
    def __init__(self, problem: Paged, q: Array, cache: Cache, sequences: Sequences, tables: Sequence[Array]) -> None:
        self._problem, self._cache, self._sequences, self._tables = problem, cache, sequences, tables
        self._capacity = sequences.table.shape[1] * cache.k_pages.shape[1]
        k_basis, v_basis = storage.basis(cache.k_pages), storage.basis(storage.value_pages(cache))
        self._q = q if k_basis is None else product("thd,fd->thf", q, k_basis, problem.shape.accumulator)
        self._k_scale, self._dtype = cache.k_scale, _common(q, cache)
        if self._dtype != "float16":
            self._q, self._k_scale = storage.balanced(self._q, cache.k_scale)
        self._value_width = problem.shape.value_width if v_basis is None else len(v_basis)

    def _tile(self, starts: Sequence[Any], size: Sequence[int]) -> Tile:
        return Tile(self._problem.pairs, self._problem.shape, self._tables, starts, size)

    def start(self) -> _Softmax:
        shape, rows = self._problem.shape, self._q.shape[:2]
        sink = jnp.reshape(self._tile((0,) * 4, (1, shape.heads, 1, 1)).sink, (-1, 1))
        sink = jnp.broadcast_to(sink, (*rows, 1)).astype(shape.accumulator)
        shift = jnp.maximum(sink, np.finfo(sink.dtype).min)
        total = jnp.exp(self._problem.pairs.factor * (sink - shift))
        return _Softmax(jnp.zeros((*rows, self._value_width), sink.dtype), shift, total)

    def bands(self, counts: Array, height: int, room: int, reach: Array) -> _Bands:
        """`room` bands, which cover `counts` tokens of each sequence."""
        lengths, starts = self._sequences.lengths, self._sequences.starts
        sequence, band = _Runs(-(-counts // height)).find(jnp.arange(room, dtype="int32"))
        rows = jnp.clip(counts[sequence] - band * height, 0, height)
        position = lengths[sequence] - counts[sequence] + jnp.where(rows > 0, band * height, 0)
        first = jnp.maximum(position - reach[0], 0)
        last = jnp.minimum(position + (rows - 1) + reach[1], lengths[sequence] - 1)
        end = jnp.where(rows > 0, jnp.maximum(last + 1, first), first)
        return _Bands(sequence, starts[sequence] + band * height, position, rows, first, end)

    def run(self, state: _Softmax, bands: _Bands, height: int, config: Config) -> _Softmax:
        columns = min(config["columns"], self._capacity)
        lanes = config["lanes"] * _MOST_ROWS_FOR_ALL_LANES // max(height, _MOST_ROWS_FOR_ALL_LANES)
        lanes = max(min(lanes, len(bands.rows) * ceil_div(self._capacity, columns)), 1)
        tiles = _Runs(-((bands.first_key - bands.end_key) // columns))

        def step(number: Array, state: _Softmax) -> _Softmax:
            band, span = tiles.find(number * lanes + jnp.arange(lanes, dtype="int32"))
            own = _Bands(*(each[band] for each in bands))
            return self._visit(state, band, own._replace(first_key=own.first_key + span * columns), height, columns)

        return lax.fori_loop(jnp.int32(0), -(-tiles.total // lanes), step, state)

    def _visit(self, state: _Softmax, band: Array, own: _Bands, height: int, columns: int) -> _Softmax:
        shape, factor, lanes = self._problem.shape, self._problem.pairs.factor, len(band)
        lane, row, column = (jnp.arange(count, dtype="int32") for count in (lanes, height, columns))
        key, token = own.first_key[:, None] + column, own.token[:, None] + row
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
            each.reshape(-1, 1, 1, 1) for each in (own.sequence - lane, own.position, own.first_key)
        )
        logits = self._tile((item, 0, first_row, first_column), size).logits(dot)
        logits = jnp.where(in_use[:, None, None], logits, -jnp.inf)

        # Lanes of one band are joined by selection: a product would spread one sequence's NaN to the others.
        together = (band[:, None] == band).reshape(lanes, lanes, 1, 1, 1)
        old = _Softmax(*map(by_head, state))
        shift = jnp.maximum(old.shift, jnp.where(together, logits.max(-1, keepdims=True), -jnp.inf).max(1))
        p, decay = jnp.exp(factor * (logits - shift)), jnp.exp(factor * (old.shift - shift))
        earlier = decay * old.total
        total = earlier + jnp.where(together, p.sum(-1, keepdims=True), 0).sum(1)
        share = 1 / jnp.where(total == 0, 1, total)
        # In float16 no sum overflows, but small weights would vanish.
        before, after = (1, share) if dtype == "float16" else (share, 1)
        weights, values = (before * p).reshape(*grouped, columns), v[..., : self._value_width]
        out = product(_WEIGHING, weights, values, dtype)
        if height > 1 or self._problem.hides_keys:
            counts = (logits != -jnp.inf).reshape(weights.shape)
            out = lax.cond(jnp.isfinite(out).all(), lambda: out, lambda: _with_care(weights, counts, values, dtype))
        more = jnp.where(together, out.reshape(old.out.shape).astype(p.dtype), 0).sum(1)
        out = earlier * share * old.out + after * more
        is_first = (lane == 0) | (band != jnp.roll(band, 1))
        token = jnp.where(is_first[:, None] & (row < own.rows[:, None]), token, len(self._q))
        news = (jnp.swapaxes(each, 1, 2) for each in (out, shift, total))
        return _Softmax(*(whole.at[token].set(new, mode="drop") for whole, new in zip(state, news, strict=True)))


def _with_care(weights: Array, counts: Array, values: Array, dtype: Any) -> Array:
    """The product over the pairs that count. In a plain one the others add 0 · value, which may be NaN."""
    values = values.astype(dtype)
    rises, falls = (product(_WEIGHING, counts, ~side, dtype) > 0 for side in (values < jnp.inf, values > -jnp.inf))
    finite = product(_WEIGHING, weights, jnp.where(jnp.isfinite(values), values, 0), dtype)
    return finite + jnp.where(rises, jnp.inf, 0) - jnp.where(falls, jnp.inf, 0)


def _common(q: Array, cache: Cache) -> Any:
    """A dtype that holds both the queries and the pages. Any of 16 bits holds those of 8."""
    return jnp.result_type(q, *(each for each in jax.tree.leaves(cache[:2]) if each.dtype.itemsize > 1))


class _Runs:
    """Runs of these lengths, laid end to end."""

    def __init__(self, lengths: Array) -> None:
        self._starts = jnp.cumsum(lengths, dtype="int32") - lengths
        self.total = self._starts[-1] + lengths[-1]

    def find(self, numbers: Array) -> tuple[Array, Array]:
        """The run that each number falls in, and how far into it. The last run takes all that lie beyond."""
        method = "compare_all" if len(numbers) * len(self._starts) <= 2**20 else "scan"
        run = jnp.searchsorted(self._starts, numbers, side="right", method=method).astype("int32") - 1
        return run, numbers - self._starts[run]


class Append(Routine):
    tracks_varying_axes = False

    def run(self, problem: Layout, config: Config, *arrays: Any) -> tuple[Any, Any]:
        cache, sequences, k, v = arrays
        place, k, v = storage.destinations(cache, sequences, k, v)
        return storage.write(cache, problem, place, k, v, accumulator(k.dtype if v is None else jnp.result_type(k, v)))
