"""The lists of `backends/shares.py`: the pieces of UNIT keys in which the mask keeps some pair of a run."""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def flag_kept_pieces(runs, entries, table, captured, ranks, rank_count, pieces, piece_count):
    """Put 1 in `ranks`, which starts at 0, for each such piece. A run's programs share its keys and its tokens."""
    await_earlier_launch()
    admit_next_launch()
    entry, own = tl.program_id(0) % entries, tl.program_id(0) // entries
    n, _, count, position, start, length, _, left, right = paged_run(runs, entry)
    origin = start // TESTED_KEYS
    blocks = ceil_div(length, TESTED_KEYS) - origin
    for task in range(own, blocks * ceil_div(count, TESTED_TOKENS), tl.num_programs(0) // entries):
        key, lowest = (origin + task % blocks) * TESTED_KEYS, position + task // blocks * TESTED_TOKENS
        highest = tl.minimum(lowest + TESTED_TOKENS, length) - 1
        first, end = seen_range(left, right, (lowest, highest), (start, length - 1), lowest, highest)
        if (key < end) & (first < key + TESTED_KEYS):
            unit = key // UNIT + tl.arange(0, TESTED_KEYS // UNIT)
            flags = is_kept(captured, n, (0, QUERY_HEADS, lowest, highest), unit, first, end)
            tl.store(ranks + entry.to(tl.int64) * rank_count + unit, flags, flags != 0)


@jit
def list_kept_pieces(runs, entries, table, captured, ranks, rank_count, pieces, piece_count):
    """Turn one run's flags into ranks, and write its list."""
    await_earlier_launch()
    admit_next_launch()
    entry = tl.program_id(0)
    n, _, _, _, start, length, _, _, _ = paged_run(runs, entry)
    ranks, pieces = ranks + entry.to(tl.int64) * rank_count, pieces + entry.to(tl.int64) * piece_count * 2
    end, count = ceil_div(length, UNIT), tl.full((), 0, tl.int32)
    for first in range(start // UNIT, end + 1, CHECKED_AT_ONCE):
        unit = first + tl.arange(0, CHECKED_AT_ONCE)
        flags = tl.load(ranks + unit, unit < end, 0)
        page = tl.load(table[0] + n.to(tl.int64) * table[1] + unit // (PAGE_SIZE // UNIT), unit < end, 0)
        rank = count + tl.cumsum(flags) - flags
        tl.store(ranks + unit, rank, unit <= end)
        store_fields(pieces + 2 * rank, (page, unit * UNIT), flags != 0)
        count += tl.sum(flags)
    spare = count + tl.arange(0, COLUMNS // UNIT)
    store_fields(pieces + 2 * spare, (0, end * UNIT), spare < piece_count)
