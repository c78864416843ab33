"""Split-KV attention (FlashDecoding; Dao, Haziza, Massa and Sizov, 2023) over a paged KV cache (PagedAttention).

A program takes the online softmax of `softmax.py` over one split of the keys. A second kernel merges the splits:

    m = max mₛ      ℓ = Σ exp(FACTOR · (mₛ - m)) · ℓₛ      out = Σ exp(FACTOR · (mₛ - m)) · oₛ / ℓ

The rows of a query tile are TOKENS tokens of one sequence times TILE_HEADS query heads of one KV head, so that GQA
reads each key once. `plan.py` says which tile of tokens a program has, and HEAD_TILES programs share the heads.

TABLE is "pages" for a paged cache. If it SKIPS, a program first lists the pages that the mask leaves its tile.
Dense attention with few queries runs these kernels too, on its own k and v. Its TABLE is "none", or "tiles" if it
lists the tiles of keys that its mask leaves.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

TILES_OF_GROUP = tl.constexpr((GROUP + TILE_HEADS - 1) // TILE_HEADS)
# A tile that needs its mask has this many keys, if others need none.
EDGE = tl.constexpr(max(COLUMNS.value // 2, 16))
# With a larger tile in the careful pass, the first pass would be short of registers too.
CAREFUL_ROWS, CAREFUL_COLUMNS = tl.constexpr(min(ROWS.value, 32)), tl.constexpr(min(COLUMNS.value, 32))
LIVE_ROWS = tl.constexpr(TOKENS * TILE_HEADS)
MAY_OVERFLOW = tl.constexpr(tl.float16 != OPERAND)


@jit
def rows_of(run, token_tile, head_tile, row):
    """Each row's head and token in the run, and whether it exists. One that does not copies one that does."""
    token = token_tile * TOKENS + row // TILE_HEADS
    member = head_tile % TILES_OF_GROUP * TILE_HEADS + row % TILE_HEADS
    exists = (row < LIVE_ROWS) & (token < field(run, RUN_TOKENS)) & (member < GROUP)
    token = tl.minimum(token, tl.minimum(field(run, RUN_TOKENS), (token_tile + 1) * TOKENS) - 1)
    return head_tile // TILES_OF_GROUP * GROUP + tl.minimum(member, GROUP - 1), token, exists


@jit
def result_rows(run, token, h):
    return (field(run, FIRST_TOKEN) + token).to(tl.int64) * HEADS + h


@jit
def load_queries(rows, first: tl.constexpr, size: tl.constexpr):
    component = first + tl.arange(0, size)[None, :]
    return tl.load(rows[:, None] + component, component < WIDTH, 0.0)


@jit
def prepare_queries(q, run, token, h, scales, key_head):
    """Return the two parts of the queries, and the factor of each row's scores."""
    if TABLE == "pages":
        rows = q[0] + ((field(run, FIRST_TOKEN) + token).to(tl.int64) * q[1] + h * q[2])
    else:
        rows = q[0] + field(run, SEQUENCE).to(tl.int64) * q[1] + (token.to(tl.int64) * q[2] + h * q[3])
    main = load_queries(rows, 0, MAIN)
    rest = load_queries(rows, MAIN, REST) if REST else main
    factor = tl.full(rows.shape, 1.0, tl.float32)
    if RESCALES_QUERIES:
        # A power of 2 brings each query into the range of float16.
        main, rest = main.to(tl.float32), rest.to(tl.float32)
        largest = tl.maximum(tl.max(tl.abs(main), 1), tl.max(tl.abs(rest), 1))
        exponent = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 15), 254)
        up = ((268 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
        main, rest, factor = main * up, rest * up, ((exponent - 14) << 23).to(tl.float32, bitcast=True)
    if HAS_K_SCALE:
        scale = tl.load(scales[0] + key_head).to(tl.float32)
        if MAY_OVERFLOW:
            # A small scale goes with large keys, whose scores could overflow. So a power of 2 moves into q.
            exponent = (tl.minimum(tl.abs(scale).to(tl.int32, bitcast=True) >> 23, 127) + 127) >> 1
            down = (exponent << 23).to(tl.float32, bitcast=True)
            main, rest, scale = main.to(tl.float32) * down, rest.to(tl.float32) * down, tl.div_rn(scale, down)
        factor *= scale
    return main.to(OPERAND), rest.to(OPERAND), factor


@jit
def divided(start, columns: tl.constexpr):
    """The quotients and remainders of a tile's keys by UNIT, which is a page or, in a list, may be a part of one."""
    own = tl.arange(0, columns)
    if columns % UNIT == 0:
        return start // UNIT + own // UNIT, own % UNIT
    elif UNIT % columns == 0:
        return start // UNIT + own * 0, start % UNIT + own
    else:
        return ((start + own).to(tl.uint32) // UNIT).to(tl.int32), ((start + own).to(tl.uint32) % UNIT).to(tl.int32)


@jit
def load_entry(span, entry):
    """A unit's page and its first key. Past the end of the table, they are those of its last entry."""
    table, n, _, _ = span
    if SKIPS:
        at = table[0] + 2 * tl.minimum(entry, tl.maximum(table[1], 1) - 1)
        return tl.load(at), tl.load(at + 1)
    else:
        return tl.load(table[0] + n.to(tl.int64) * table[1] + tl.minimum(entry, table[1] - 1)), entry * UNIT


@jit
def load_entries(span, start):
    """Those of a tile, as scalars, so that the keys of a page share the work on its address."""
    found = ()
    for at in tl.static_range(SCALAR_ENTRIES):
        found += (load_entry(span, start // UNIT + at),)
    return found


@jit
def for_each_key(entries, part: tl.constexpr):
    own = tl.arange(0, COLUMNS) // UNIT
    values = own * 0 + entries[0][part]
    for at in tl.static_range(1, SCALAR_ENTRIES):
        values = tl.where(own == at, entries[at][part], values)
    return values


@jit
def place_of(span, start, entries, key_head, columns: tl.constexpr, is_full: tl.constexpr):
    """Return a tile's keys and their `place`, as `pages.py` reads it. It loads the `entries` if there are none."""
    table, n, first, end = span
    j = start + tl.arange(0, columns)
    if TABLE == "pages":
        entry, slot = divided(start, columns)
        if len(entries) > 0:
            page, origin = for_each_key(entries, 0), for_each_key(entries, 1)
        elif is_full:
            page = tl.load(table[0] + n.to(tl.int64) * table[1] + entry)
        else:
            page, origin = load_entry(span, entry)
        in_use = tl.full(j.shape, 1, tl.int1)
        if SKIPS:
            in_use, j = j < table[1] * UNIT, origin + slot
            slot = slot if UNIT == PAGE_SIZE else j.to(tl.uint32) % PAGE_SIZE
        page = page.to(tl.uint32)
        if not is_full:
            in_use &= (j - first).to(tl.uint32) < tl.maximum(end - first, 0).to(tl.uint32)
        if not IS_MARKED:
            # The run of a page that is out of range gets NaN, whatever is read in its place.
            page = tl.minimum(page, (table[2] - 1).to(tl.uint32))
        return j, (page.to(tl.int64), slot.to(tl.int64), key_head, in_use)
    else:
        if TABLE == "tiles":
            starts, width, ends = table
            j += tl.load(starts + n.to(tl.int64) * width + start // COLUMNS, start < end, 1 << 30)
            j -= start // COLUMNS * COLUMNS
            in_use = j < tl.load(ends + n)
        else:
            in_use = (first <= j) & (j < end)
        return j, (j.to(tl.int64), tl.full(j.shape, 0, tl.int64) + n, key_head, in_use)


@jit
def add_values(sums, p, counts, rescale, v, place, keys):
    """The two sums are of the even and the odd components if PAIRS, and else of the main ones and the rest."""
    if PAIRS:
        even, odd = read_pairs(v, place, V, VALUE_MAIN)
        return masked_matmul(p, counts, even, sums[0] * rescale), masked_matmul(p, counts, odd, sums[1] * rescale)
    else:
        values = keys if VALUES_ARE_KEYS else read(v, place, V, 0, VALUE_MAIN)
        main = masked_matmul(p, counts, values, sums[0] * rescale)
        if IS_CROWDED and ON_NVIDIA:
            # Any use waits for the matmul. One that ran on into the next tile would keep the registers of p.
            main = tl.inline_asm_elementwise("", "=f,0", [main], tl.float32, True, 1)
        if VALUE_REST:
            return main, masked_matmul(p, counts, read(v, place, V, VALUE_MAIN, VALUE_REST), sums[1] * rescale)
        else:
            return main, sums[1]


@jit
def attend_tile(
    state,
    queries,
    cache,
    rows,
    span,
    start,
    entries,
    columns: tl.constexpr,
    is_full: tl.constexpr,
    is_careful: tl.constexpr,
):
    """Every pair of a full tile counts."""
    sums, shift, total = state
    main, rest, factor = queries
    k, v, key_head = cache
    captured, n, h, i = rows
    j, place = place_of(span, start, entries, key_head, columns, is_full)
    keys = read(k, place, K, 0, MAIN)
    s = matmul(main, tl.trans(keys))
    if REST:
        s = matmul(rest, tl.trans(read(k, place, K, MAIN, REST)), s)
    if RESCALES_QUERIES or HAS_K_SCALE:
        s *= factor[:, None]
    if MARK_WORDS:
        s = tl.where(is_marked(k, place)[None, :], float("nan"), s)
    pair = captured, n, h[:, None], i[:, None], j[None, :]
    logits = tl.broadcast_to(logit(s, *pair), s.shape)
    if not is_full:
        logits = tl.where(place[3][None, :] & keep(*pair), logits, -INFINITY)
    earlier = total
    if len(total.shape) == 1:
        p, rescale, shift, total = softmax_step(logits, shift, total)
    else:
        p, rescale, shift, _ = softmax_step(logits, shift, shift)
        total = tl.fma(total, rescale[:, None], p)
    if MAY_OVERFLOW and is_careful:
        p, rescale = in_units(p, rescale, earlier, total)
    counts = (logits != -INFINITY) & survives(*pair) if is_careful else None
    p = tl.where(survives(*pair), p, 0.0).to(OPERAND)
    return add_values(sums, p, counts, rescale[:, None], v, place, keys), shift, total


@jit
def attend_tiles(state, queries, cache, rows, span, keys, full, is_careful: tl.constexpr):
    """Attend from `keys[0]` to `keys[1]`, which count along the list if there is one. Every pair in `full` counts."""
    if is_careful:
        for start in tl.range(keys[0] // CAREFUL_COLUMNS * CAREFUL_COLUMNS, keys[1], CAREFUL_COLUMNS, num_stages=1):
            state = attend_tile(state, queries, cache, rows, span, start, (), CAREFUL_COLUMNS, False, True)
    elif HAS_FULL_TILES:
        # In one loop with the masks, the matmuls would be short of registers and wait for each other.
        gap = ceil_div(full[0], COLUMNS) * COLUMNS
        length = tl.maximum(tl.minimum(full[1], keys[1]) - gap, 0) // COLUMNS * COLUMNS
        for at in range(keys[0] // EDGE * EDGE, keys[1] - length, EDGE):
            start = tl.where(at < gap, at, at + length)
            state = attend_tile(state, queries, cache, rows, span, start, (), EDGE, False, False)
        for start in range(gap, gap + length, COLUMNS):
            state = attend_tile(state, queries, cache, rows, span, start, (), COLUMNS, True, False)
    else:
        # Loads return in order. One that was needed at once would wait for all the keys that are on their way.
        entries = load_entries(span, keys[0] // COLUMNS * COLUMNS)
        for start in range(keys[0] // COLUMNS * COLUMNS, keys[1], COLUMNS):
            ahead = load_entries(span, start + COLUMNS)
            state = attend_tile(state, queries, cache, rows, span, start, entries, COLUMNS, False, False)
            entries = ahead
    return state


@jit
def list_units(listed, span, captured, tile, unit):
    """Write the page and the first key of those units in which the mask keeps a pair of the tile, and count them."""
    table, n, first, end = span
    is_live = is_kept(captured, n, tile, unit, first, end)
    page = tl.load(table[0] + n.to(tl.int64) * table[1] + unit // (PAGE_SIZE // UNIT), is_live != 0, 0)
    at = listed + 2 * (tl.cumsum(is_live) - 1)
    tl.store(at, page, is_live != 0)
    tl.store(at + 1, unit * UNIT, is_live != 0)
    return tl.sum(is_live)


@jit
def attend_listed(state, queries, cache, rows, span, tile, split, splits, is_careful: tl.constexpr):
    """The splits take the units in turn, so that they share those that are left, wherever they lie."""
    table, n, first, end = span
    listed = table[3] + tl.program_id(0).to(tl.int64) * table[4]
    unit, stop = first // UNIT + split, tl.where(end > first, ceil_div(end, UNIT), 0)
    while unit < stop:
        count = tl.full((), 0, tl.int32)
        while (unit < stop) & (count <= LISTED - LISTED_AT_ONCE):
            units = tl.minimum(unit + tl.arange(0, LISTED_AT_ONCE) * splits, stop)
            count += list_units(listed + 2 * count, span, rows[0], tile, units)
            unit += LISTED_AT_ONCE * splits
        # Threads read what others have listed, and the next list overwrites it.
        tl.debug_barrier()
        own = (listed, count, table[2]), n, first, end
        state = attend_tiles(state, queries, cache, rows, own, (0, count * UNIT), None, is_careful)
        tl.debug_barrier()
    return state


@jit
def share_of_table(table, run, split, splits):
    """The run's row of the table, and the start and end of this split's share of the entries that the run uses."""
    first, end = field(run, KEY_START) // PAGE_SIZE, ceil_div(field(run, KEY_END), PAGE_SIZE)
    share, row = ceil_div(end - first, splits), table[0] + field(run, SEQUENCE).to(tl.int64) * table[1]
    return row, first + share * split, tl.minimum(first + share * (split + 1), end)


@jit
def checked_pages(entries, start):
    """As an unsigned number, a negative page is too large."""
    entry = start + tl.arange(0, CHECKED_AT_ONCE)
    return tl.load(entries[0] + entry, entry < entries[2], 0).to(tl.uint32)


@jit
def is_spoiled(sums, total):
    """Whether a row with finite weights has overflowed, or met a value that is not finite and may be masked."""
    every = tl.sum(sums[0], 1)
    if PAIRS or VALUE_REST:
        every += tl.sum(sums[1], 1)
    return is_any((is_finite(every) == 0) & (total >= 0))


@jit
def store_part(rows, exists, first: tl.constexpr, values):
    component = first + tl.arange(0, values.shape[1])[None, :]
    tl.store(rows[:, None] + component, values.to(rows.dtype.element_ty), exists[:, None] & (component < VALUE_WIDTH))


@jit
def store_sums(rows, exists, sums, factor):
    """`rows` are the addresses of their first components."""
    main = tl.reshape(tl.join(*sums), (rows.shape[0], VALUE_MAIN)) if PAIRS else sums[0]
    store_part(rows, exists, 0, main * factor)
    if VALUE_REST:
        store_part(rows, exists, VALUE_MAIN, sums[1] * factor)


@jit
def finish(shift, total, scales, captured, n, h):
    """Merge the sink, and return the factor of a row's sum of values, its shift and the log of its total."""
    rescale, _, shift, total = softmax_merge(shift, total, sink(captured, n, h), 1.0)
    factor = over_total(rescale, total) * weight_of_survivors(captured, n, h)
    if HAS_V_SCALE:
        factor *= tl.load(scales[-1] + h // GROUP).to(tl.float32)
    return factor, shift, libdevice.log(total)


@jit
def store_rows(results, place, shift, log_sum, exists):
    """After `out`, the results hold the shifts and the logs of the totals, or the logsumexp."""
    if len(results) == 3:
        tl.store(results[1] + place, shift, exists)
        tl.store(results[2] + place, log_sum, exists)
    else:
        tl.store(results[1] + place, FACTOR * shift + log_sum, exists)


@jit
def attend_split(given, run, row, is_careful: tl.constexpr):
    """Store the results of this program's split, and return its sums and totals."""
    q, k, v, table, scales, captured, parts, part_rows, results = given
    number, head_tile = tl.program_id(0) // HEAD_TILES, tl.program_id(0) % HEAD_TILES
    # The last tokens of a sequence have the most keys, and so come first.
    back, splits, n = field(run, PROGRAM_END) - 1 - number, field(run, SPLITS), field(run, SEQUENCE)
    token_tile, key_head = 0 if IS_DECODE else back // splits, head_tile // TILES_OF_GROUP
    split = (token_tile + 1) * splits - 1 - back
    h, token, exists = rows_of(run, token_tile, head_tile, row)
    if not IS_MARKED:
        # These are checked at the end, so nothing waits for them. They bring the table into the cache.
        entries = share_of_table(table, run, split, splits)
        pages = checked_pages(entries, entries[1])
    queries = prepare_queries(q, run, token, h, scales, key_head)

    lowest = field(run, POSITION) + token_tile * TOKENS
    highest = field(run, POSITION) + tl.minimum(field(run, RUN_TOKENS), (token_tile + 1) * TOKENS) - 1
    left, right, keys = field(run, LEFT), field(run, RIGHT), (field(run, KEY_START), field(run, KEY_END) - 1)
    first, end = seen_range(left, right, (lowest, highest), keys, lowest, highest)
    cache, rows = (k, v, key_head), (captured, n, h, field(run, POSITION) + token)
    main = tl.full((row.shape[0], VALUE_MAIN // (1 + PAIRS)), 0, tl.float32)
    sums = main, tl.full((row.shape[0], VALUE_REST), 0, tl.float32) if VALUE_REST else main
    # Where warps share the keys, a sum along them takes three barriers. So each column has a total until the end.
    total = tl.full((ROWS, COLUMNS) if WARPS_SHARE_KEYS and not is_careful else row.shape, 0, tl.float32)
    state = sums, tl.full(row.shape, LOWEST, tl.float32), total
    if SKIPS:
        member = head_tile % TILES_OF_GROUP * TILE_HEADS
        tile = key_head * GROUP + member, tl.minimum(GROUP - member, TILE_HEADS), lowest, highest
        state = attend_listed(state, queries, cache, rows, (table, n, first, end), tile, split, splits, is_careful)
    else:
        tiles = tl.where(end > first, ceil_div(end, COLUMNS) - first // COLUMNS, 0)
        start = first // COLUMNS + tiles // splits * split + tl.minimum(tiles % splits, split)
        stop = start + tiles // splits + (split < tiles % splits).to(tl.int32)
        first, end = tl.maximum(first, start * COLUMNS), tl.where(stop > start, tl.minimum(end, stop * COLUMNS), 0)
        full = tl.maximum(highest - left, first), tl.minimum(lowest + right, keys[1]) + 1
        state = attend_tiles(state, queries, cache, rows, (table, n, first, end), (first, end), full, is_careful)
    sums, shift, total = state
    if WARPS_SHARE_KEYS and not is_careful:
        total = tl.sum(total, 1)
    scale = unit(total) if MAY_OVERFLOW and is_careful else 1.0
    is_lost = field(run, IS_LOST) != 0
    if not IS_MARKED:
        for entry in range(entries[1] + CHECKED_AT_ONCE, entries[2], CHECKED_AT_ONCE):
            pages = tl.maximum(pages, checked_pages(entries, entry))
        is_lost |= is_any(pages >= table[2].to(tl.uint32))
    total = tl.where(is_lost, float("nan"), total)

    # Reading this again has the rows computed again. Kept from before the loops, they would crowd the registers.
    h, token, exists = rows_of(run, 0 if IS_DECODE else back // field(run, SPLITS, True), head_tile, row)
    if splits == 1:
        factor, shift, log_sum = finish(shift, total, scales, captured, n, h)
        place = result_rows(run, token, h)
        store_sums(results[0] + place * VALUE_WIDTH, exists, sums, (factor * scale)[:, None])
        store_rows(results, place, shift, log_sum, exists)
    else:
        at = ((field(run, SLOT_END) - 1 - back) * HEAD_TILES + head_tile).to(tl.int64) * LIVE_ROWS + row
        store_sums(parts + at * VALUE_WIDTH, exists, sums, (scale * per_unit(total))[:, None])
        tl.store(part_rows + 2 * at, shift, exists)
        tl.store(part_rows + 2 * at + 1, total, exists)
    return sums, total


@jit(noinline=True)
def attend_with_care(given, run):
    """Inlined, it would take registers from the loops of the first pass."""
    for first in range(0, LIVE_ROWS, CAREFUL_ROWS):
        attend_split(given, run, first + tl.arange(0, CAREFUL_ROWS), True)


@jit
def split_kv_attend(q, k, v, table, scales, plan, captured, parts, part_rows, results):
    given = q, k, v, table, scales, captured, parts, part_rows, results
    await_earlier_launch()
    admit_next_launch()
    run, is_found = find(plan, captured, PROGRAM_END, tl.program_id(0) // HEAD_TILES)
    if is_found == 0:
        return
    sums, total = attend_split(given, run, tl.arange(0, ROWS), False)
    if is_spoiled(sums, total):
        # Other threads may store a row this time.
        tl.debug_barrier()
        attend_with_care(given, run)


@jit
def split_kv_merge(q, k, v, table, scales, plan, captured, parts, part_rows, results):
    """A program has some components of one row, of a token that has several splits.

    It reads none of the first four arguments, so it can follow any kernel that leaves such parts.
    """
    blocks: tl.constexpr = (VALUE_WIDTH + MERGE_WIDTH - 1) // MERGE_WIDTH
    own, component = tl.program_id(0) // blocks, tl.program_id(0) % blocks * MERGE_WIDTH + tl.arange(0, MERGE_WIDTH)
    number, h = own // HEADS, own % HEADS
    admit_next_launch()
    # The launch before this one has read the plan, and so has awaited whatever it comes from.
    run, is_found = find(plan, captured, MERGE_END, number)
    if is_found == 0:
        await_earlier_launch()
        return
    token, splits = number - (field(run, MERGE_END) - field(run, RUN_TOKENS)), field(run, SPLITS)
    slot = field(run, SLOT_END) - (token // TOKENS + 1) * splits
    head_tile, row = (
        h // GROUP * TILES_OF_GROUP + h % GROUP // TILE_HEADS,
        token % TOKENS * TILE_HEADS + h % GROUP % TILE_HEADS,
    )
    await_earlier_launch()
    values, shift = tl.full((MERGE_WIDTH,), 0, tl.float32), tl.full((), LOWEST, tl.float32)
    total = tl.full((), 0, tl.float32)
    for start in range(0, splits, MERGED_SPLITS):
        split = start + tl.arange(0, MERGED_SPLITS)
        at, is_split = ((slot + split) * HEAD_TILES + head_tile).to(tl.int64) * LIVE_ROWS + row, split < splits
        is_read = is_split[:, None] & (component < VALUE_WIDTH)[None, :]
        more = tl.load(parts + at[:, None] * VALUE_WIDTH + component[None, :], is_read, 0.0)
        theirs, totals = tl.load(part_rows + 2 * at, is_split, LOWEST), tl.load(part_rows + 2 * at + 1, is_split, 0.0)
        earlier = total
        shares, rescale, shift, total = softmax_step(theirs, shift, total, totals)
        shares, rescale = in_units(shares * unit(totals), rescale, earlier, total)
        values = values * rescale + tl.sum(more * shares[:, None], 0)
    factor, shift, log_sum = finish(shift, total, scales, captured, field(run, SEQUENCE), h)
    values, place = values * (factor * unit(total)), result_rows(run, token, h)
    out = results[0] + place * VALUE_WIDTH + component
    tl.store(out, values.to(out.dtype.element_ty), component < VALUE_WIDTH)
    store_rows(results, place, shift, log_sum, None)
