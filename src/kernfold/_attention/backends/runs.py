"""The tokens of a call as runs, from which the kernels plan their work."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp

from kernfold._attention.problems.paged import Sequences
from kernfold._core.runtime.arrays import Array


class Runs(NamedTuple):
    """Runs of tokens that cover q, each of one sequence. All are vectors, and the integers are int32."""

    sequence: Array
    token: Array  # the first
    tokens: Array
    position: Array  # that of the first token
    first_key: Array  # that any of them may see
    end_key: Array  # at least `first_key`
    is_lost: Array  # whether its results are NaN

    @classmethod
    def of(cls, sequences: Sequences, tokens: int, reach: Array, is_decode: bool) -> Runs:
        lengths, starts, is_lost = sequences.lengths, sequences.starts, sequences.is_lost
        sequence = jnp.arange(len(lengths), dtype="int32")
        if is_decode:
            token, count = sequence, jnp.ones_like(sequence)
        else:
            # The tokens before the first sequence and after the last are runs with no keys. The latter are padding.
            sequence, lengths, token = jnp.pad(sequence, 1), jnp.pad(lengths, 1), jnp.pad(starts, (1, 0))
            count = jnp.pad(starts, (0, 1), constant_values=tokens) - token
            is_lost = jnp.pad(is_lost, 1, constant_values=(True, False))
        position = lengths - count
        return cls(sequence, token, count, position, jnp.clip(position - reach[0], 0, lengths), lengths, is_lost)
