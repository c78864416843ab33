"""The two kernels. This file is not imported: `launch.py` puts a call's constants and functions before its text.

A band is TOKENS tokens of one sequence, and a lane is TILE_HEADS query heads of one key head. Together they are the
rows of a tile. A program of the first kernel folds a piece of a band's keys, and the second joins the pieces.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

LOWEST = tl.constexpr(-3.4028234663852886e38)
# From a difference of logits to a power of 2.
TO_EXPONENT = tl.constexpr(FACTOR * 1.4426950408889634)
LANES_OF_GROUP = tl.constexpr((GROUP + TILE_HEADS - 1) // TILE_HEADS)
# The keys in a tile that needs its mask, where others do not.
EDGE = tl.constexpr(max(COLUMNS.value // 2, 16))
# The rows and the keys in a tile of the second attempt. With more, the first one would be short of registers too.
CAREFUL_ROWS, CAREFUL = tl.constexpr(min(ROWS.value, 32)), tl.constexpr(min(COLUMNS.value, 32))
LIVE_ROWS = tl.constexpr(TOKENS * TILE_HEADS)
MAY_OVERFLOW = tl.constexpr(tl.float16 != OPERAND)


@jit
def field(plan, name: tl.constexpr):
    return tl.load(plan + name * ENTRIES)


@jit
def find(plan, ends: tl.constexpr, number):
    """The entry of the plan whose run holds this number. It is ENTRIES if none does."""
    entry = tl.full((), 0, tl.int32)
    for level in tl.static_range(SEARCH_LEVELS):
        last = entry + (tl.arange(0, SEARCH_WIDTH) + 1) * SEARCH_WIDTH ** (SEARCH_LEVELS - 1 - level) - 1
        is_before = tl.load(plan + ends * ENTRIES + last, last < ENTRIES, 2147483647) <= number
        entry += tl.sum(is_before.to(tl.float32)).to(tl.int32) * SEARCH_WIDTH ** (SEARCH_LEVELS - 1 - level)
    return entry


@jit
def rows_of(plan, band, lane, row):
    """Each row's head, position and place in q, and whether it exists. One that does not copies one that does."""
    token, member = band * TOKENS + row // TILE_HEADS, lane % LANES_OF_GROUP * TILE_HEADS + row % TILE_HEADS
    exists = (row < LIVE_ROWS) & (token < field(plan, RUN_TOKENS)) & (member < GROUP)
    token = tl.minimum(token, tl.minimum(field(plan, RUN_TOKENS), (band + 1) * TOKENS) - 1)
    h = lane // LANES_OF_GROUP * GROUP + tl.minimum(member, GROUP - 1)
    return h, field(plan, POSITION) + token, (field(plan, TOKEN) + token).to(tl.int64) * HEADS + h, exists


@jit
def product(a, b, total=None):
    return tl.dot(a, b, total, input_precision="ieee")


@jit
def load_queries(q, place, first: tl.constexpr, size: tl.constexpr):
    component = first + tl.arange(0, size)[None, :]
    return tl.load(q + place[:, None] * WIDTH + component, component < WIDTH, 0.0)


@jit
def prepare_queries(q, place, scales, key_head):
    """Their two parts, and the factor of each row's products."""
    main = load_queries(q, place, 0, MAIN)
    rest = load_queries(q, place, MAIN, REST) if REST else main
    factor = tl.full(place.shape, 1.0, tl.float32)
    if RESCALES_QUERIES:
        # A power of 2 brings each query into the range of float16.
        main, rest = main.to(tl.float32), rest.to(tl.float32)
        largest = tl.maximum(tl.max(tl.abs(main), 1), tl.max(tl.abs(rest), 1))
        exponent = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 15), 254)
        up = ((268 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
        main, rest, factor = main * up, rest * up, ((exponent - 14) << 23).to(tl.float32, bitcast=True)
    if HAS_K_SCALE:
        scale = tl.load(scales[0] + key_head)
        if MAY_OVERFLOW:
            # As in `storage.balanced`.
            exponent = (tl.minimum(tl.abs(scale).to(tl.int32, bitcast=True) >> 23, 127) + 127) >> 1
            down = (exponent << 23).to(tl.float32, bitcast=True)
            main, rest, scale = main.to(tl.float32) * down, rest.to(tl.float32) * down, tl.div_rn(scale, down)
        factor *= scale
    return main.to(OPERAND), rest.to(OPERAND), factor


@jit
def divided(start, columns: tl.constexpr):
    """The quotients and remainders of a tile's keys by the size of a page."""
    own = tl.arange(0, columns)
    if columns % PAGE_SIZE == 0:
        return start // PAGE_SIZE + own // PAGE_SIZE, own % PAGE_SIZE
    else:
        return (start + own).to(tl.uint32) // PAGE_SIZE, (start + own).to(tl.uint32) % PAGE_SIZE


@jit
def pages_of(span, start, j, entry, is_full: tl.constexpr):
    """Those of a tile, with PAGES for each key that is not to be read. In an unpaged cache, a page is one key."""
    table, n, first, end = span
    if TABLE == "pages":
        own = table[0] + n.to(tl.int64) * TABLE_WIDTH
        if is_full:
            return tl.load(own + entry)
        else:
            return tl.where((first <= j) & (j < end), tl.load(own + tl.minimum(entry, TABLE_WIDTH - 1)), PAGES)
    elif TABLE == "tiles":
        j += tl.load(table[0] + n.to(tl.int64) * TABLE_WIDTH + start // COLUMNS, start < end, PAGES)
        j -= start // COLUMNS * COLUMNS
        return tl.where(j < tl.load(table[1] + n), j, PAGES)
    else:
        return tl.where((first <= j) & (j < end), j, PAGES)


@jit
def place_of(page, slot, n, key_head, is_full: tl.constexpr):
    """Two parts of each key's slot, its head and whether it is read. A loop may compute the second part only once."""
    in_use = tl.full(page.shape, 1, tl.int1) if is_full else page < PAGES
    if TABLE == "pages":
        return page.to(tl.uint32).to(tl.int64) * PAGE_SIZE, slot.to(tl.int64), key_head, in_use
    else:
        return page.to(tl.int64), tl.full(page.shape, PAGES, tl.int64) * n, key_head, in_use


@jit
def weigh(p, counts, values, total):
    """Given which pairs count, the others add nothing, even if their values are not finite."""
    if counts is None:
        return product(p, values, total)
    else:
        wide, counts = values.to(tl.float32), tl.where(counts, 1.0, 0.0).to(tl.float16)
        total = product(p, tl.where(tl.abs(wide) < float("inf"), wide, 0.0).to(OPERAND), total)
        # NaN both rises and falls.
        rises = product(counts, tl.where(wide < float("inf"), 0.0, 1.0).to(tl.float16)) > 0
        falls = product(counts, tl.where(wide > float("-inf"), 0.0, 1.0).to(tl.float16)) > 0
        return total + tl.where(rises, float("inf"), 0.0) - tl.where(falls, float("inf"), 0.0)


@jit
def add_values(sums, p, counts, decay, v, place, keys):
    """The two sums are of the even and the odd components if PAIRS, and else of the main ones and the rest."""
    if PAIRS:
        values = read_pairs(v, place, V, VALUE_MAIN)
        return weigh(p, counts, values[0], sums[0] * decay), weigh(p, counts, values[1], sums[1] * decay)
    else:
        main = weigh(p, counts, keys if VALUES_ARE_KEYS else read(v, place, V, 0, VALUE_MAIN), sums[0] * decay)
        if IS_CROWDED and ON_NVIDIA:
            # Any use waits for the product. One that ran on into the next tile would keep the registers of p.
            main = tl.inline_asm_elementwise("", "=f,0", [main], tl.float32, True, 1)
        if VALUE_REST:
            return main, weigh(p, counts, read(v, place, V, VALUE_MAIN, VALUE_REST), sums[1] * decay)
        else:
            return main, sums[1]


@jit
def fold_tile(
    state, queries, cache, rows, span, start, columns: tl.constexpr, is_full: tl.constexpr, is_careful: tl.constexpr
):
    """Every pair of a full tile counts."""
    sums, shift, total = state
    main, rest, factor = queries
    k, v, key_head = cache
    tables, n, h, i = rows
    j = start + tl.arange(0, columns)
    entry, slot = divided(start, columns)
    # Triton shares the stages between the table and the pages: 5 of them load each two tiles ahead.
    page = pages_of(span, start, j, entry, is_full)
    place = place_of(page, slot, n, key_head, is_full)
    keys = read(k, place, K, 0, MAIN)
    s = product(main, tl.trans(keys))
    if REST:
        s = product(rest, tl.trans(read(k, place, K, MAIN, REST)), s)
    if RESCALES_QUERIES or HAS_K_SCALE:
        s *= factor[:, None]
    if MARK_WORDS:
        s = tl.where(is_marked(k, place)[None, :], float("nan"), s)
    j = page if TABLE == "tiles" else j
    pair = tables, n, h[:, None], i[:, None], j[None, :]
    logits = tl.broadcast_to(logit(s, *pair), s.shape)
    if not is_full:
        logits = tl.where((page < PAGES)[None, :] & keep(*pair), logits, float("-inf"))
    greatest = tl.maximum(shift, tl.max(logits, 1))
    p, decay = tl.exp2((logits - greatest[:, None]) * TO_EXPONENT), tl.exp2((shift - greatest) * TO_EXPONENT)
    earlier, total = total, tl.fma(total, decay, tl.sum(p, 1))
    if MAY_OVERFLOW and is_careful:
        share = per_unit(total)
        p, decay = p * share[:, None], decay * (above(earlier) * share)
    counts = tl.where(logits == float("-inf"), 0.0, weight(*pair)) != 0 if is_careful else None
    return add_values(sums, (p * weight(*pair)).to(OPERAND), counts, decay[:, None], v, place, keys), greatest, total


@jit
def fold_tiles(queries, cache, rows, span, full, is_careful: tl.constexpr):
    """Over the keys of `span`. Every pair counts from `full[0]` to `full[1]`."""
    height: tl.constexpr = CAREFUL_ROWS if is_careful else ROWS
    main = tl.full((height, VALUE_MAIN // (1 + PAIRS)), 0, tl.float32)
    sums = main, tl.full((height, VALUE_REST), 0, tl.float32) if VALUE_REST else main
    state = sums, tl.full((height,), LOWEST, tl.float32), tl.full((height,), 0, tl.float32)
    if is_careful:
        for start in tl.range(span[2] // CAREFUL * CAREFUL, span[3], CAREFUL, num_stages=1):
            state = fold_tile(state, queries, cache, rows, span, start, CAREFUL, False, True)
    elif HAS_FULL_TILES:
        # In one loop with the masks, the products would be short of registers and wait for each other.
        gap = (full[0] + COLUMNS - 1) // COLUMNS * COLUMNS
        length = tl.maximum(tl.minimum(full[1], span[3]) - gap, 0) // COLUMNS * COLUMNS
        for at in range(span[2] // EDGE * EDGE, span[3] - length, EDGE):
            start = tl.where(at < gap, at, at + length)
            state = fold_tile(state, queries, cache, rows, span, start, EDGE, False, False)
        for start in range(gap, gap + length, COLUMNS):
            state = fold_tile(state, queries, cache, rows, span, start, COLUMNS, True, False)
    else:
        for start in range(span[2] // COLUMNS * COLUMNS, span[3], COLUMNS):
            state = fold_tile(state, queries, cache, rows, span, start, COLUMNS, False, False)
    return state


@jit
def is_spoiled(sums, total):
    """Whether a row with finite weights has overflowed, or met a value that is not finite and may be left out."""
    every = tl.sum(sums[0], 1)
    if PAIRS or VALUE_REST:
        every += tl.sum(sums[1], 1)
    return tl.max(tl.where(tl.abs(every) < float("inf"), 0.0, tl.where(total >= 0, 1.0, 0.0))) > 0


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
def finish(shift, total, scales, tables, n, h):
    """With the sink: the factor of a row's sum of values, its shift and the log of its total."""
    own = sink(tables, n, h)
    greatest = tl.maximum(shift, own)
    decay = tl.exp2((shift - greatest) * TO_EXPONENT)
    total = total * decay + tl.exp2((own - greatest) * TO_EXPONENT)
    factor = tl.div_rn(decay, tl.where(total == 0, 1.0, total))
    if HAS_V_SCALE:
        factor *= tl.load(scales[-1] + h // GROUP)
    return factor, greatest, libdevice.log(total)


@jit
def fold_piece(q, k, v, scales, table, reach, plan, tables, results, row, is_careful: tl.constexpr):
    """It stores the piece's results, and gives its sums and totals."""
    parts, part_rows, out, shifts, log_sums = results
    number, lane = tl.program_id(0) // LANES, tl.program_id(0) % LANES
    # The last band of a sequence has the most keys, and so comes first.
    back, pieces, n = field(plan, PROGRAM_END) - 1 - number, field(plan, PIECES), field(plan, SEQUENCE)
    band, piece, key_head = back // pieces, pieces - 1 - back % pieces, lane // LANES_OF_GROUP
    h, i, place, exists = rows_of(plan, band, lane, row)
    main, rest, factor = prepare_queries(q, place, scales, key_head)

    lowest = field(plan, POSITION) + band * TOKENS
    highest = field(plan, POSITION) + tl.minimum(field(plan, RUN_TOKENS), (band + 1) * TOKENS) - 1
    left, right = tl.load(reach), tl.load(reach + 1)
    first = tl.minimum(tl.maximum(lowest - left, field(plan, FIRST_KEY)), field(plan, END_KEY))
    end = tl.maximum(tl.minimum(highest + right, field(plan, END_KEY) - 1) + 1, first)
    tiles = tl.where(end > first, (end + COLUMNS - 1) // COLUMNS - first // COLUMNS, 0)
    start = first // COLUMNS + tiles // pieces * piece + tl.minimum(tiles % pieces, piece)
    stop = start + tiles // pieces + (piece < tiles % pieces).to(tl.int32)
    first, end = tl.maximum(first, start * COLUMNS), tl.where(stop > start, tl.minimum(end, stop * COLUMNS), 0)
    span = table, n, first, end
    full = tl.maximum(highest - left, first), tl.minimum(lowest + right, field(plan, END_KEY) - 1) + 1
    sums, shift, total = fold_tiles((main, rest, factor), (k, v, key_head), (tables, n, h, i), span, full, is_careful)
    unit = above(total) if MAY_OVERFLOW and is_careful else 1.0
    total = tl.where(field(plan, IS_LOST) != 0, float("nan"), total)

    # Reading this again has the rows computed again. Kept from before the loops, they would crowd the registers.
    h, _, place, exists = rows_of(plan, back // tl.load(plan + PIECES * ENTRIES, volatile=True), lane, row)
    if pieces == 1:
        factor, shift, log_sum = finish(shift, total, scales, tables, n, h)
        store_sums(out + place * VALUE_WIDTH, exists, sums, (factor * unit)[:, None])
        tl.store(shifts + place, shift, exists)
        tl.store(log_sums + place, log_sum, exists)
    else:
        at = ((field(plan, SLOT_END) - 1 - back) * LANES + lane).to(tl.int64) * LIVE_ROWS + row
        store_sums(parts + at * VALUE_WIDTH, exists, sums, (unit * per_unit(total))[:, None])
        tl.store(part_rows + 2 * at, shift, exists)
        tl.store(part_rows + 2 * at + 1, total, exists)
    return sums, total


@jit(noinline=True)
def fold_with_care(q, k, v, scales, table, reach, plan, tables, results):
    """Inlined, it would take registers from the loops of the first attempt."""
    for first in range(0, LIVE_ROWS, CAREFUL_ROWS):
        fold_piece(q, k, v, scales, table, reach, plan, tables, results, first + tl.arange(0, CAREFUL_ROWS), True)


@jit
def fold_pieces(q, k, v, scales, table, reach, plan, tables, parts, part_rows, out, shifts, log_sums):
    entry = find(plan, PROGRAM_END, tl.program_id(0) // LANES)
    if entry >= ENTRIES:
        return
    results = parts, part_rows, out, shifts, log_sums
    sums, total = fold_piece(q, k, v, scales, table, reach, plan + entry, tables, results, tl.arange(0, ROWS), False)
    if is_spoiled(sums, total):
        # Other threads may store a row this time.
        tl.debug_barrier()
        fold_with_care(q, k, v, scales, table, reach, plan + entry, tables, results)


@jit
def join_pieces(parts, part_rows, scales, plan, tables, out, shifts, log_sums):
    """A program has some components of one row, of a band that has several pieces."""
    blocks: tl.constexpr = (VALUE_WIDTH + JOIN_WIDTH - 1) // JOIN_WIDTH
    own, component = tl.program_id(0) // blocks, tl.program_id(0) % blocks * JOIN_WIDTH + tl.arange(0, JOIN_WIDTH)
    number, lane, row = own // (LANES * LIVE_ROWS), own // LIVE_ROWS % LANES, own % LIVE_ROWS
    entry = find(plan, JOIN_END, number)
    if entry >= ENTRIES:
        return
    plan += entry
    band, pieces = field(plan, JOIN_END) - 1 - number, field(plan, PIECES)
    h, _, place, exists = rows_of(plan, band, lane, row)
    if exists == 0:
        return
    slot = field(plan, SLOT_END) - (band + 1) * pieces
    values, shift = tl.full((JOIN_WIDTH,), 0, tl.float32), tl.full((), LOWEST, tl.float32)
    total = tl.full((), 0, tl.float32)
    for start in range(0, pieces, JOIN_PIECES):
        piece = start + tl.arange(0, JOIN_PIECES)
        at, is_piece = ((slot + piece) * LANES + lane).to(tl.int64) * LIVE_ROWS + row, piece < pieces
        is_read = is_piece[:, None] & (component < VALUE_WIDTH)[None, :]
        more = tl.load(parts + at[:, None] * VALUE_WIDTH + component[None, :], is_read, 0.0)
        theirs, totals = tl.load(part_rows + 2 * at, is_piece, LOWEST), tl.load(part_rows + 2 * at + 1, is_piece, 0.0)
        greatest = tl.maximum(shift, tl.max(theirs))
        shares, decay = tl.exp2((theirs - greatest) * TO_EXPONENT), tl.exp2((shift - greatest) * TO_EXPONENT)
        before, shift, total = total, greatest, total * decay + tl.sum(totals * shares)
        share = per_unit(total)
        values = values * (decay * above(before) * share) + tl.sum(more * (shares * above(totals) * share)[:, None], 0)
    factor, shift, log_sum = finish(shift, total, scales, tables, field(plan, SEQUENCE), h)
    values *= factor * above(total)
    tl.store(out + place * VALUE_WIDTH + component, values.to(out.dtype.element_ty), component < VALUE_WIDTH)
    tl.store(shifts + place, shift)
    tl.store(log_sums + place, log_sum)
