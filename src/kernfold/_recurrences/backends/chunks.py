"""The loop over chunks, for rows and for packed sequences. A `Core` says what happens in one chunk."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.jax.indexing import searchsorted
from kernfold._core.sizes import ceil_div
from kernfold._recurrences.backends.base import Named, Packing, Pair, only
from kernfold._recurrences.backends.careful import with_fallback

# On the careful path, a gradient keeps one state for each run of this many tokens.
_RUN = 64


class Core(abc.ABC):
    """A family of recurrences. A token whose arrays are all 0 must leave the state as it is, since that is padding.

    Tokens may have `restart`, which is 1 where the state before them is 0.
    """

    def load(self, state: Array) -> Array:
        """Convert from the layout that users see to the core's own."""
        return state

    def store(self, state: Array) -> Array:
        return state

    def prepare(self, tokens: Named) -> Any:
        """Do the intra-chunk work, for several chunks at once. Each array is (chunks, B, heads, chunk, size)."""
        return tokens

    @abc.abstractmethod
    def advance(self, state: Array, prepared: Any) -> Pair:
        """Return the state after one chunk, and its output (B, heads, chunk, size)."""

    @abc.abstractmethod
    def step(self, state: Array, token: Named) -> Pair:
        """Do the same for one token in the recurrent form, by `pointwise` functions. It ignores `restart`."""


def over_rows(core: Core, tokens: Named, states: Array, chunk: int, span: int) -> Pair:
    """`tokens` are (B, T, heads, size). A gradient keeps one state for each span of chunks, and computes it again."""
    batch, length = next(iter(tokens.values())).shape[:2]
    chunks = ceil_div(length, chunk)
    spans = ceil_div(chunks, max(span // chunk, 1))
    together = ceil_div(chunks, spans)
    padded = spans * together * chunk

    def cut(array: Array) -> Array:
        array = jnp.pad(array, ((0, 0), (0, padded - length), (0, 0), (0, 0)))
        return array.reshape(batch, spans, together, chunk, *array.shape[2:]).transpose(1, 2, 0, 4, 3, 5)

    def one_span(state: Array, tokens: Named) -> Pair:
        if chunk == 1:
            return _by_token(core, state, tokens)
        return with_fallback(_by_chunk, _by_run, (core, state, tokens))

    body = jax.checkpoint(one_span, prevent_cse=False) if spans > 1 and chunk == 1 else one_span
    last, out = _scan(body, core.load(states), jax.tree.map(cut, tokens))
    out = out.transpose(2, 0, 1, 4, 3, 5)
    return out.reshape(batch, padded, *out.shape[4:])[:, :length], core.store(last)


def _by_chunk(span: tuple[Core, Array, Named]) -> Pair:
    core, state, tokens = span
    return _scan(core.advance, state, core.prepare({name: each.astype(state.dtype) for name, each in tokens.items()}))


def _by_token(core: Core, state: Array, tokens: Named) -> Pair:
    def step(state: Array, token: Named) -> Pair:
        if "restart" in token:
            state = only(token["restart"][:, 0, 0, 0] == 0, state)
        return core.step(state, token)

    return _scan(step, state, {name: each.astype(state.dtype) for name, each in tokens.items()})


def _by_run(span: tuple[Core, Array, Named]) -> Pair:
    """Compute what `_by_chunk` does, token by token."""
    core, state, tokens = span
    count, batch, _, chunk, _ = next(iter(tokens.values())).shape
    count = int(count)
    run = math.gcd(count * chunk, _RUN)

    def cut(array: Array) -> Array:
        return jnp.moveaxis(array, 3, 1).reshape(count * chunk // run, run, batch, array.shape[2], 1, array.shape[4])

    one_run = jax.checkpoint(functools.partial(_by_token, core), prevent_cse=False)
    state, out = _scan(one_run, state, jax.tree.map(cut, tokens))
    return state, jnp.moveaxis(out.reshape(count, chunk, batch, out.shape[3], -1), 1, 3)


def _scan(body: Callable[..., Pair], state: Array, inputs: Any) -> Pair:
    if jax.tree.leaves(inputs)[0].shape[0] > 1:
        return lax.scan(body, state, inputs)
    state, out = body(state, jax.tree.map(lambda array: array[0], inputs))
    return state, out[None]


def over_sequences(core: Core, tokens: Named, states: Array, packing: Packing, chunk: int, span: int) -> Pair:
    """All sequences take their first token in one step, which is the whole of decoding. The longer ones then go on."""
    if packing.starts is None:
        out, states = over_rows(core, {name: each.swapaxes(0, 1) for name, each in tokens.items()}, states, 1, 1)
        return out.swapaxes(0, 1), states
    starts, ends = packing.starts[:-1], packing.starts[1:]
    first, states = over_rows(core, _gathered(tokens, starts, ends, 1), states, 1, 1)
    length = next(iter(tokens.values())).shape[1]
    out = first[packing.owners(length), 0]
    if length > 1:
        rest = functools.partial(_after_the_first, core, tokens, packing, chunk, span)
        out, states = lax.cond((ends - starts > 1).any(), rest, lambda *same: same, out, states)
    return out[None], states


def _gathered(tokens: Named, starts: Array, ends: Array, count: int) -> Named:
    """Gather a row of `count` tokens from each start, padded past its end."""
    at = starts[:, None] + jnp.arange(count, dtype="int32")
    return {name: only(at < ends[:, None], array[0].at[at].get(mode="clip")) for name, array in tokens.items()}


def _after_the_first(
    core: Core, tokens: Named, packing: Packing, chunk: int, span: int, out: Array, states: Array
) -> Pair:
    """Cut the sequences into pieces of `span` tokens, and take those in turn. No piece holds two sequences."""
    length, starts, ends = out.shape[0], packing.bounds[:-1] + 1, packing.bounds[1:]
    counts = (ends - starts + span - 1) // span
    stops = jnp.cumsum(counts, dtype="int32")
    firsts = stops - counts
    most = min(length // span + min(starts.shape[0], length // 2), length - 1)
    piece = jnp.arange(most, dtype="int32")
    owner = jnp.minimum(searchsorted(stops, piece, "right"), starts.shape[0] - 1)
    rank = piece - firsts[owner]

    def one_piece(state: Array, inputs: tuple[Named, Array, Array, Array]) -> tuple[Array, Pair]:
        tokens, opening, is_first, is_used = inputs

        def compute(state: Array) -> Pair:
            row = {name: array[None] for name, array in tokens.items()}
            result, last = over_rows(core, row, jnp.where(is_first, opening, state)[None], chunk, span)
            return last[0], result[0]

        state, result = lax.cond(is_used, compute, lambda state: (state, zeros), state)
        return state, (state, result)

    zeros = jnp.zeros_like(out, shape=(span, *out.shape[1:]))
    pieces = _gathered(tokens, starts[owner] + rank * span, ends[owner], span)
    inputs = pieces, states[owner], rank == 0, piece < stops[-1]
    _, (lasts, results) = lax.scan(jax.checkpoint(one_piece, prevent_cse=False), states[0], inputs)
    sequence = packing.owners(length)
    offset = jnp.arange(length, dtype="int32") - starts[sequence]
    later = results.reshape(most * span, *out.shape[1:]).at[firsts[sequence] * span + offset].get(mode="clip")
    return only(offset >= 0, later, out), only(counts > 0, lasts[stops - 1], states)
