"""Checking the arguments of calls on a paged KV cache, and bringing each into one form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernfold._attention.backends import turboquant
from kernfold._attention.backends.storage import Pages
from kernfold._attention.backends.turboquant import TurboQuantPages
from kernfold._attention.calls import dense_arguments, paged_mistakes
from kernfold._attention.calls.dense_arguments import MOST_TOKENS
from kernfold._attention.problems.paged import Cache, Layout, Sequences
from kernfold._core.errors import ValidationError
from kernfold._core.jax import arguments, internals
from kernfold._core.options import FLOAT_DTYPES
from kernfold._core.runtime.arrays import NumpyArray

_PAGE_DTYPES = (*FLOAT_DTYPES, "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "int8")


def cache(
    keys: object, values: object, k_scale: object, v_scale: object, interleaved: object
) -> tuple[Cache[Pages], Layout]:
    layout: Layout = "latent" if values is None else "separate"
    k_pages, v_pages = _pages("k_pages", keys), None
    if arguments.flag("interleaved", interleaved):
        layout = "interleaved"
        if values is not None or k_pages.shape[2] % 2:
            raise ValidationError(
                "With interleaved=True, k_pages is (P, page_size, 2G, D), ordered K0, V0, K1, V1, and v_pages is None. "
                f"Got k_pages {k_pages.shape}{'' if values is None else ', and v_pages too'}."
            )
    elif values is not None:
        v_pages = _pages("v_pages", values)
        if k_pages.shape[:3] != v_pages.shape[:3]:
            raise ValidationError(
                f"k_pages has shape {k_pages.shape} and v_pages {v_pages.shape}. "
                "Expected (P, page_size, G, D) and (P, page_size, G, Dv)."
            )
    heads = key_heads(k_pages, layout)
    v_scale = k_scale if layout == "latent" and v_scale is None else v_scale
    of_values = k_pages if v_pages is None else v_pages
    for name, scale, pages in (("k_scale", k_scale, k_pages), ("v_scale", v_scale, of_values)):
        if scale is None and getattr(pages, "dtype", None) == "int8":
            raise ValidationError(
                f"The pages are int8, but {name} is None. Pass the size of one step, such as the largest magnitude "
                f"over 127, to both append_pages and paged_attention. For whole numbers, pass {name}=1."
            )
    return Cache(k_pages, v_pages, _scale("k_scale", k_scale, heads), _scale("v_scale", v_scale, heads)), layout


def key_heads(k_pages: Pages, layout: Layout) -> int:
    return k_pages.shape[2] // (2 if layout == "interleaved" else 1)


def _pages(name: str, value: object) -> Pages:
    pages: Pages
    if isinstance(value, TurboQuantPages):
        pages = TurboQuantPages(*(arguments.array(name, field) for field in value))
        if not turboquant.is_intact(pages):
            raise ValidationError(
                f"{name} holds {', '.join(f'{each.dtype}{list(each.shape)}' for each in pages)}, which is not what "
                "kf.turboquant_pages gave. Leave these pages out of casts and slices of a whole pytree."
            )
    else:
        pages = arguments.array(name, value)
        if pages.dtype.name not in _PAGE_DTYPES:
            raise ValidationError(
                f"{name} has dtype {pages.dtype}. Expected one of {', '.join(_PAGE_DTYPES)}, or kf.turboquant_pages."
            )
    if len(pages.shape) != 4 or 0 in pages.shape[1:]:
        raise ValidationError(
            f"{name} has shape {pages.shape}. Expected (P, page_size, G, D), with the last three at least 1."
        )
    return pages


def _scale(name: str, value: object, heads: int) -> Array | None:
    if value is None:
        return None
    scale = arguments.array(name, value, "float", "integer")
    if scale.shape not in ((), (1,), (heads,)):
        raise ValidationError(f"{name} has shape {scale.shape}. Expected one number, or (G,) = ({heads},).")
    dtype = "float64" if scale.dtype == "float64" else "float32"
    least, most = float(np.finfo(dtype).tiny), float(np.finfo(dtype).max)

    def require(concrete: NumpyArray) -> None:
        if not all(least <= float(each) <= most for each in concrete.flat):
            raise ValidationError(f"{name} is {concrete}. Expected positive, finite numbers in the range of {dtype}.")

    arguments.when_known(require, value)
    return jnp.broadcast_to(scale.astype(dtype), (heads,))


def tokens(name: str, value: object, expected: str) -> Array:
    result = dense_arguments.floats(name, value)
    if result.ndim != 3:
        raise ValidationError(
            f"{name} has shape {result.shape}. Expected {expected}: the new tokens of all sequences, end to end."
        )
    return result


def value_width(cache: Cache[Pages], layout: Layout, v_dim: object) -> int:
    width = cache.value_pages.shape[3]
    if layout == "latent" and v_dim is None:
        raise ValidationError(
            "v_pages is None. Pass v_dim if the values are the keys' first components, "
            "or interleaved=True if keys and values alternate along the heads of k_pages."
        )
    given = width if v_dim is None else arguments.size("v_dim", v_dim)
    if given > width or (layout != "latent" and given != width):
        expected = "at most" if layout == "latent" else "None or"
        raise ValidationError(f"v_dim is {given}. Expected {expected} {width}, the head dimension of the pages.")
    return given


class Batch:
    """The sequences of a call. What is concrete is checked, and a mistake in what is traced marks them as lost."""

    def __init__(
        self, cache: Cache[Pages], tokens: int, page_table: object, kv_lengths: object, q_starts: object
    ) -> None:
        page_count, page_size = cache.k_pages.shape[:2]
        table, lengths = _int32("page_table", page_table), _int32("kv_lengths", kv_lengths)
        if table.ndim != 2 or lengths.shape != table.shape[:1]:
            raise ValidationError(
                f"page_table has shape {table.shape} and kv_lengths {lengths.shape}. Expected (B, max_pages) and (B,)."
            )
        self.count, self.capacity = table.shape[0], table.shape[1] * page_size
        if max(self.capacity, tokens) > MOST_TOKENS:
            raise ValidationError(
                f"The call has {tokens} tokens, and a row of page_table holds {self.capacity}. Expected at most 2**30."
            )
        if q_starts is None and tokens != self.count:
            raise ValidationError(
                f"There are {tokens} tokens for {self.count} sequences. Expected one each, or q_starts (B + 1,)."
            )
        starts = None if q_starts is None else _int32("q_starts", q_starts)
        if starts is not None:
            if starts.shape != (self.count + 1,):
                raise ValidationError(f"q_starts has shape {starts.shape}. Expected (B + 1,) = ({self.count + 1},).")
            # Sequences are compared with one another, which an Explicit mesh refuses if they are split.
            table, lengths, starts = map(internals.replicated, (table, lengths, starts))
        self._given = table, lengths, starts
        self.unmarked = (lengths,) if starts is None else (lengths, starts)
        self._limits = paged_mistakes.Limits(page_count, page_size, tokens)
        self._values = page_table, kv_lengths, q_starts
        self._require(_Known.require_bounds)

    def _require(self, check: Callable[..., None], *more: object, **constants: object) -> None:
        """Call a method of `_Known`. Its arguments are arrays, as far as they are known, and then constants."""
        is_packed = self._values[2] is not None

        def run(table: Any, lengths: Any, starts: Any, *more: Any, **sizes: int) -> None:
            starts = starts if is_packed else np.arange(sizes["tokens"] + 1)
            check(_Known(table, lengths, starts, **sizes), *more, **constants)

        arguments.when_known(run, *self._values, *more, **self._limits._asdict(), capacity=self.capacity)

    def to_read(self, reach: Sequence[int | Array]) -> Sequences:
        left, right = reach
        self._require(_Known.require_pages, left=left if isinstance(left, int) else 0)
        return self._sequences((None if isinstance(left, int) and left == MOST_TOKENS else left, right))

    def to_write(self) -> Sequences:
        self._require(_Known.require_pages, left=0)
        self._require(_Known.require_own_slots)
        return self._sequences(None)

    def require_range(self, name: str, new: Array, pages: Pages) -> None:
        """Refuse values that the pages would overflow or flush to 0. It is for a call with no scale."""
        if not isinstance(pages, TurboQuantPages):
            held, given = (jnp.finfo(each.dtype) for each in (pages, new))  # type: ignore[no-untyped-call]
            if held.maxexp < given.maxexp:
                self._require(_Known.require_range, new, name=name, held=held)

    def _sequences(self, reach: paged_mistakes.Reach) -> Sequences:
        table, lengths, starts = self._given
        is_known = all(each is None or arguments.known(each) is not None for each in self._values)
        if is_known and all(isinstance(side, int | None) for side in reach or ()):
            return Sequences(table, lengths, jnp.arange(self.count + 1, dtype="int32") if starts is None else starts)
        return Sequences(table, *paged_mistakes.marked(self._limits, table, lengths, starts, reach))


class _Known:
    """The checks of a batch's values. An array that is traced is None."""

    def __init__(
        self, table: Any, lengths: Any, starts: Any, pages: int, page_size: int, tokens: int, capacity: int
    ) -> None:
        self._table, self._lengths, self._starts = (
            None if each is None else each.astype("int64") for each in (table, lengths, starts)
        )
        self._page_count, self._page_size, self._tokens, self._capacity = pages, page_size, tokens, capacity

    def require_bounds(self) -> None:
        if self._lengths is not None and ((self._lengths < 0) | (self._lengths > self._capacity)).any():
            raise ValidationError(
                f"kv_lengths runs from {self._lengths.min()} to {self._lengths.max()}. Expected lengths from 0 to "
                f"{self._capacity}, which is what {self._capacity // self._page_size} pages of {self._page_size} hold."
            )
        if self._starts is not None and (self._starts[0] or (np.diff(self._starts, append=self._tokens) < 0).any()):
            raise ValidationError(
                f"q_starts is {self._starts}. Expected running totals of each sequence's new tokens, "
                f"from 0 up to at most {self._tokens}."
            )

    def require_range(self, values: NumpyArray | None, name: str, held: Any) -> None:
        if values is None or self._lengths is None or self._starts is None:
            return
        is_written = np.repeat(self._lengths > 0, np.diff(self._starts))
        sizes = abs(values[: len(is_written)][is_written].astype(np.promote_types(values.dtype, "float32")))
        largest = sizes.max(initial=0, where=np.isfinite(sizes))
        if largest > float(held.max) or 0 < largest <= float(held.smallest_subnormal) / 2:
            raise ValidationError(
                f"The largest magnitude in {name} is {largest:g}, but {held.dtype} pages hold those from "
                f"{float(held.smallest_subnormal):g} to {float(held.max):g}. "
                f"Pass {name}_scale to both append_pages and paged_attention, or use wider pages."
            )

    def require_pages(self, left: int) -> None:
        """Check the pages of the new tokens, and of `left` positions before them. Other entries may hold anything."""
        if self._table is None or self._lengths is None or self._starts is None:
            return
        counts, page = np.diff(self._starts)[:, None], np.arange(self._table.shape[1])
        first, end = self._lengths[:, None] - counts - left, self._lengths[:, None]
        in_use = (counts > 0) & (first < (page + 1) * self._page_size) & (page * self._page_size < end)
        for sequence, entry in np.argwhere(in_use & ((self._table < 0) | (self._table >= self._page_count))):
            raise ValidationError(
                f"page_table[{sequence}, {entry}] is {self._table[sequence, entry]}, and sequence {sequence} uses it, "
                f"with a length of {self._lengths[sequence]}. Expected one of the {self._page_count} pages, from 0."
            )

    def require_own_slots(self) -> None:
        """Each new token needs a position, and a slot that no other takes. An empty sequence is idle."""
        if self._lengths is None or self._starts is None:
            return
        counts = np.where(self._lengths == 0, 0, np.diff(self._starts))
        for at in np.flatnonzero(counts > self._lengths):
            raise ValidationError(
                f"Sequence {at} has {counts[at]} new tokens, but a length of {self._lengths[at]}. "
                "kv_lengths counts the new tokens too, so add them to it first."
            )
        if self._table is None:
            return
        sequence = np.repeat(np.arange(len(counts)), counts)
        position = (self._lengths - counts.cumsum())[sequence] + np.arange(len(sequence))
        page, slot = self._table[sequence, position // self._page_size], position % self._page_size
        slots, writers = np.unique(page * self._page_size + slot, return_counts=True)
        for shared in slots[writers > 1]:
            raise ValidationError(
                f"Several new tokens go to slot {shared % self._page_size} of page {shared // self._page_size}. "
                "Give each sequence its own copy of a shared page before appending to it."
            )


def _int32(name: str, value: object) -> Array:
    """Clipping what has 32 bits already would only add a launch."""
    if isinstance(value, jax.Array) and value.dtype == "int32":
        return arguments.array(name, value)
    return arguments.clipped(name, value, -1, 2**31 - 1)


def reach(causal: bool, window: object) -> list[int | Array]:
    """Return how far a query sees to its left and to its right, each a number or a traced scalar."""

    def within(side: int | Array | None, most: int) -> int | Array:
        if isinstance(side, int | None):
            return most if side is None else min(side, most)
        return arguments.clipped("window", side, -MOST_TOKENS, most)

    return list(map(within, dense_arguments.window(window), (MOST_TOKENS, 0 if causal else MOST_TOKENS)))
