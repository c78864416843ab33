"""Keeping a NaN or an infinity in its own segment. A chunk's matmuls would multiply it by 0, and so spread it.

Such entries are replaced by 0, and the outputs that they should have reached are then made NaN.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._recurrences.backends.base import Named, Pair, only, repeated
from kernfold._recurrences.problems import Recurrence

_ONLY_READ = ("q", "r", "C", "z")
_LOGARITHMS = ("log_decay", "w", "dt")


@jax.custom_jvp
def _cleared(array: Array, is_bad: Array) -> Array:
    return jnp.where(is_bad, 0, array)


# No cotangent reaches a bad entry, so the gradient needs no pass of its own.
_cleared.defjvp(lambda primals, tangents: (_cleared(*primals), tangents[0]))


def contained(
    run: Callable[[Named, Array], Pair],
    problem: Recurrence,
    tokens: Named,
    states: Array,
    restarts: Array,
) -> Pair:
    """`run(tokens, states)`. A fault spoils one head, or all channels of a model that has no heads."""
    batch, length, heads = (*problem.shape[:2], problem.shape[2] if len(problem.shape) == 4 else 1)

    def cleared(array: Array, leading: int, is_logarithm: bool) -> Pair:
        is_bad = ~(array < jnp.inf) if is_logarithm else ~jnp.isfinite(array)
        found = is_bad.any(range(leading + (heads > 1), array.ndim))
        return _cleared(array, is_bad), repeated(found, heads, leading) if heads > 1 else found[..., None]

    states, spoils_first = cleared(states, 1, problem.model == "rwkv4")
    clean, written, read = {}, *jnp.zeros((2, batch, length, heads), bool)
    for name, array in tokens.items():
        clean[name], found = cleared(array, 2, name in _LOGARITHMS or (problem.model, name) == ("rwkv4", "k"))
        written, read = (written, read | found) if name in _ONLY_READ else (written | found, read)

    # Both kinds of event get a time, and a state is spoiled if the latest is a fault, which is odd.
    time = 2 * jnp.arange(length, dtype="int32")[None, :, None]
    events = jnp.where(written, time + 1, jnp.where(restarts[..., None], time, spoils_first[:, None].astype("int32")))
    is_spoiled = lax.cummax(events, 1) % 2 == 1
    out, last = run(clean, states)
    if heads == 1:
        is_spoiled, read = is_spoiled[..., 0], read[..., 0]
    return only(~(is_spoiled | read), out, jnp.nan), only(~is_spoiled[:, -1], last, jnp.nan)
