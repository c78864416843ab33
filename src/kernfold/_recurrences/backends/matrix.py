"""The chunkwise parallel form of every recurrence whose state is a matrix that decays by rows.

    S_t = diag(exp g_t) S_{t-1} + k_t v_tᵀ + b_t (S_{t-1}ᵀ a_t)ᵀ

Within a chunk, each token's reading of the state is a sum over the tokens before it, so the work is matmuls. Where
what is written depends on such a reading, as in the delta rule, the chunk's readings solve one triangular system. That
is the WY representation, and the system's inverse is the UT transform.

Every decay here is the exponential of a sum of g over exactly the tokens between two places. A quotient of cumulative
decays would overflow, and a difference of cumulative sums would round a weak decay away after a strong one.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpy.typing import NDArray

from kernfold._recurrences.backends.base import FORGET, LEAST_SCORE, MOST_RESULT, Named, Pair, normalized, repeated
from kernfold._recurrences.backends.chunks import Core
from kernfold._recurrences.backends.pointwise import pointwise, reading, times

_HEADS = -3


def _exact(a: ArrayLike, b: ArrayLike) -> Array:
    return jnp.matmul(a, b, precision="highest")


def _halves(chunk: int) -> NDArray[np.bool_]:
    """Entry (level, i, j) says whether i is in the second half and j in the first of one block of 2, 4, 8... tokens.

    Each pair with j < i is at exactly one level.
    """
    i, j = np.indices((chunk, chunk))
    return np.stack([(i > j) & ((i ^ j) >> level == 1) for level in range(chunk.bit_length() - 1)])


@jax.custom_jvp
def _ut_transform(lower: Array) -> Array:
    """Return (I - tril(lower, -1))⁻¹, by joining blocks. A series of powers would cancel badly."""

    def join(inverse: Array, level: ArrayLike) -> tuple[Array, None]:
        return inverse + _exact(_exact(inverse, jnp.where(level, lower, 0)), inverse), None

    levels = _halves(lower.shape[-1])
    return lax.scan(join, np.eye(lower.shape[-1], dtype=lower.dtype) + jnp.where(levels[0], lower, 0), levels[1:])[0]


@_ut_transform.defjvp
def _ut_transform_jvp(primals: tuple[Array], tangents: tuple[Array]) -> Pair:
    inverse = _ut_transform(*primals)
    return inverse, _exact(_exact(inverse, jnp.tril(tangents[0], -1)), inverse)


def _is_extreme(vectors: Array) -> Array:
    """Say whether each is so tiny or so huge that a score of two such may be."""
    size = abs(lax.stop_gradient(vectors)).max(-1, keepdims=True)
    return (size > MOST_RESULT**0.5) | ((size > 0) & (size < LEAST_SCORE**0.5))


class _Decays:
    """The decays within chunks. A reader with `lag` 0 sees the state after its own token, and with 1 before it."""

    def __init__(self, log_decay: Array | None, chunk: int, heads: int, precision: str) -> None:
        self.log_decay = None if log_decay is None else jnp.maximum(log_decay, FORGET)
        self.chunk, self.heads, self.precision = chunk, heads, precision
        self.i, self.j = np.indices((chunk, chunk))

    def _over(self, tokens: NDArray[np.bool_]) -> Array:
        """The decay over each set of tokens, which is a row of a boolean matrix."""
        assert self.log_decay is not None
        return jnp.exp(_exact(tokens.astype(self.log_decay.dtype), self.log_decay))

    def _scaled(self, array: Array, tokens: NDArray[np.bool_]) -> Array:
        array = repeated(array, self.heads, _HEADS)
        return array if self.log_decay is None else array * self._over(tokens)

    def from_start(self, reader: Array, lag: int) -> Array:
        return self._scaled(reader, self.j <= self.i - lag)

    def to_end(self, key: Array) -> Array:
        return self._scaled(key, self.j > self.i)

    def whole(self) -> Array | None:
        return None if self.log_decay is None else jnp.exp(self.log_decay.sum(-2))[..., None]

    def scores(self, reader: Array, key: Array, lag: int) -> Array:
        """Entry (i, j) says how much of what token j writes along its key is seen by token i's reader."""
        if self.log_decay is not None and self.log_decay.shape[-1] > 1:
            reader, key = (repeated(each, self.heads, _HEADS) for each in (reader, key))
            return self._scores_by_channel(reader, key, lag)
        distinct = math.lcm(reader.shape[_HEADS], key.shape[_HEADS])
        reader, key = (repeated(each, distinct, _HEADS) for each in (reader, key))
        scores = repeated(jnp.matmul(reader, key.mT, precision=self.precision), self.heads, _HEADS)
        if self.log_decay is not None:
            until_reader = jnp.where(self.j <= self.i - lag, self.log_decay.mT, 0)
            scores *= jnp.exp(_exact(until_reader, (self.i > self.j).astype(scores.dtype)))
        return jnp.where(self.j <= self.i - lag, scores, 0)

    def _scores_by_channel(self, reader: Array, key: Array, lag: int) -> Array:
        """Cut at the middle of its block, a pair's decay is a factor of the key times one of the reader."""
        i, j = self.i, self.j
        scores = jnp.zeros((), key.dtype) if lag else jnp.where(i == j, (reader * key).sum(-1, keepdims=True), 0)
        for level, pairs in enumerate(_halves(self.chunk)):
            to_middle = (i >> level == j >> level) & np.where((i >> level) % 2, j <= i - lag, j > i)
            factor = self._over(to_middle)
            scores = jnp.where(pairs, jnp.matmul(reader * factor, (key * factor).mT, precision=self.precision), scores)
        return scores


class _Write(NamedTuple):
    """Where a chunk's values go."""

    scores: Array  # into its outputs
    keys: Array  # into the state at its end


class _Chunk(NamedTuple):
    queries: Array
    decay: Array | None
    direct: tuple[_Write, Array] | None  # with values that are known beforehand
    # With values that depend on the state. They are inverse @ (offsets + readers @ state), of these three arrays.
    indirect: tuple[_Write, Array, Array, Array] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Matrix(Core):
    """Tokens have q, k and v, and may have g, and either a and b or beta, which makes the write the delta rule's."""

    scale: Array  # of the output
    heads: int = dataclasses.field(metadata={"static": True})
    precision: str = dataclasses.field(metadata={"static": True})
    lag: int = dataclasses.field(metadata={"static": True})  # of q
    transposed: bool = dataclasses.field(metadata={"static": True})  # whether users see the state as (Dv, D)
    normalize_qk: bool = dataclasses.field(metadata={"static": True})

    def load(self, state: Array) -> Array:
        return state.mT if self.transposed else state

    def store(self, state: Array) -> Array:
        return self.load(state)

    def prepare(self, tokens: Named) -> _Chunk:
        tokens = self._normalized(tokens)
        q, k, v = tokens["q"], tokens["k"], repeated(tokens["v"], self.heads, _HEADS)
        for name in "qkab":
            if name in tokens:
                # NaN sends the chunks down the careful path.
                v += jnp.where(repeated(_is_extreme(tokens[name]), self.heads, _HEADS), jnp.nan, 0)
        decays = _Decays(tokens.get("g"), q.shape[-2], self.heads, self.precision)
        write = _Write(decays.scores(q, k, self.lag), decays.to_end(k))
        chunk = _Chunk(decays.from_start(q, self.lag), decays.whole(), (write, v))
        if "beta" in tokens:
            beta = tokens["beta"]
            inverse, readers = _ut_transform(-beta * decays.scores(k, k, 0)), -beta * decays.from_start(k, 0)
            return chunk._replace(direct=None, indirect=(write, inverse, beta * v, readers))
        if "a" in tokens:
            a, b = tokens["a"], tokens["b"]
            write = _Write(decays.scores(q, b, self.lag), decays.to_end(b))
            inverse, offsets = _ut_transform(decays.scores(a, b, 1)), self._dot(decays.scores(a, k, 1), v)
            return chunk._replace(indirect=(write, inverse, offsets, decays.from_start(a, 1)))
        return chunk

    def advance(self, state: Array, prepared: _Chunk) -> Pair:
        writes = [prepared.direct] if prepared.direct else []
        if prepared.indirect:
            write, inverse, offsets, readers = prepared.indirect
            writes.append((write, self._dot(inverse, offsets + self._dot(readers, state))))
        out = self._dot(prepared.queries, state)
        if prepared.decay is not None:
            state *= prepared.decay
        for write, values in writes:
            out += self._dot(write.scores, values)
            state += jnp.einsum("...cd,...ce->...de", write.keys, values, precision=self.precision)
        return state, self.scale * out

    def step(self, state: Array, token: Named) -> Pair:
        x = {name: repeated(array, self.heads, _HEADS) for name, array in self._normalized(token).items()}
        before = state
        if "g" in x:
            # A log decay of -inf drops even a state that has overflowed.
            state = jnp.where(x["g"].mT <= FORGET, 0, times(before, pointwise(jnp.exp, x["g"].mT)))
        state += times(x["k"].mT, times(x["beta"], x["v"] - reading(x["k"], state)) if "beta" in x else x["v"])
        if "a" in x:
            state += times(x["b"].mT, reading(x["a"], before))
        return state, times(self.scale, reading(x["q"], before if self.lag else state))

    def _normalized(self, tokens: Named) -> Named:
        return {**tokens, **{name: normalized(tokens[name]) for name in "qk"}} if self.normalize_qk else tokens

    def _dot(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision=self.precision)
