"""The kernels of `plan.py` in Triton's language. This file is not imported: it needs constants and a function.

A row of the plan belongs to an own tile, which is one of keys if BY_KEYS and else one of queries, and lists the other
side's tiles. OWN and OTHER each hold the size of such a tile, and that size padded to a power of 2. `counts` are the
numbers of heads, of own tiles and of other tiles.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def tokens(tiles, side: tl.constexpr):
    """A tile that is no power of 2 repeats its last token."""
    steps = tl.arange(0, side[1])[None, :]
    return tiles * side[0] + (steps if side[0] == side[1] else tl.minimum(steps, side[0] - 1))


@jit
def attention_pack_mask(captured, counts, kinds, bits):
    """A program evaluates `keep` on one tile. `Hopper.load_bits` describes the order of the bits."""
    heads, own_tiles, other_tiles = counts
    other, own = tl.program_id(0) % other_tiles, tl.program_id(0) // other_tiles % own_tiles
    unit = tl.program_id(0) // other_tiles // own_tiles
    others, place = tokens(other, OTHER), tl.arange(0, OTHER[1])[None, :]
    words = bits + ((unit.to(tl.int64) * other_tiles + other) * own_tiles + own) * (OWN[0] * WORDS * 4)
    found = tl.full((STEP * WORDS, 4), 0, tl.int32)
    for start in range(0, OWN[0], STEP):
        owns = own * OWN[0] + start + tl.arange(0, STEP)[:, None]
        kept = keep(captured, unit // heads, unit % heads, others if BY_KEYS else owns, owns if BY_KEYS else others)
        shifted = tl.broadcast_to(kept, (STEP, OTHER[1])).to(tl.int32) << (place % 128 // 8 * 2 + place % 2)
        packed = tl.sum(tl.sum(tl.reshape(shifted, (STEP * WORDS, OTHER[1] // WORDS // 8, 4, 2)), 3), 1)
        tl.store(words + start * WORDS * 4 + tl.arange(0, STEP * WORDS)[:, None] * 4 + tl.arange(0, 4)[None, :], packed)
        found |= tl.where(packed != 0, 1, 0) | tl.where(packed != ALL_BITS, 2, 0)
    ever, always = tl.max(found & 1) != 0, tl.max(found & 2) == 0
    at = other * own_tiles + own if BY_KEYS else own * other_tiles + other
    tl.store(kinds + unit.to(tl.int64) * own_tiles * other_tiles + at, kind_from(always, ever).to(tl.int8))


@jit
def kind_from(always, ever):
    return tl.where(always, FULL, tl.where(ever, PARTIAL, EMPTY))


@jit
def find_tiles(counts):
    """This program's item and head as one number, and its own tiles."""
    blocks = (counts[1] + OWN_TILES - 1) // OWN_TILES
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * OWN_TILES + tl.arange(0, OWN_TILES)


@jit
def find_visits(captured, counts, unit, own, other):
    """Which tiles are partial and which are full, for all of the GROUP query heads that share the list."""
    heads, own_tiles, other_tiles = counts
    exists, own, other = other < other_tiles, tl.minimum(own, own_tiles - 1), tl.minimum(other, other_tiles - 1)
    sides = tokens(own[:, None], OWN), own[:, None], tokens(other[:, None], OTHER), other[None, :]
    least, greatest = tl.full((OWN_TILES, OTHER_TILES), EMPTY, tl.int32), tl.full((OWN_TILES, OTHER_TILES), 0, tl.int32)
    for member in range(GROUP):
        always, ever = bounds(captured, unit // heads, unit % heads * GROUP + member, *sides)
        least, greatest = tl.minimum(least, kind_from(always, ever)), tl.maximum(greatest, kind_from(always, ever))
    kinds = tl.where(exists[None, :], tl.where(least == greatest, least, PARTIAL), EMPTY)
    return (kinds == PARTIAL).to(tl.int32), (kinds == FULL).to(tl.int32)


@jit
def count_visits(captured, counts, unit, own):
    partial, full = tl.full((OWN_TILES,), 0, tl.int32), tl.full((OWN_TILES,), 0, tl.int32)
    for start in range(0, counts[2], OTHER_TILES):
        is_partial, is_full = find_visits(captured, counts, unit, own, start + tl.arange(0, OTHER_TILES))
        partial, full = partial + tl.sum(is_partial, 1), full + tl.sum(is_full, 1)
    return partial, partial + full


@jit
def attention_count_visits(captured, counts, totals):
    unit, own = find_tiles(counts)
    partial, count = count_visits(captured, counts, unit, own)
    pairs = totals + (unit.to(tl.int64) * counts[1] + own) * 2
    tl.store(pairs, partial, own < counts[1])
    tl.store(pairs + 1, count, own < counts[1])


@jit
def rows_ahead(own, count, rivals, their_counts, own_tiles):
    """How many of the rivals come before each own tile."""
    lead = tl.maximum(their_counts, 1)[None, :] - tl.maximum(count, 1)[:, None]
    is_ahead = (lead > 0) | ((lead == 0) & (rivals[None, :] < own[:, None]))
    return tl.sum((is_ahead & (rivals < own_tiles)[None, :]).to(tl.int32), 1)


@jit
def attention_list_visits(captured, counts, totals, table):
    """Write the table of `tiles.visits`. `totals` is empty if one program has all the own tiles of a head."""
    unit, own = find_tiles(counts)
    own_tiles, other_tiles, exists = counts[1], counts[2], own < counts[1]
    if len(totals) == 0:
        partial, count = count_visits(captured, counts, unit, own)
        rank = rows_ahead(own, count, own, count, own_tiles)
    else:
        pairs, rank = totals[0] + unit.to(tl.int64) * own_tiles * 2, tl.full((OWN_TILES,), 0, tl.int32)
        partial, count = tl.load(pairs + 2 * own, exists, 0), tl.load(pairs + 2 * own + 1, exists, 0)
        for start in range(0, own_tiles, 256):
            rivals = start + tl.arange(0, 256)
            rank += rows_ahead(own, count, rivals, tl.load(pairs + 2 * rivals + 1, rivals < own_tiles, 0), own_tiles)
    row = table + (unit.to(tl.int64) * own_tiles + rank) * (FIRST_VISIT + other_tiles)
    tl.store(row + TILE, own, exists)
    tl.store(row + PARTIAL_COUNT, tl.maximum(partial, 1), exists)
    tl.store(row + COUNT, tl.maximum(count, 1), exists)
    partial_before, full_before = tl.full((OWN_TILES,), 0, tl.int32), tl.full((OWN_TILES,), 0, tl.int32)
    for start in range(0, other_tiles, OTHER_TILES):
        other = start + tl.arange(0, OTHER_TILES)
        is_partial, is_full = find_visits(captured, counts, unit, own, other)
        partials = partial_before[:, None] + tl.cumsum(is_partial, 1) - is_partial
        fulls = full_before[:, None] + tl.cumsum(is_full, 1) - is_full
        at = tl.where(is_full != 0, partial[:, None] + fulls, count[:, None] + other[None, :] - partials - fulls)
        at = FIRST_VISIT + tl.where(is_partial != 0, partials, at)
        tl.store(row[:, None] + at, other[None, :], exists[:, None] & (other < other_tiles)[None, :])
        partial_before, full_before = partial_before + tl.sum(is_partial, 1), full_before + tl.sum(is_full, 1)
