"""Reading and writing the slots of a paged KV cache, in any layout and format.

A place is a page and a slot within it. The two are never joined into one offset, which could pass 2**31.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from kernfold._attention.backends import turboquant
from kernfold._attention.backends.turboquant import TurboQuantPages
from kernfold._attention.problems.paged import MIN_MARK, NAN_MARK, Cache, Layout, Sequences
from kernfold._core.jax.indexing import searchsorted

Place = tuple[Array, Array]
Pages = Array | TurboQuantPages
# The key pages, and the value pages if they are apart.
BothPages = tuple[Pages, Pages | None]

# Up to this many tokens, comparing all pairs is faster than searching or sorting.
_MOST_COMPARED = 1024


class Operands(NamedTuple):
    """The arrays of a call of paged attention."""

    q: Array  # (tokens, H, D)
    cache: Cache[Pages]
    sequences: Sequences
    reach: Array  # (2,): how far a query sees to its left and to its right
    tables: Sequence[Array]


def locate(
    cache: Cache[Pages], sequences: Sequences, sequence: Array, position: Array, wanted: Array
) -> tuple[Place, Array]:
    """Return the places of these positions, and which are in use. The others get page P, which is out of bounds."""
    count, size = cache.k_pages.shape[:2]
    page = sequences.table.at[sequence, position // size].get(mode="fill", fill_value=count)
    in_use = wanted & (position >= 0) & (position < sequences.lengths[sequence]) & (page >= 0) & (page < count)
    return (jnp.where(in_use, page, count), position % size), in_use


def owners(sequences: Sequences, tokens: int) -> tuple[Array, Array, Array]:
    """Return each new token's sequence, its position there, and whether it has a sequence at all."""
    token, starts = jnp.arange(tokens, dtype="int32"), sequences.starts
    method = "compare_all" if tokens * starts.shape[0] <= _MOST_COMPARED**2 else "scan"
    sequence = searchsorted(starts[1:-1], token, "right", method)
    position = sequences.lengths[sequence] - (starts[sequence + 1] - token)
    return sequence, position, (starts[0] <= token) & (token < starts[-1])


def nan_where_lost(sequences: Sequences, out: Array, lse: Array) -> tuple[Array, Array]:
    """Put NaN in the results of lost sequences' tokens, and of those before the first sequence."""
    sequence, _, is_token = owners(sequences, out.shape[0])
    is_lost = ((is_token & sequences.is_lost[sequence]) | (jnp.arange(out.shape[0]) < sequences.starts[0]))[:, None]
    return jnp.where(is_lost[..., None], jnp.nan, out), jnp.where(is_lost, jnp.nan, lse)


def nan_mark(pages: Pages) -> tuple[int, ...]:
    """Return the components that stand for NaN. There are none unless the pages are int8, and wide enough."""
    return NAN_MARK[: pages.shape[-1]] if _is_int8(pages) and pages.shape[-1] >= MIN_MARK else ()


def _is_int8(pages: Pages) -> bool:
    return not isinstance(pages, TurboQuantPages) and pages.dtype == "int8"


def holds_codes(pages: Pages) -> bool:
    return isinstance(pages, TurboQuantPages) or _is_int8(pages)


def with_nan(keys: Array, mark: tuple[int, ...]) -> Array:
    """Put NaN in place of each float key that starts with the mark."""
    if not mark:
        return keys
    misses = sum(abs(keys[..., at : at + 1] - value) for at, value in enumerate(mark))
    return jnp.where(misses == 0, jnp.nan, keys)


def balanced(q: Array, k_scale: Array | None) -> tuple[Array, Array | None]:
    """A small scale goes with large keys, whose products could overflow. So a power of 2 moves from it into q."""
    if k_scale is None:
        return q, None
    down = jnp.ldexp(jnp.ones_like(k_scale), jnp.minimum(jnp.frexp(k_scale)[1] // 2, 0))
    return q * jnp.repeat(down, q.shape[1] // len(down))[:, None], k_scale / down


def basis(pages: Pages) -> Array | None:
    """Return the matrix that turns what `read` gives into vectors, if these pages need one."""
    return pages.basis if isinstance(pages, TurboQuantPages) else None


def read(cache: Cache[Pages], layout: Layout, place: Place) -> tuple[Array, Array]:
    """Gather keys and values as (..., G, D), before any scale or basis. MLA's values are the whole keys."""
    keys = _read(cache.k_pages, place)
    if layout == "interleaved":
        return keys[..., 0::2, :], keys[..., 1::2, :]
    return keys, keys if layout == "latent" else _read(cache.value_pages, place)


def _read(pages: Pages, place: Place) -> Array:
    if isinstance(pages, TurboQuantPages):
        return turboquant.coordinates(pages._replace(codes=_read(pages.codes, place), norms=_read(pages.norms, place)))
    return pages.at[place].get(mode="fill", fill_value=0)


def destinations(
    cache: Cache[Pages], sequences: Sequences, k: Array, v: Array | None
) -> tuple[Place, Array, Array | None]:
    """Return the new tokens' places, keys and values. A lost sequence, or a slot with two writers, gets NaN."""
    lengths, starts, is_lost = sequences.lengths, sequences.starts, sequences.is_lost
    # A sequence that was left with no token gets one more, to carry the NaN.
    spare = jnp.arange(lengths.shape[0], dtype="int32"), lengths - 1, is_lost & (jnp.diff(starts) == 0)
    sequence, position, is_token = (
        jnp.concatenate(both) for both in zip(owners(sequences, k.shape[0]), spare, strict=True)
    )
    place, in_use = locate(cache, sequences, sequence, position, is_token)
    factor = jnp.where(in_use & (is_lost[sequence] | _is_shared(place)), jnp.nan, 1)[:, None, None]

    def written(new: Array) -> Array:
        # Padding may hold NaN, which would reach the gradients of the scales.
        new = jnp.where(in_use[:, None, None], jnp.pad(new, [(0, lengths.shape[0]), (0, 0), (0, 0)]), 0)
        return new * factor.astype(new.dtype)

    return place, written(k), None if v is None else written(v)


def _is_shared(place: Place) -> Array:
    page, slot = place
    if page.shape[0] <= _MOST_COMPARED:
        return ((page[:, None] == page) & (slot[:, None] == slot)).sum(1, dtype="int32") > 1
    page, slot, order = lax.sort((page, slot, jnp.arange(page.shape[0], dtype="int32")), num_keys=2)
    is_repeat = (jnp.diff(page) == 0) & (jnp.diff(slot) == 0)
    is_shared = jnp.pad(is_repeat, (1, 0)) | jnp.pad(is_repeat, (0, 1))
    return jnp.zeros_like(is_shared).at[order].set(is_shared, unique_indices=True)


def write(cache: Cache[Pages], layout: Layout, place: Place, k: Array, v: Array | None, dtype: str) -> BothPages:
    """Return the key and value pages with these vectors at their places. They are divided by the scales in `dtype`."""
    k = _in_range(cache.k_pages, k.astype(dtype), cache.k_scale)
    if v is None:
        return _write(cache.k_pages, place, k), None
    v = _in_range(cache.value_pages, v.astype(dtype), cache.v_scale)
    if _is_int8(cache.value_pages):  # Only keys are searched for the mark.
        k = jnp.where(jnp.isnan(v).any(-1, keepdims=True), jnp.nan, k)
    if layout == "interleaved":
        return _write(cache.k_pages, place, jnp.stack([k, v], 2).reshape(k.shape[0], *cache.k_pages.shape[2:])), None
    return _write(cache.k_pages, place, k), _write(cache.value_pages, place, v)


def _in_range(pages: Pages, vectors: Array, scale: Array | None) -> Array:
    """Divide by the scale. With one, 8-bit pages saturate finite numbers. All else that does not fit becomes NaN."""
    scaled = vectors
    if scale is not None:
        scaled /= jnp.where((scale != 0) & jnp.isfinite(scale), scale, jnp.nan).astype(vectors.dtype)[:, None]
    if isinstance(pages, TurboQuantPages):
        return scaled
    if pages.dtype.itemsize > 1 or scale is None:
        # As an infinity, a key could get a logit of -inf, and so vanish.
        most = min(_limits(pages.dtype)[1], _limits(scaled.dtype)[1])
        return jnp.where((abs(scaled) > most) & jnp.isfinite(vectors), jnp.nan, scaled)
    return jnp.where(jnp.isfinite(vectors), jnp.clip(scaled, *_limits(pages.dtype)), jnp.nan)


def _limits(dtype: DTypeLike) -> tuple[float, float]:
    limits = jnp.iinfo(dtype) if dtype == "int8" else jnp.finfo(dtype)  # type: ignore[no-untyped-call]
    return float(limits.min), float(limits.max)


def _write(pages: Pages, place: Place, vectors: Array) -> Pages:
    if isinstance(pages, TurboQuantPages):
        codes, norms = turboquant.encode(pages, vectors)
        return pages._replace(codes=_put(pages.codes, place, codes), norms=_put(pages.norms, place, norms))
    if _is_int8(pages):
        marked = jnp.resize(jnp.array(NAN_MARK, vectors.dtype), vectors.shape[-1:])
        vectors = jnp.where(jnp.isnan(vectors).any(-1, keepdims=True), marked, jnp.round(vectors))
    return _put(pages, place, vectors.astype(pages.dtype))


@jax.custom_jvp
def _put(pages: Array, place: Place, rows: Array) -> Array:
    if pages.dtype != "bfloat16" and not pages.dtype.name.startswith("float8"):
        return _scatter(pages, place, rows)
    return lax.platform_dependent(pages, place, rows, cpu=_put_bits, default=_scatter)


@_put.defjvp
def _put_jvp(primals: tuple[Array, Place, Array], tangents: tuple[Array, Place, Array]) -> tuple[Array, Array]:
    place, (change, _, rows) = primals[1], tangents
    if change.dtype != jax.dtypes.float0:
        # JAX transposes a scatter that adds, but not one that overwrites.
        is_written = _scatter(jnp.zeros((*change.shape[:2], 1, 1), bool), place, True)
        change = jnp.where(is_written, 0, change).at[place].add(rows, mode="drop")
    return _put(*primals), change


def _scatter(pages: Array, place: Place, rows: Array | bool) -> Array:
    return pages.at[place].set(rows, mode="drop")


def _put_bits(pages: Array, place: Place, rows: Array) -> Array:
    """On a CPU, XLA widens a whole array of these dtypes to scatter into it. A slice of its bits is set in place."""
    dtype, bits = pages.dtype, f"uint{8 * pages.dtype.itemsize}"
    is_dropped = place[0] >= len(pages)
    order, zero = jnp.argsort(is_dropped), jnp.int32(0)

    def put(number: Array, pages: Array) -> Array:
        at = order[number]
        whole, row = (lax.bitcast_convert_type(each, bits) for each in (pages, rows[at][None, None]))
        corner = place[0][at], place[1][at], zero, zero
        return lax.bitcast_convert_type(lax.dynamic_update_slice(whole, row, corner), dtype)

    return lax.fori_loop(zero, (~is_dropped).sum(dtype="int32"), put, pages)
