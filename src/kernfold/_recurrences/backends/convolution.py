"""The short causal convolution in plain `jax.numpy`, as a sum of shifted copies.

y_t = activation(bias + w[0] x_{t-W+1} + … + w[W-1] x_t)
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._recurrences.backends.base import Inputs, only
from kernfold._recurrences.backends.pointwise import pointwise, times
from kernfold._recurrences.problems import Recurrence

# A longer filter is a loop, so that compile time stays bounded.
_MOST_UNROLLED = 16


def _rows(inputs: Inputs, dtype: str | jnp.dtype) -> Array:
    """Each row, or each sequence of one token, after its state."""
    x = inputs.tokens["x"]
    return jnp.concatenate([inputs.states.astype(dtype), (x.swapaxes(0, 1) if inputs.packing else x).astype(dtype)], 1)


def _ages(restarts: Array, most: int) -> Array:
    """Count the tokens before each one in its segment. The first segment has `most` more, in the state."""
    at = jnp.arange(restarts.shape[1], dtype="int32")
    return at - lax.cummax(jnp.where(restarts, at, -most), 1)


def _from_states(states: Array, owners: Array, offsets: Array, otherwise: Array) -> Array:
    """An offset below 0 lies before its sequence's first token."""
    found = states.at[owners, (offsets + states.shape[1]).clip(0)].get(mode="clip")
    return only(offsets < 0, found, otherwise.astype(states.dtype))


def convolved(problem: Recurrence, inputs: Inputs) -> Array:
    x, w, packing = inputs.tokens["x"], inputs.weights["w"].astype(problem.accumulator), inputs.packing
    kept, length = w.shape[0] - 1, x.shape[1]
    if packing and packing.starts is not None:
        owners, rows = packing.owners(length), jnp.pad(x[0], ((kept, 0), (0, 0)))
        offsets = jnp.arange(length, dtype="int32") - packing.starts[owners]

        def shifted(tap: Array | int) -> Array:
            own = lax.dynamic_slice_in_dim(rows, tap, length)
            return (_from_states(inputs.states, owners, offsets + (tap - kept), own) if kept else own)[None]
    else:
        rows, restarts = _rows(inputs, jnp.promote_types(x.dtype, inputs.states.dtype)), inputs.restarts
        ages = None if restarts is None else _ages(restarts, kept)

        def shifted(tap: Array | int) -> Array:
            own = lax.dynamic_slice_in_dim(rows, tap, rows.shape[1] - kept, 1).reshape(x.shape)
            return own if ages is None else only(ages >= kept - tap, own)

    def added(tap: Array | int, total: Array) -> Array:
        return total + times(shifted(tap).astype(total.dtype), w[tap])

    total = jnp.broadcast_to(jnp.asarray(inputs.weights.get("bias", 0), problem.accumulator), x.shape)
    if kept < _MOST_UNROLLED:
        for tap in range(kept + 1):
            total = added(tap, total)
    else:
        total = lax.fori_loop(0, kept + 1, jax.checkpoint(added, prevent_cse=False), total)
    return (pointwise(jax.nn.silu, total) if problem.silu else total).astype(problem.dtype)


def last_inputs(inputs: Inputs) -> Array:
    """The state after each row or sequence. It holds 0 for the tokens of an earlier segment."""
    x, states, packing, restarts = inputs.tokens["x"], inputs.states, inputs.packing, inputs.restarts
    kept = states.shape[1]
    if not kept:
        return states
    lags = jnp.arange(kept, 0, -1, dtype="int32")
    if packing and packing.starts is not None:
        at, owners = packing.starts[1:, None] - lags, jnp.arange(states.shape[0], dtype="int32")[:, None]
        return _from_states(states, owners, at - packing.starts[:-1, None], x[0].at[at.clip(0)].get(mode="clip"))
    last = _rows(inputs, states.dtype)[:, -kept:]
    return last if restarts is None else only(lags <= _ages(restarts, kept)[:, -1:] + 1, last)
