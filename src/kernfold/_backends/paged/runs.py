"""The tokens of a call as runs, from which the kernels plan their work."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp

from kernfold._problems.paged import Sequences
from kernfold._runtime.arrays import Array


class Runs(NamedTuple):
    """Runs of tokens that cover q, each of one sequence. All are int32 vectors."""

    sequence: Array
    token: Array  # the first
    tokens: Array
    position: Array  # that of the first token
    first_key: Array  # that any of them may see
    end_key: Array  # at least `first_key`

    @classmethod
    def of(cls, sequences: Sequences, tokens: int, page_size: int, reach: Array, is_decode: bool) -> Runs:
        table, lengths, starts = sequences
        sequence = jnp.arange(len(lengths), dtype="int32")
        if is_decode:
            token, count = sequence, jnp.ones_like(sequence)
        else:
            # The tokens before the first sequence and after the last are runs with no keys, and so give 0.
            sequence, lengths, token = jnp.pad(sequence, 1), jnp.pad(lengths, 1), jnp.pad(starts, (1, 0))
            count = jnp.pad(starts, (0, 1), constant_values=tokens) - token
        end = jnp.minimum(lengths, table.shape[1] * page_size)
        return cls(sequence, token, count, lengths - count, jnp.clip(lengths - count - reach[0], 0, end), end)
