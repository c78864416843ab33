"""What the backends of the recurrences share: the form of a call, and the pool of states."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from kernfold._core.dispatch.backend import Config, Routine
from kernfold._core.jax.indexing import searchsorted
from kernfold._recurrences.backends.pointwise import pointwise, times
from kernfold._recurrences.problems import Recurrence

Named = Mapping[str, Array]
Pair = tuple[Array, Array]

# This stands for a log decay of -inf wherever that could meet a factor of 0. Sums of millions still fit in float32.
FORGET = -1e30
# A chunk's score below this may have lost bits to underflow, which a large value would bring back into range.
LEAST_SCORE = 2.0**-100
# A score or a result above this is large enough to do that to a chunk's decays and other factors.
MOST_RESULT = 2.0**48
# The most by which the rounding of RWKV-4's shift may move its denominator.
MOST_DRIFT = 2.0**30
# `normalize_qk` adds this to the sum of squares.
NORM_EPSILON = 1e-6
# A weight that changes no mean, even in float64.
_LIGHT = 2.0**-64


def least_key(dtype: DTypeLike) -> float:
    """This stands for an RWKV-4 key of -inf, and for the shift of an empty state."""
    return float(jnp.finfo(dtype).min)


def mean_log_decay(time_decay: Array) -> Array:
    """RWKV-4's log decay must stay finite, since padding multiplies it by 0."""
    return -jnp.exp(time_decay.clip(max=math.log(jnp.finfo(time_decay.dtype).max / 2)))


def finite_rates(rates: Array) -> Array:
    """Mamba's A must stay finite when a step of 0 multiplies it, and when a kernel takes it to base 2."""
    return jnp.where(rates == -jnp.inf, FORGET, rates.clip(float(jnp.finfo(rates.dtype).min) * 0.69))


def normalized(vectors: Array) -> Array:
    """Divide by the norm along the last axis. Long vectors are scaled down first, lest their squares overflow."""
    factor = 1 / abs(lax.stop_gradient(vectors)).max(-1, keepdims=True).clip(1, 1 / jnp.finfo(vectors.dtype).tiny)
    vectors *= factor
    squares = times(vectors, vectors).sum(-1, keepdims=True) + NORM_EPSILON * factor * factor
    return times(vectors, pointwise(lax.rsqrt, squares))


class Packing(NamedTuple):
    """Several sequences in one row, each with a slot in a pool of states."""

    starts: Array | None  # (n + 1,), ascending and within the row. None is one token each
    slots: Array  # (n,), within the pool. -1 is none, as for every empty sequence that is not lost
    # (n,), if anything is traced: the sequences that a mistake touches. Their outputs and states become NaN.
    is_lost: Array | None = None

    @property
    def bounds(self) -> Array:
        return jnp.arange(self.slots.shape[0] + 1, dtype="int32") if self.starts is None else self.starts

    def owners(self, length: int) -> Array:
        """Return each token's sequence. That of an unused token is meaningless, but in range."""
        found = searchsorted(self.bounds, jnp.arange(length, dtype="int32"), "right")
        return jnp.clip(found - 1, 0, self.slots.shape[0] - 1)

    def without_unused(self, array: Array) -> Array:
        at = jnp.arange(array.shape[1], dtype="int32")
        return only((at >= self.bounds[0])[None] & (at < self.bounds[-1]), array)

    def read(self, pool: Array) -> Array:
        return only(self.slots >= 0, pool.at[self.slots].get(mode="clip"))

    def write(self, pool: Array, states: Array) -> Array:
        return pool.at[jnp.where(self.slots >= 0, self.slots, pool.shape[0])].set(
            states.astype(pool.dtype), mode="drop"
        )

    def with_losses(self, out: Array, states: Array) -> Pair:
        """NaN is a factor here, so a gradient through it is NaN too."""
        if self.is_lost is None:
            return out, states

        def spoiled(array: Array, is_lost: Array) -> Array:
            factor = jnp.where(is_lost, jnp.nan, 1).astype(array.dtype)
            return times(array, jnp.expand_dims(factor, range(factor.ndim, array.ndim)))

        owners = self.is_lost if self.starts is None else self.is_lost[self.owners(out.shape[1])]
        return spoiled(out, owners[None]), spoiled(states, self.is_lost)

    def slot_table(self) -> Array:
        """A kernel that works in place takes each sequence's slot, and whether it is lost."""
        is_lost = jnp.zeros_like(self.slots) if self.is_lost is None else self.is_lost.astype("int32")
        return jnp.stack([self.slots, is_lost], axis=1)


def only(condition: Array, array: Array, otherwise: Array | float = 0) -> Array:
    """This is `where`, with the condition on the leading axes."""
    return jnp.where(jnp.expand_dims(condition, range(condition.ndim, array.ndim)), array, otherwise)


def repeated(array: Array, count: int, axis: int) -> Array:
    """Repeat each head for the group that shares it, as in GQA, so that there are `count`."""
    return array if array.shape[axis] == count else jnp.repeat(array, count // array.shape[axis], axis)


class Inputs(NamedTuple):
    """`tokens` are (B, T, ...), and `weights` have neither axis. Both go by the names of the operation's arguments."""

    tokens: Named
    weights: Named
    states: Array  # One for each row. With a `Packing`, `run` gets the pool, and `scan` one for each sequence.
    segment_ids: Array | None
    packing: Packing | None

    @property
    def restarts(self) -> Array | None:
        """(B, T), true for each token before which the state is 0."""
        ids = self.segment_ids
        return None if ids is None else jnp.pad(ids[:, 1:] != ids[:, :-1], ((0, 0), (1, 0)))

    def is_empty(self, problem: Recurrence) -> bool:
        return 0 in problem.shape or (self.packing is not None and not self.packing.slots.shape[0])


def _opened(problem: Recurrence, inputs: Inputs) -> Inputs:
    """Replace an empty RWKV-4 state, to which the cores pass no gradient, by one that is too light to matter."""
    if problem.model != "rwkv4" or not problem.ends[0]:
        return inputs
    tokens, weights, states, _, packing = inputs
    key = tokens["k"][0].at[packing.bounds[:-1]].get(mode="clip") if packing else tokens["k"][:, 0]
    shift = lax.stop_gradient(key + jnp.minimum(weights["time_first"], 0) - 1)[:, None]
    is_empty = (states[:, 1:2] == 0) & jnp.isfinite(shift)
    sums = jnp.where(is_empty, states[:, :2], 0)
    factor = jnp.nan_to_num(jnp.exp(states[:, 2:] - shift))
    sums = (sums - lax.stop_gradient(sums)) * lax.stop_gradient(factor) + jnp.array([[[0], [_LIGHT]]], states.dtype)
    return inputs._replace(states=jnp.where(is_empty, jnp.concatenate([sums, shift], 1), states))


class RecurrenceRoutine(Routine):
    def tamed(self, problem: Recurrence, inputs: Inputs) -> list[Inputs]:
        """A state that grew would send the call down the careful path."""

        def stable(name: str, array: Array) -> Any:
            values = np.asarray(array)
            values = -abs(values) if name in ("log_decay", "w", "A", "a") else values
            return (values / values.shape[-1] ** 0.5).astype(array.dtype) if name in ("k", "a", "b") else values

        tokens, weights = ({name: stable(name, array) for name, array in each.items()} for each in inputs[:2])
        return [inputs._replace(tokens=tokens, weights=weights)]

    def run(self, problem: Recurrence, config: Config, inputs: Inputs) -> Pair:
        """Return the output, and the last states or the new pool."""
        state, packing = inputs.states, inputs.packing
        if inputs.is_empty(problem):
            return jnp.zeros(problem.shape, problem.dtype), state
        if packing is None:
            out, last = self.scan(problem, config, _opened(problem, inputs))
            return out.astype(problem.dtype), last.astype(state.dtype)
        tokens = {name: packing.without_unused(array) for name, array in inputs.tokens.items()}
        inputs = inputs._replace(tokens=tokens, states=packing.read(state).astype(problem.accumulator))
        out, last = packing.with_losses(*self.scan(problem, config, _opened(problem, inputs)))
        return packing.without_unused(out.astype(problem.dtype)), packing.write(state, last)

    @abc.abstractmethod
    def scan(self, problem: Recurrence, config: Config, inputs: Inputs) -> Pair:
        """Return the output and the last states. What it gives for unused tokens and empty sequences is dropped."""
