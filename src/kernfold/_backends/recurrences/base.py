"""What the backends of the recurrences share: the form of a call, and the pool of states."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp

from kernfold._backends.base import Config, Routine
from kernfold._runtime.arrays import Array

Named = Mapping[str, Array]

# Stands for a log decay of -inf wherever that could meet a factor of 0. Sums of millions still fit in float32.
FORGET = -1e30
# RWKV-4's bounds, which change no weight: a key outweighs what is forgotten, and exp(time_decay) stays finite.
LEAST_KEY, MOST_TIME_DECAY = -1e20, 60.0


@dataclasses.dataclass(frozen=True)
class Recurrence:
    model: str  # the operation's name
    shape: tuple[int, ...]  # of the output
    dtype: str
    softplus: bool  # whether Mamba's step size goes through it
    # Whether the caller gave the first state, and takes the last. If not, a kernel need not read zeros, or write what
    # is dropped. Wisdom is stored by the repr, and holds either way.
    ends: tuple[bool, bool] = dataclasses.field(default=(True, True), repr=False)

    @property
    def accumulator(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"


class Packing(NamedTuple):
    """Several sequences in one row, each with a slot in a pool of states."""

    starts: Array | None  # (n + 1,), ascending and within the row. None is one token each
    slots: Array  # (n,)

    @property
    def bounds(self) -> Array:
        return jnp.arange(len(self.slots) + 1, dtype="int32") if self.starts is None else self.starts

    def owners(self, length: int) -> Array:
        """Each token's sequence. That of an unused token is meaningless, but in range."""
        found = jnp.searchsorted(self.bounds, jnp.arange(length, dtype="int32"), "right", method="compare_all")
        return jnp.clip(found - 1, 0, len(self.slots) - 1)

    def without_unused(self, array: Array) -> Array:
        at = jnp.arange(array.shape[1], dtype="int32")
        return only((at >= self.bounds[0])[None] & (at < self.bounds[-1]), array)

    def read(self, pool: Array) -> Array:
        """A slot past the pool's end reads as NaN, since a traced one cannot be refused."""
        states = pool.at[jnp.maximum(self.slots, 0)].get(mode="fill", fill_value=jnp.nan)
        return only(self._has_slot, states)

    def write(self, pool: Array, states: Array) -> Array:
        return pool.at[jnp.where(self._has_slot, self.slots, len(pool))].set(states.astype(pool.dtype), mode="drop")

    def turns(self) -> Array:
        """For a kernel that works in place, where sequences that share a slot would race, so the first runs them all.

        For each sequence: its slot, itself if it is the first with that slot, and the next with it. -1 is none.
        """
        at = jnp.arange(len(self.slots), dtype="int32")
        shares = (self.slots[:, None] == self.slots) & self._has_slot[:, None] & self._has_slot
        later = shares & (at[:, None] < at)
        following = jnp.where(later.any(1), later.argmax(1), -1)
        columns = jnp.where(self._has_slot, self.slots, -1), jnp.where(later.any(0), -1, at), following
        return jnp.stack(columns, axis=1).astype("int32")

    @property
    def _has_slot(self) -> Array:
        return (self.slots >= 0) & (jnp.diff(self.bounds) > 0)


def only(condition: Array, array: Array, otherwise: Array | float = 0) -> Array:
    """`where`, with the condition on the leading axes."""
    return jnp.where(jnp.expand_dims(condition, range(condition.ndim, array.ndim)), array, otherwise)


def repeated(array: Array, count: int, axis: int) -> Array:
    """With `count` heads, each group of which shares one of the array's."""
    return array if array.shape[axis] == count else jnp.repeat(array, count // array.shape[axis], axis)


class RecurrenceRoutine(Routine):
    """`tokens` are (B, T, ...), and `weights` have neither axis. Both go by the names of the operation's arguments.

    With a `Packing`, `state` is the pool. The results are the output and the state, or the pool.
    """

    def run(self, problem: Recurrence, config: Config, *arrays: Array) -> tuple[Array, Array]:
        tokens, weights, state, segment_ids, packing = arrays
        if self.is_empty(problem, state, packing):
            return jnp.zeros(problem.shape, problem.dtype), state
        if packing is None:
            restarts = None
            if segment_ids is not None:
                restarts = jnp.pad(segment_ids[:, 1:] != segment_ids[:, :-1], ((0, 0), (1, 0)))
            out, last = self.rows(problem, config, tokens, weights, state, restarts)
            return out.astype(problem.dtype), last.astype(state.dtype)
        tokens = {name: packing.without_unused(array) for name, array in tokens.items()}
        out, last = self.packed(problem, config, tokens, weights, packing.read(state), packing)
        return packing.without_unused(out.astype(problem.dtype)), packing.write(state, last)

    @staticmethod
    def is_empty(problem: Recurrence, state: Array, packing: Packing | None) -> bool:
        return 0 in problem.shape or not state.size or (packing is not None and not len(packing.slots))

    @abc.abstractmethod
    def rows(
        self, problem: Recurrence, config: Config, tokens: Named, weights: Named, states: Array, restarts: Array | None
    ) -> tuple[Array, Array]:
        """One state for each row. It is 0 before each token at which `restarts` (B, T) is true."""

    @abc.abstractmethod
    def packed(
        self, problem: Recurrence, config: Config, tokens: Named, weights: Named, states: Array, packing: Packing
    ) -> tuple[Array, Array]:
        """One state for each sequence. What comes back for unused tokens and empty sequences is dropped."""
