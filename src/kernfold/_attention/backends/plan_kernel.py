"""The kernels of `plan.py` in Triton's language. This file is not imported: it needs constants and functions.

A row of the plan belongs to an own tile, which is one of keys if BY_KEYS and else one of queries, and lists the other
side's tiles. ROWS and COLUMNS each hold a tile's side, and that side padded to a power of 2.

The kernels run in this order on the same arguments. `grid` has the numbers of row tiles and of column tiles. Each of
`kinds` has an array as `tiles.kinds` gives it, and its items and heads. The mask is their conjunction: first that of
the packed conditions, and last that of the bounded ones. `plan` has the table, its heads, and room for the counts.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

OWN, OTHER = tl.constexpr(COLUMNS if BY_KEYS else ROWS), tl.constexpr(ROWS if BY_KEYS else COLUMNS)


@jit
def own_first(of_rows, of_columns):
    """It is its own inverse."""
    if BY_KEYS:
        return of_columns, of_rows
    else:
        return of_rows, of_columns


@jit
def tokens(tiles, side: tl.constexpr):
    """A tile that is no power of 2 repeats its last token."""
    steps = tl.arange(0, side[1])[None, :]
    return tiles * side[0] + (steps if side[0] == side[1] else tl.minimum(steps, side[0] - 1))


@jit
def kind_from(always, ever):
    return tl.where(always, FULL, tl.where(ever, PARTIAL, EMPTY))


@jit
def kind_at(source, grid, n, h, row, column):
    pointer, items, heads = source
    unit = tl.minimum(n, items - 1) * heads + tl.minimum(h, heads - 1)
    return pointer + (unit.to(tl.int64) * grid[0] + row) * grid[1] + column


@jit
def place(rows, columns, heads):
    """This program's item, head, row and column."""
    unit = tl.program_id(0) // columns // rows
    return unit // heads, unit % heads, tl.program_id(0) // columns % rows, tl.program_id(0) % columns


@jit
def attention_pack_mask(captured, grid, kinds, bits, plan):
    """A program evaluates `keep` on one tile. `Hopper.load_bits` describes the order of the bits."""
    n, h, row, column = place(grid[0], grid[1], kinds[0][2])
    own, other = own_first(row, column)
    own_tiles, other_tiles = own_first(grid[0], grid[1])
    tile = ((n * kinds[0][2] + h).to(tl.int64) * other_tiles + other) * own_tiles + own
    words = bits[0] + tile * (OWN[0] * WORDS * 4) + tl.arange(0, STEP * WORDS)[:, None] * 4 + tl.arange(0, 4)[None, :]
    at, found = tl.arange(0, OTHER[1])[None, :], tl.full((STEP * WORDS, 4), 0, tl.int32)
    for start in range(0, OWN[0], STEP):
        i, j = own_first(own * OWN[0] + start + tl.arange(0, STEP)[:, None], tokens(other, OTHER))
        kept = tl.broadcast_to(keep(captured, n, h, i, j), (STEP, OTHER[1])).to(tl.int32)
        shifted = tl.reshape(kept << (at % 128 // 8 * 2 + at % 2), (STEP * WORDS, OTHER[1] // WORDS // 8, 4, 2))
        packed = tl.sum(tl.sum(shifted, 3), 1)
        tl.store(words + start * WORDS * 4, packed)
        found |= tl.where(packed != 0, 1, 0) | tl.where(packed != ALL_BITS, 2, 0)
    kind = kind_from(tl.max(found & 2) == 0, tl.max(found & 1) != 0)
    tl.store(kind_at(kinds[0], grid, n, h, row, column), kind.to(tl.int8))


@jit
def attention_bound_mask(captured, grid, kinds, bits, plan):
    """A program takes a square of tiles. One that overhangs repeats the last tile."""
    source = kinds[len(kinds) - 1]
    n, h, row, column = place((grid[0] + SQUARE - 1) // SQUARE, (grid[1] + SQUARE - 1) // SQUARE, source[2])
    rows = tl.minimum(row * SQUARE + tl.arange(0, SQUARE), grid[0] - 1)[:, None]
    columns = tl.minimum(column * SQUARE + tl.arange(0, SQUARE), grid[1] - 1)
    i, j = tokens(rows, ROWS), tokens(columns[:, None], COLUMNS)
    always, ever = bounds(captured, n, h, i, j, rows, columns[None, :])
    tl.store(kind_at(source, grid, n, h, rows, columns[None, :]), kind_from(always, ever).to(tl.int8))


@jit
def find_tiles(grid, plan):
    """This program's item and head, its own tiles, and the numbers of own and of other tiles."""
    own_tiles, other_tiles = own_first(grid[0], grid[1])
    n, head, block, _ = place((own_tiles + OWN_TILES - 1) // OWN_TILES, 1, plan[1])
    return n, head, block * OWN_TILES + tl.arange(0, OWN_TILES), own_tiles, other_tiles


@jit
def find_visits(grid, kinds, n, head, own, other):
    """Which tiles are partial and which are full, for all of the GROUP query heads that share the list."""
    row, column = own_first(own[:, None], other[None, :])
    exists = (row < grid[0]) & (column < grid[1])
    always, ever = exists, tl.full((OWN_TILES, OTHER_TILES), 0, tl.int1)
    for member in range(GROUP):
        is_possible = exists
        for number in tl.static_range(len(kinds)):
            kind = tl.load(kind_at(kinds[number], grid, n, head * GROUP + member, row, column), exists, EMPTY)
            always, is_possible = always & (kind == FULL), is_possible & (kind != EMPTY)
        ever |= is_possible
    return ever.to(tl.int32) - always.to(tl.int32), always.to(tl.int32)


@jit
def count_visits(grid, kinds, n, head, own, other_tiles):
    partial, full = tl.full((OWN_TILES,), 0, tl.int32), tl.full((OWN_TILES,), 0, tl.int32)
    for start in range(0, other_tiles, OTHER_TILES):
        is_partial, is_full = find_visits(grid, kinds, n, head, own, start + tl.arange(0, OTHER_TILES))
        partial, full = partial + tl.sum(is_partial, 1), full + tl.sum(is_full, 1)
    return partial, partial + full


@jit
def attention_count_visits(captured, grid, kinds, bits, plan):
    n, head, own, own_tiles, other_tiles = find_tiles(grid, plan)
    partial, count = count_visits(grid, kinds, n, head, own, other_tiles)
    pairs = plan[2] + ((n * plan[1] + head).to(tl.int64) * own_tiles + own) * 2
    tl.store(pairs, partial, own < own_tiles)
    tl.store(pairs + 1, count, own < own_tiles)


@jit
def rows_ahead(own, count, rivals, their_counts, own_tiles):
    """How many of the rivals come before each own tile."""
    lead = tl.maximum(their_counts, 1)[None, :] - tl.maximum(count, 1)[:, None]
    is_ahead = (lead > 0) | ((lead == 0) & (rivals[None, :] < own[:, None]))
    return tl.sum((is_ahead & (rivals < own_tiles)[None, :]).to(tl.int32), 1)


@jit
def attention_list_visits(captured, grid, kinds, bits, plan):
    """Write the table of `tiles.visits`. If one program has all the own tiles of a head, it counts by itself."""
    n, head, own, own_tiles, other_tiles = find_tiles(grid, plan)
    first, exists = (n * plan[1] + head).to(tl.int64) * own_tiles, own < own_tiles
    if len(plan) == 2:
        partial, count = count_visits(grid, kinds, n, head, own, other_tiles)
        rank = rows_ahead(own, count, own, count, own_tiles)
    else:
        pairs, rank = plan[2] + first * 2, tl.full((OWN_TILES,), 0, tl.int32)
        partial, count = tl.load(pairs + 2 * own, exists, 0), tl.load(pairs + 2 * own + 1, exists, 0)
        for start in range(0, own_tiles, OTHER_TILES):
            rivals = start + tl.arange(0, OTHER_TILES)
            rank += rows_ahead(own, count, rivals, tl.load(pairs + 2 * rivals + 1, rivals < own_tiles, 0), own_tiles)
    row = plan[0] + (first + rank) * (FIRST_VISIT + other_tiles)
    tl.store(row + TILE, own, exists)
    tl.store(row + PARTIAL_COUNT, tl.maximum(partial, 1), exists)
    tl.store(row + COUNT, tl.maximum(count, 1), exists)
    partial_before, full_before = tl.full((OWN_TILES,), 0, tl.int32), tl.full((OWN_TILES,), 0, tl.int32)
    for start in range(0, other_tiles, OTHER_TILES):
        other = start + tl.arange(0, OTHER_TILES)
        is_partial, is_full = find_visits(grid, kinds, n, head, own, other)
        partials = partial_before[:, None] + tl.cumsum(is_partial, 1) - is_partial
        fulls = full_before[:, None] + tl.cumsum(is_full, 1) - is_full
        at = tl.where(is_full != 0, partial[:, None] + fulls, count[:, None] + other[None, :] - partials - fulls)
        at = FIRST_VISIT + tl.where(is_partial != 0, partials, at)
        tl.store(row[:, None] + at, other[None, :], exists[:, None] & (other < other_tiles)[None, :])
        partial_before, full_before = partial_before + tl.sum(is_partial, 1), full_before + tl.sum(is_full, 1)
