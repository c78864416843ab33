"""Finding the sequences of a paged call that have lost keys or tokens, when traced input allows no error."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._attention.calls.dense_arguments import MOST_TOKENS

# Up to this many sequences are compared pairwise in one launch, where a running maximum takes several.
_MOST_COMPARED = 1024
# How far a query sees to its left, which is None if that side is open, and to its right. A write has None.
Reach = tuple[int | Array | None, int | Array] | None


class Limits(NamedTuple):
    pages: int
    page_size: int
    tokens: int


@functools.partial(jax.jit, static_argnums=0)
def marked(limits: Limits, table: Array, lengths: Array, starts: Array | None, reach: Reach) -> tuple[Array, Array]:
    """Return `Sequences`' marked lengths and starts."""
    lengths = jnp.clip(lengths, 0, MOST_TOKENS + 1)
    ordered = jnp.arange(limits.tokens + 1, dtype="int32") if starts is None else _running_maximum(starts)
    ordered = jnp.clip(ordered, 0, limits.tokens)
    counts, left = 1 if starts is None else jnp.diff(ordered), 0 if reach is None else reach[0]
    is_active = (counts > 0) & (lengths > 0)
    position = jnp.arange(table.shape[1], dtype="int32")[None] * limits.page_size
    in_use = position < lengths[:, None]
    is_wrong = (lengths > table.shape[1] * limits.page_size) | (counts > lengths if reach is None else reach[1] < 0)
    if left is not None:
        in_use &= (lengths - counts - jnp.maximum(left, 0))[:, None] < position + limits.page_size
        is_wrong |= left < 0
    # Either form is one launch. As an unsigned number, a negative page is too large.
    pages = jnp.where(in_use, table.astype("uint32"), 0)
    if starts is None:
        is_lost = is_active & (is_wrong | (pages.max(1, initial=0) >= limits.pages))
    else:
        reasons = [is_active[:, None] & each for each in (is_wrong[:, None], pages >= limits.pages)]
        is_lost = jnp.concatenate([*reasons, *_doubts(starts, ordered, lengths > 0, limits.tokens)], 1).any(1)
    return jnp.where(is_lost, ~lengths if reach is None else ~0, lengths), ordered


def _doubts(starts: Array, ordered: Array, is_active: Array, tokens: int) -> list[Array]:
    """Return conditions with a row for each sequence, of which any is true if `starts` leaves its tokens in doubt."""
    sequence, has_moved = jnp.arange(is_active.shape[0]), starts != ordered
    # The tokens of an idle sequence are padding.
    claims = is_active & (starts[:-1] != starts[1:])
    is_wrong = (claims & (has_moved[:-1] | has_moved[1:])) | ((sequence == 0) & (starts[0] > 0))
    # The first tokens that later sequences claim.
    lowest = jnp.where(claims, jnp.clip(jnp.minimum(starts[:-1], starts[1:]), 0, tokens), tokens)
    if lowest.shape[0] > _MOST_COMPARED:
        later = lax.cummin(jnp.pad(lowest[1:], (0, 1), constant_values=tokens), reverse=True)[:, None]
    else:
        later = jnp.where(sequence[:, None] < sequence[None], lowest[None], tokens)
    return [is_wrong[:, None], (jnp.diff(ordered) > 0)[:, None] & (later < ordered[1:, None])]


def _running_maximum(values: Array) -> Array:
    if values.shape[0] > _MOST_COMPARED:
        return lax.cummax(values)
    return jnp.where(jnp.tri(values.shape[0], dtype=bool), values[None], -(2**31)).max(1, initial=-(2**31))
