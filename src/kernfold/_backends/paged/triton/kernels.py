"""The two kernels. This file is not imported: `source.py` puts a call's constants and functions before its text.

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
LIVE_ROWS = tl.constexpr(TOKENS * TILE_HEADS)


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
def prepare_queries(q, place):
    """Their two parts, and the factor of each row's products."""
    main = load_queries(q, place, 0, MAIN)
    rest = load_queries(q, place, MAIN, REST) if REST else main
    factor = tl.full((ROWS,), 1.0, tl.float32)
    if RESCALES_QUERIES:
        # A power of 2 brings each query into the range of float16.
        main, rest = main.to(tl.float32), rest.to(tl.float32)
        largest = tl.maximum(tl.max(tl.abs(main), 1), tl.max(tl.abs(rest), 1))
        exponent = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 15), 254)
        up = ((268 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
        main, rest, factor = main * up, rest * up, ((exponent - 14) << 23).to(tl.float32, bitcast=True)
    return main.to(OPERAND), rest.to(OPERAND), factor


@jit
def pages_of(span, start, again: tl.constexpr = False):
    """Those of a tile, with PAGES for each key that is not to be read. In an unpaged cache, a page is one key."""
    table, n, first, end = span
    j = start + tl.arange(0, COLUMNS)
    if TABLE == "pages":
        entry = n.to(tl.int64) * TABLE_WIDTH + tl.minimum(j.to(tl.uint32) // PAGE_SIZE, TABLE_WIDTH - 1)
        return tl.where(
            (first <= j) & (j < end), tl.load(table[0] + entry, cache_modifier=".ca" if again else ""), PAGES
        )
    elif TABLE == "tiles":
        j += tl.load(table[0] + n.to(tl.int64) * TABLE_WIDTH + start // COLUMNS, start < end, PAGES) - start
        return tl.where(j < tl.load(table[1] + n), j, PAGES)
    else:
        return tl.where((first <= j) & (j < end), j, PAGES)


@jit
def place_of(page, start, n, key_head):
    if TABLE == "pages":
        slot = page.to(tl.uint32).to(tl.int64) * PAGE_SIZE + (start + tl.arange(0, COLUMNS)).to(tl.uint32) % PAGE_SIZE
    else:
        slot = n.to(tl.int64) * PAGES + page
    return slot, key_head, page < PAGES


@jit
def add_values(sums, p, decay, v, place, keys):
    even, odd = sums
    if PAIRS:
        values = read_pairs(v, place, V, VALUE_TILE)
        return product(p, values[0], even * decay[:, None]), product(p, values[1], odd * decay[:, None])
    else:
        return product(p, keys if VALUES_ARE_KEYS else read(v, place, V, 0, VALUE_TILE), even * decay[:, None]), odd


@jit
def fold_tiles(queries, k, v, key_head, rows, span, full):
    """Over the keys of `span`. Every pair counts from `full[0]` to `full[1]`."""
    main, rest, factor = queries
    tables, n, h, i = rows
    zeros = tl.full((ROWS, VALUE_TILE // (1 + PAIRS)), 0, tl.float32)
    sums, shift, total = (zeros, zeros), tl.full((ROWS,), LOWEST, tl.float32), tl.full((ROWS,), 0, tl.float32)
    for start in range(span[2] // COLUMNS * COLUMNS, span[3], COLUMNS):
        # Triton shares the stages between the table and the pages: 5 of them load each two tiles ahead.
        page = pages_of(span, start)
        place = place_of(page, start, n, key_head)
        keys = read(k, place, K, 0, MAIN)
        s = product(main, tl.trans(keys))
        if REST:
            s = product(rest, tl.trans(read(k, place, K, MAIN, REST)), s)
        if RESCALES_QUERIES or HAS_K_SCALE:
            s *= factor[:, None]
        j = page if TABLE == "tiles" else start + tl.arange(0, COLUMNS)
        pair = tables, n, h[:, None], i[:, None], j[None, :]
        logits = tl.broadcast_to(logit(s, *pair), s.shape)
        if not HAS_FULL_TILES:
            logits = tl.where((page < PAGES)[None, :] & keep(*pair), logits, float("-inf"))
        elif (start < full[0]) | (start + COLUMNS > full[1]):
            # A cache hint keeps this load apart from the one above, so that full tiles do not pay for it.
            logits = tl.where((pages_of(span, start, True) < PAGES)[None, :] & keep(*pair), logits, float("-inf"))
        greatest = tl.maximum(shift, tl.max(logits, 1))
        p, decay = tl.exp2((logits - greatest[:, None]) * TO_EXPONENT), tl.exp2((shift - greatest) * TO_EXPONENT)
        shift, total = greatest, tl.fma(total, decay, tl.sum(p, 1))
        sums = add_values(sums, (p * weight(*pair)).to(OPERAND), decay, v, place, keys)
    return tl.reshape(tl.join(*sums), (ROWS, VALUE_TILE)) if PAIRS else sums[0], shift, total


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
def fold_pieces(q, k, v, scales, table, reach, plan, tables, earlier, parts, part_rows, out, shifts, log_sums):
    """`earlier` is the same memory as the last three, if another launch has written some of their tokens."""
    number, lane = tl.program_id(0) // LANES, tl.program_id(0) % LANES
    entry = find(plan, PROGRAM_END, number)
    if entry >= ENTRIES:
        return
    plan += entry
    # The last band of a sequence has the most keys, and so comes first.
    back, pieces, n = field(plan, PROGRAM_END) - 1 - number, field(plan, PIECES), field(plan, SEQUENCE)
    band, piece, key_head, row = back // pieces, pieces - 1 - back % pieces, lane // LANES_OF_GROUP, tl.arange(0, ROWS)
    h, i, place, exists = rows_of(plan, band, lane, row)
    main, rest, factor = prepare_queries(q, place)
    if HAS_K_SCALE:
        factor *= tl.load(scales[0] + key_head)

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
    full = tl.maximum(highest - left, first), tl.minimum(lowest + right, field(plan, WHOLE_END) - 1) + 1
    values, shift, total = fold_tiles((main, rest, factor), k, v, key_head, (tables, n, h, i), span, full)

    component = tl.arange(0, VALUE_TILE)[None, :]
    is_stored = exists[:, None] & (component < VALUE_WIDTH)
    if pieces == 1:
        factor, shift, log_sum = finish(shift, total, scales, tables, n, h)
        result = (values * factor[:, None]).to(out.dtype.element_ty)
        tl.store(out + place[:, None] * VALUE_WIDTH + component, result, is_stored)
        tl.store(shifts + place, shift, exists)
        tl.store(log_sums + place, log_sum, exists)
    else:
        at = ((field(plan, SLOT_END) - 1 - back) * LANES + lane).to(tl.int64) * LIVE_ROWS + row
        tl.store(parts + at[:, None] * VALUE_WIDTH + component, values, is_stored)
        tl.store(part_rows + 2 * at, shift, exists)
        tl.store(part_rows + 2 * at + 1, total, exists)


@jit
def join_pieces(parts, part_rows, scales, plan, tables, earlier, out, shifts, log_sums):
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
        values = values * decay + tl.sum(more * shares[:, None], 0)
        shift, total = greatest, total * decay + tl.sum(totals * shares)
    factor, shift, log_sum = finish(shift, total, scales, tables, field(plan, SEQUENCE), h)
    tl.store(out + place * VALUE_WIDTH + component, (values * factor).to(out.dtype.element_ty), component < VALUE_WIDTH)
    tl.store(shifts + place, shift)
    tl.store(log_sums + place, log_sum)
