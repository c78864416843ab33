"""A call on a paged KV cache: what is static in it, and its arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, Literal, NamedTuple, TypeVar

from kernfold._attention.problems.dense import Attention, Shape
from kernfold._core.ir import graph

if TYPE_CHECKING:
    from jax import Array

# Values have pages of their own, alternate with the keys along the heads, or are the keys' first components (MLA).
Layout = Literal["separate", "interleaved", "latent"]
# int8 has no NaN, so a key that starts with these components stands for one. No real data swings so.
NAN_MARK = (-128, 126, -126, 124, -124, 122, -122, 120)
# A shorter mark could not be told from data.
MIN_MARK = 4
Stored = TypeVar("Stored", covariant=True)


class Paged(NamedTuple):
    pairs: Attention  # It is located. The item is a sequence, and i and j are positions within it.
    shape: Shape
    layout: Layout
    is_decode: bool  # Each sequence is known to have one new token.
    is_banded: bool  # `causal` and `window` alone say which pairs count.

    @property
    def hides_keys(self) -> bool:
        """Whether a token may leave out a key within its reach: by a mask, by dropout, or by a logit of -inf."""
        ops = {node.op for node in graph.walk([self.pairs.logit]) if node.axes}
        # Scaling and capping the product give no -inf.
        return not (self.is_banded and self.pairs.weight.equals(1) and ops <= {"dot", "mul", "div", "tanh"})


class Cache(NamedTuple, Generic[Stored]):
    k_pages: Stored  # (P, page_size, G, D), or TurboQuantPages
    v_pages: Stored | None  # None unless the layout is "separate"
    k_scale: Array | None  # (G,)
    v_scale: Array | None

    @property
    def value_pages(self) -> Stored:
        return self.k_pages if self.v_pages is None else self.v_pages

    @property
    def sides(self) -> list[Stored]:
        """The key pages, and the value pages if they are apart."""
        return [self.k_pages] if self.v_pages is None else [self.k_pages, self.v_pages]


class Sequences(NamedTuple):
    """These are all int32, and within the stated ranges whatever the caller passed."""

    table: Array  # (B, max_pages). Only the entries that a call reads are known to be pages
    marked_lengths: Array  # (B,), with the bits of a lost sequence's inverted
    starts: Array  # (B + 1,), ascending, from 0 to the number of tokens

    @property
    def is_lost(self) -> Array:
        """For each, whether a traced mistake has lost some of its keys or tokens, so that it gets NaN."""
        return self.marked_lengths < 0

    @property
    def lengths(self) -> Array:
        """They run from 0 to 2**30 + 1, and are 0 for a lost sequence that is to be read."""
        return self.marked_lengths ^ (self.marked_lengths >> 31)
