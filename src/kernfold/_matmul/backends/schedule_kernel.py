"""The plan of a grouped GEMM in Triton's language. This file is not imported: `schedule.py` adds its constants.

    end_g = min(Σ_{h ≤ g} size_h, length)        first_g = Σ_{h < g} ⌈(end_h - end_{h-1}) / rows⌉

Program g writes the tiles of group g, from first_g on. The rows before the groups that w holds count as group -1, and
those after them as one more. Every size comes at run time, so one compiled kernel serves all calls.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

STEP = tl.constexpr(256)


@jit
def load_sizes(sizes, is_read, length):
    return tl.minimum(tl.maximum(tl.load(sizes, is_read, 0).to(tl.int64), 0), length)


@jit
def plan(sizes, held_from, count, groups, length, rows, tiles, table):
    """w holds `groups` of the `count` groups, from the one that `held_from` points to."""
    own, offset = tl.program_id(0) - 1, tl.load(held_from)
    is_known = (offset >= 0) & (offset <= count - groups)
    before = tl.full((), 0, tl.int64)
    for at in range(0, tl.where(is_known, offset, 0), STEP):
        earlier = at + tl.arange(0, STEP)
        before += tl.sum(load_sizes(sizes + earlier, earlier < offset, length), 0)
    reached, start, end, first, total = tl.full((), 0, tl.int64), 0, 0, 0, 0
    for at in range(-1, groups + 1, STEP):
        group = at + tl.arange(0, STEP)
        size = load_sizes(sizes + offset + group, is_known & (group >= 0) & (group < groups), length)
        size = tl.where(group < 0, before, tl.where(group == groups, length.to(tl.int64), size))
        sums = reached + tl.cumsum(size, 0)
        starts, ends = tl.minimum(sums - size, length).to(tl.int32), tl.minimum(sums, length).to(tl.int32)
        counts = (ends - starts + rows - 1) // rows
        start += tl.sum(tl.where(group == own, starts, 0), 0)
        end += tl.sum(tl.where(group == own, ends, 0), 0)
        first += tl.sum(tl.where(group < own, counts, 0), 0)
        total += tl.sum(counts, 0)
        reached += tl.sum(size, 0)
    # The last program also has the tiles that are not in use.
    stop = tl.where(own == groups, tiles, first + (end - start + rows - 1) // rows)
    for at in range(first, stop, STEP):
        tile = at + tl.arange(0, STEP)
        top, entry, is_own = start + (tile - first) * rows, table + tile, tile < stop
        tl.store(entry + GROUP * tiles, tl.where(own == groups, -1, own), is_own)
        tl.store(entry + TOP * tiles, top, is_own)
        tl.store(entry + END * tiles, tl.minimum(top + rows, end), is_own)
        tl.store(entry + TOTAL * tiles, total, is_own)
        tl.store(entry + LOST * tiles, tl.where(is_known, 0, 1), is_own)
