"""The plan and the merge of a persistent kernel whose teams of blocks get equal shares of the keys, as in Stream-K.

A unit is TEAM_ROWS rows of one run, with all its tiles of keys. The units lie end to end, and a cut falls after each
quota of their costs. A team works from its own cut to the next. A unit with cuts inside comes out in parts: the first
is in slot 2t + 1 of the team t that has it, and each further one in slot 2t.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def runs_from(runs, first):
    """Some entries, and their runs' units, the tiles of each, and further fields. With no keys there is one tile."""
    lengths, starts, reach, sequences, tokens = runs
    entry = first + tl.arange(0, PLAN_WIDTH)
    if IS_DECODE:
        n, token, count = entry, entry, (entry < sequences).to(tl.int32)
        marked = tl.load(lengths + entry, entry < sequences, 0)
    else:
        # The tokens before the first sequence and after the last are runs with no keys. The former are lost.
        is_sequence = (entry > 0) & (entry <= sequences)
        n, token = (
            tl.where(is_sequence, entry - 1, 0),
            tl.load(starts + entry - 1, is_sequence | (entry == sequences + 1), 0),
        )
        count = tl.load(starts + entry, entry <= sequences, tl.where(entry == sequences + 1, tokens, 0)) - token
        marked = tl.load(lengths + n, is_sequence, tl.where(entry == 0, -1, 0))
    length = tl.maximum(marked, 0)
    tiles = tl.maximum(ceil_div(length, COLUMNS) - tl.maximum(length - count - tl.load(reach), 0) // COLUMNS, 1)
    return entry, ceil_div(count * HEADS, TEAM_ROWS), tiles, (n, token, count, marked)


@jit
def choose_quota(runs, entries):
    """Return the quota and the most parts of a unit, or 0 for those if cuts may fall anywhere."""
    zero = tl.full((PLAN_WIDTH,), 0, tl.int32)
    work, count, longest = zero, zero, zero
    for first in range(0, entries, PLAN_WIDTH):
        _, units, tiles, _ = runs_from(runs, first)
        # Starting a unit costs as much as a tile.
        work, count = work + units * (tiles + 1), count + units
        longest = tl.maximum(longest, tl.where(units > 0, tiles, 0))
    quota, total = tl.maximum(ceil_div(tl.sum(work), TEAMS), MIN_TILES + 1), tl.sum(count)
    # If the units are about as long, whole ones or equal parts leave less to start and to merge.
    parts, whole = tl.maximum(TEAMS // total, 1), ceil_div(total, TEAMS)
    is_even = (ceil_div(tl.max(longest), parts) + 1) * whole <= quota + CUT_TILES
    return tl.where(is_even, whole, quota), tl.where(is_even, parts, 0)


@jit
def store_fields(pointers, values, is_stored):
    for name in tl.static_range(len(values)):
        tl.store(pointers + name, values[name], is_stored)


@jit
def shares_plan(runs, entries, fields, cuts):
    """Each program finds one cut. The last is at the end of all the work, and its program writes the runs."""
    team, unit_end, cost_end = tl.program_id(0), 0, 0
    quota, parts = choose_quota(runs, entries)
    for first in range(0, entries, PLAN_WIDTH):
        entry, units, tiles, run = runs_from(runs, first)
        cost = tl.where(parts > 0, tl.minimum(tl.maximum(tiles // MIN_TILES, 1), parts), tiles + 1)
        unit_ends = unit_end + tl.cumsum(units)
        store_fields(fields + entry * RUN_FIELDS, (unit_ends, units, tiles) + run, (entry < entries) & (team == TEAMS))  # noqa: RUF005
        ahead = team * quota - cost_end - tl.cumsum(units * cost) + units * cost
        number, offset = ahead // cost, ahead % cost
        tile = tl.where(parts > 0, offset * tiles // cost, tl.maximum(offset - 1, 0))
        # Of the cuts inside its unit, this many come before this one.
        rank, row = (offset - tl.where(parts > 0, 1, 2)) // quota, number * TEAM_ROWS
        rows = tl.where(tile > 0, tl.minimum(run[2] * HEADS - row, TEAM_ROWS), 0)
        cut = (
            unit_ends - units + number,
            tile,
            entry,
            rank,
            rank + ceil_div(cost - offset, quota),
            run[1] * HEADS + row,
            rows,
        )
        store_fields(cuts + team * CUT_FIELDS + entry * 0, cut, (ahead >= 0) & (number < units))
        unit_end, cost_end = unit_end + tl.sum(units), cost_end + tl.sum(units * cost)
    name = tl.arange(0, CUT_FIELDS)
    tl.store(cuts + team * CUT_FIELDS + name, tl.where(name == 0, unit_end, 0), team * quota >= cost_end)


@jit
def merge_rows(given, cut, at_once: tl.constexpr, width: tl.constexpr):
    """Take this many parts and components of a row at a time. Each part is already divided by its total."""
    parts, shifts, totals, out, lse = given
    rank, cuts, first_row, rows = cut
    blocks: tl.constexpr = (VALUE_WIDTH + width - 1) // width
    team = tl.program_id(0) // CUT_PROGRAMS - rank
    for task in range(rank * CUT_PROGRAMS + tl.program_id(0) % CUT_PROGRAMS, rows * blocks, cuts * CUT_PROGRAMS):
        row, component = task // blocks, task % blocks * width + tl.arange(0, width)
        values, shift, total = (
            tl.full((width,), 0, tl.float32),
            tl.full((), LOWEST, tl.float32),
            tl.full((), 0, tl.float32),
        )
        for start in range(0, cuts + 1, at_once):
            part = start + tl.arange(0, at_once)
            at, is_part = (2 * (team + part) + (part == 0).to(tl.int32)) * TEAM_ROWS + row, part <= cuts
            is_read = is_part[:, None] & (component < VALUE_WIDTH)[None, :]
            more = tl.load(parts + at[:, None] * VALUE_WIDTH + component[None, :], is_read, 0.0)
            theirs, earlier = tl.load(totals + at, is_part, 0.0), total
            weights, rescale, shift, total = softmax_step(tl.load(shifts + at, is_part, LOWEST), shift, total, theirs)
            # A mean cannot overflow.
            share = 1 / tl.where(total == 0, 1.0, total)
            values = values * (rescale * earlier * share) + tl.sum(
                more.to(tl.float32) * (weights * theirs * share)[:, None], 0
            )
        place = (first_row + row).to(tl.int64)
        tl.store(out + place * VALUE_WIDTH + component, values.to(out.dtype.element_ty), component < VALUE_WIDTH)
        tl.store(lse + place, FACTOR * shift + libdevice.log(total))


@jit
def shares_merge(parts, shifts, totals, cuts, out, lse):
    """The programs of all the cuts inside a unit share its rows."""
    own, given = cuts + (tl.program_id(0) // CUT_PROGRAMS + 1) * CUT_FIELDS, (parts, shifts, totals, out, lse)
    cut = tl.load(own + 3), tl.load(own + 4), tl.load(own + 5), tl.load(own + 6)
    if cut[3] > 0:
        if cut[1] < 8:
            merge_rows(given, cut, 2, 512)
        else:
            merge_rows(given, cut, 32, 32)
