"""The plan of a grouped GEMM in Triton's language. This file is not imported: `schedule.py` adds its constants.

    first_p = Σ_{q < p} ⌈(end_q - start_q) / rows⌉

Program p writes the tiles of part p, from first_p on. The parts are the rows before all groups, each group, and the
rows after them. Every size comes at run time, so one compiled kernel serves all calls.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

STEP = tl.constexpr(256)


@jit
def rows_of(part, bounds, groups, length):
    start = tl.load(bounds + part - 1, (part > 0) & (part <= groups + 1), tl.where(part > 0, length, 0))
    return tl.maximum(start, 0), tl.maximum(tl.load(bounds + part, part <= groups, length), 0)


@jit
def plan(bounds, groups, length, rows, tiles, table):
    part, first, total = tl.program_id(0), 0, 0
    for at in range(0, groups + 2, STEP):
        parts = at + tl.arange(0, STEP)
        starts, ends = rows_of(parts, bounds, groups, length)
        counts = (ends - starts + rows - 1) // rows
        first += tl.sum(tl.where(parts < part, counts, 0), 0)
        total += tl.sum(counts, 0)
    start, end = rows_of(part, bounds, groups, length)
    # The last part also has the tiles that are not in use.
    stop = tl.where(part > groups, tiles, first + (end - start + rows - 1) // rows)
    for at in range(first, stop, STEP):
        tile = at + tl.arange(0, STEP)
        top, entry, is_own = start + (tile - first) * rows, table + tile, tile < stop
        tl.store(entry + GROUP * tiles, tl.where(part > groups, -1, part - 1), is_own)
        tl.store(entry + TOP * tiles, top, is_own)
        tl.store(entry + END * tiles, tl.minimum(top + rows, end), is_own)
        tl.store(entry + TOTAL * tiles, total, is_own)
        tl.store(entry + LOST * tiles, tl.where(tl.load(bounds) < 0, 1, 0), is_own)
