"""The sort and the sum of an expert layer, in Triton's language. This file is not imported: `routing.py` adds to it.

    row of a pair = pairs with a lower expert + earlier pairs with the same one

Each program has a span of the pairs. A pair without an expert counts as one with the expert EXPERTS.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def keys(experts, pair, stop):
    expert = tl.load(experts + pair, pair < stop, -1)
    return tl.where((expert >= 0) & (expert < EXPERTS), expert, EXPERTS)


@jit
def counted(experts, start, stop):
    total = tl.full((BINS,), 0, tl.int32)
    for first in range(start, stop, 4 * STEP):
        pair = first + tl.arange(0, 4 * STEP)
        total += tl.histogram(keys(experts, pair, stop), BINS, pair < stop)
    return total


@jit
def count(experts, length, span, programs, tile_rows, tiles, pairs, tokens, rows, bounds, sizes, offset, table, counts):
    start = tl.program_id(0) * span
    found = counted(experts, start, tl.minimum(start + span, length))
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), found)


@jit
def place(experts, length, span, programs, tile_rows, tiles, pairs, tokens, rows, bounds, sizes, offset, table, counts):
    own, expert = tl.program_id(0), tl.arange(0, BINS)
    start = own * span
    if ARE_FEW:
        before = counted(experts, 0, start)
        size = before + counted(experts, start, length)
    else:
        together: tl.constexpr = max(8192 // BINS, 1)
        before, size = tl.full((BINS,), 0, tl.int32), tl.full((BINS,), 0, tl.int32)
        for first in range(0, programs, together):
            program = first + tl.arange(0, together)[:, None]
            inside = (program < programs) & (expert[None, :] < (EXPERTS + 4) // 4 * 4)
            found = tl.load(counts + program * BINS + expert[None, :], inside, 0)
            before += tl.sum(tl.where(program < own, found, 0), 0)
            size += tl.sum(found, 0)
    starts = tl.cumsum(size, 0) - size
    if own == 0:
        tl.store(bounds + expert, starts, expert <= EXPERTS)
        tl.store(sizes + expert, size, expert < EXPERTS)
        tl.store(offset, 0)

    free, at = starts + before, tl.arange(0, STEP)
    for first in range(start, tl.minimum(start + span, length), STEP):
        pair = first + at
        key = keys(experts, pair, length)
        is_ahead = (key[None, :] == key[:, None]) & (at[None, :] < at[:, None])
        row = tl.gather(free, key, 0) + tl.sum(is_ahead.to(tl.int32), 1)
        tl.store(rows + pair, row, pair < length)
        tl.store(pairs + row, pair, pair < length)
        tl.store(tokens + row, pair // CHOICES, pair < length)
        free += tl.histogram(key, BINS)

    own_tiles = tl.where(expert < EXPERTS, (size + tile_rows - 1) // tile_rows, 0)
    lasts, total = tl.cumsum(own_tiles, 0), tl.sum(own_tiles, 0)
    origins, ends = starts - (lasts - own_tiles) * tile_rows, starts + size
    for first in range(own * 32, tiles, programs * 32):
        tile = first + tl.arange(0, 32)
        group = tl.minimum(tl.sum((lasts[None, :] <= tile[:, None]).to(tl.int32), 1), EXPERTS)
        top = tl.where(tile < total, tl.gather(origins, group, 0) + tile * tile_rows, 0)
        end = tl.where(tile < total, tl.minimum(top + tile_rows, tl.gather(ends, group, 0)), 0)
        tl.store(table + GROUP * tiles + tile, tl.where(tile < total, group, -1), tile < tiles)
        tl.store(table + TOP * tiles + tile, top, tile < tiles)
        tl.store(table + END * tiles + tile, end, tile < tiles)
        tl.store(table + TOTAL * tiles + tile, total, tile < tiles)
        tl.store(table + LOST * tiles + tile, 0, tile < tiles)


@jit
def combine(terms, experts, rows, weights, bias, out):
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    token, column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full((COLUMNS,), 0.0, tl.float32)
    for first in range(0, CHOICES, TOGETHER):
        for at in tl.static_range(TOGETHER):
            pair, exists = token * CHOICES + first + at, first + at < CHOICES
            expert, row = tl.load(experts + pair, exists, SKIPPED), tl.load(rows + pair, exists, 0)
            is_used = (expert >= 0) & (expert < EXPERTS)
            inside = is_used & (column < WIDTH)
            term = tl.load(terms[0] + row.to(tl.int64) * terms[1] + column, inside, 0).to(tl.float32)
            if HAS_BIAS:
                term += tl.load(bias + expert.to(tl.int64) * WIDTH + column, inside, 0).to(tl.float32)
            weight = tl.load(weights + pair, exists, 0).to(tl.float32) if HAS_WEIGHTS else 1.0
            total = tl.fma(term, tl.where(is_used, weight, tl.where(expert == SKIPPED, 0.0, float("nan"))), total)
    tl.store(out + token.to(tl.int64) * WIDTH + column, total.to(out.dtype.element_ty), column < WIDTH)
