"""A call on a paged cache: what is static in it, and its arrays."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from kernfold._problems.attention import Attention, Shape

# Values have pages of their own, alternate with the keys along the heads, or are the keys' first components.
Layout = Literal["separate", "interleaved", "latent"]


class Paged(NamedTuple):
    pairs: Attention  # located, with the sequence as the item, and positions within it as the row and the column
    shape: Shape
    layout: Layout
    is_decode: bool  # whether each sequence is known to have one token
    is_banded: bool  # whether `causal` and `window` alone say which pairs count


class Cache(NamedTuple):
    k_pages: Any  # (P, page_size, G, D), or TurboQuantPages
    v_pages: Any  # None unless the layout is "separate"
    k_scale: Any  # (G,), or None
    v_scale: Any


class Sequences(NamedTuple):
    """All int32, and within the stated ranges whatever the caller passed."""

    table: Any  # (B, max_pages), with P in place of whatever is no page
    lengths: Any  # (B,), from 0 to 2**30, which may be more than the table holds
    starts: Any  # (B + 1,), ascending, from 0 to the number of tokens
