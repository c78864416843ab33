"""The plan and the merge of `backends/shares.py`, which has the terms. A cut falls after each quota of costs."""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def runs_from(runs, entries, ranks, first):
    """Some entries, and their runs' units, the tiles of each, and further fields. With no keys there is one tile."""
    entry = first + tl.arange(0, PLAN_WIDTH)
    n, token, count, _, start, length, is_lost, _, _ = paged_run(runs, tl.minimum(entry, entries - 1))
    count = tl.where(entry < entries, count, 0)
    if len(ranks) > 0:
        listed = tl.load(ranks[0] + entry.to(tl.int64) * ranks[1] + ceil_div(length, UNIT), entry < entries, 0)
        start, end = 0, listed * UNIT
    else:
        end = length
    tiles = tl.maximum(ceil_div(end, COLUMNS) - start // COLUMNS, 1)
    return entry, ceil_div(count * HEADS, TEAM_ROWS), tiles, (n, token, count, length, is_lost)


@jit
def choose_quota(runs, entries, ranks):
    """Return the quota and the most parts of a unit, or 0 for those if cuts may fall anywhere."""
    zero = tl.full((PLAN_WIDTH,), 0, tl.int32)
    work, count, longest = zero, zero, zero
    for first in range(0, entries, PLAN_WIDTH):
        _, units, tiles, _ = runs_from(runs, entries, ranks, first)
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
def check_run(runs, table, entry, is_lost_at):
    n, _, _, _, start, length, is_lost, _, _ = paged_run(runs, entry)
    pointer, width, count = table
    pages, end = tl.full((CHECKED_AT_ONCE,), 0, tl.uint32), ceil_div(length, PAGE_SIZE)
    for first in range(start // PAGE_SIZE, end, CHECKED_AT_ONCE):
        at = first + tl.arange(0, CHECKED_AT_ONCE)
        # As an unsigned number, a negative page is too large.
        pages = tl.maximum(pages, tl.load(pointer + n.to(tl.int64) * width + at, at < end, 0).to(tl.uint32))
    tl.store(is_lost_at, is_lost | is_any(pages >= count.to(tl.uint32)).to(tl.int32))


@jit
def shares_plan(runs, entries, table, ranks, plan):
    """Write the cuts, and after them the runs. Each program finds one cut, and the last of those writes the runs.

    Unless IS_MARKED, each further program finds whether one run is lost.
    """
    await_earlier_launch()
    team, unit_end, cost_end, fields = tl.program_id(0), 0, 0, plan + (TEAMS + 1) * FIELDS
    if not IS_MARKED:  # noqa: SIM102
        if team > TEAMS:
            check_run(runs, table, team - TEAMS - 1, plan + team * FIELDS + FIELDS - 1)
            return
    quota, parts = choose_quota(runs, entries, ranks)
    for first in range(0, entries, PLAN_WIDTH):
        entry, units, tiles, run = runs_from(runs, entries, ranks, first)
        cost = tl.where(parts > 0, tl.minimum(tl.maximum(tiles // MIN_TILES, 1), parts), tiles + 1)
        unit_ends = unit_end + tl.cumsum(units)
        own, is_stored = fields + entry * FIELDS, (entry < entries) & (team == TEAMS)
        store_fields(own, (unit_ends, units, tiles, run[0], run[1], run[2], run[3]), is_stored)
        if IS_MARKED:
            tl.store(own + FIELDS - 1, run[4], is_stored)
        ahead = team * quota - cost_end - tl.cumsum(units * cost) + units * cost
        number, offset = ahead // cost, ahead % cost
        tile = tl.where(parts > 0, offset * tiles // cost, tl.maximum(offset - 1, 0))
        # Of the cuts inside its unit, this many come before this one.
        rank, row = (offset - tl.where(parts > 0, 1, 2)) // quota, number * TEAM_ROWS
        rows = tl.where(tile > 0, tl.minimum(run[2] * HEADS - row, TEAM_ROWS), 0)
        cuts = rank + ceil_div(cost - offset, quota)
        cut = unit_ends - units + number, tile, entry, rank, cuts, run[1] * HEADS + row, rows
        store_fields(plan + team * FIELDS + entry * 0, cut, (ahead >= 0) & (number < units))
        unit_end, cost_end = unit_end + tl.sum(units), cost_end + tl.sum(units * cost)
    name = tl.arange(0, FIELDS)
    tl.store(plan + team * FIELDS + name, tl.where(name == 0, unit_end, 0), team * quota >= cost_end)


@jit
def merge_rows(given, cut, at_once: tl.constexpr, width: tl.constexpr):
    """Take this many parts and components of a row at a time. Each part is already divided by its total."""
    parts, part_rows, out, lse = given
    rank, cuts, first_row, rows = cut
    blocks: tl.constexpr = (VALUE_WIDTH + width - 1) // width
    team = tl.program_id(0) // CUT_PROGRAMS - rank
    for task in range(rank * CUT_PROGRAMS + tl.program_id(0) % CUT_PROGRAMS, rows * blocks, cuts * CUT_PROGRAMS):
        row, component = task // blocks, task % blocks * width + tl.arange(0, width)
        values, shift = tl.full((width,), 0, tl.float32), tl.full((), LOWEST, tl.float32)
        total = tl.full((), 0, tl.float32)
        for start in range(0, cuts + 1, at_once):
            part = start + tl.arange(0, at_once)
            at, is_part = (2 * (team + part) + (part == 0).to(tl.int32)) * TEAM_ROWS + row, part <= cuts
            is_read = is_part[:, None] & (component < VALUE_WIDTH)[None, :]
            more = tl.load(parts + at[:, None] * VALUE_WIDTH + component[None, :], is_read, 0.0)
            theirs, earlier = tl.load(part_rows + at, is_part, LOWEST), total
            totals = tl.load(part_rows + 2 * TEAMS * TEAM_ROWS + at, is_part, 0.0)
            weights, rescale, shift, total = softmax_step(theirs, shift, total, totals)
            # A mean cannot overflow.
            share = 1 / tl.where(total == 0, 1.0, total)
            added = tl.sum(more.to(tl.float32) * (weights * totals * share)[:, None], 0)
            values = values * (rescale * earlier * share) + added
        place = (first_row + row).to(tl.int64)
        tl.store(out + place * VALUE_WIDTH + component, values.to(out.dtype.element_ty), component < VALUE_WIDTH)
        tl.store(lse + place, FACTOR * shift + libdevice.log(total))


@jit
def shares_merge(parts, part_rows, plan, out, lse):
    """The programs of all the cuts inside a unit share its rows. `part_rows` has the shifts, then the totals."""
    await_earlier_launch()
    own, given = plan + (tl.program_id(0) // CUT_PROGRAMS + 1) * FIELDS, (parts, part_rows, out, lse)
    cut = tl.load(own + 3), tl.load(own + 4), tl.load(own + 5), tl.load(own + 6)
    if cut[3] > 0:
        if cut[1] < 8:
            merge_rows(given, cut, 2, 512)
        else:
            merge_rows(given, cut, 32, 32)
