"""Selected attention: the block-sparse branch of Native Sparse Attention (NSA; Yuan et al., 2025), and its gradient.

Each token and KV head has a list of blocks of keys, and a visit is one entry of a list. Over the listed keys,

    p = softmax(scale · q @ kᵀ)      out = p @ v      ds = p · (d_out @ vᵀ - delta)
    dq = scale · ds @ k      dk = scale · dsᵀ @ q      dv = pᵀ @ d_out

A kernel by query owns a list and reads its keys, as NSA's does. A kernel by block holds a block of keys and reads the
queries that visit it, and each visit writes a part of the result, which a second kernel merges.

Tokens count through the batch. `lengths` are the queries and the keys of a batch item. A side is the width of the keys
or the values, and that of their tile.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def vectors(rows, exists, side: tl.constexpr):
    """The addresses of the vectors that start at `rows`, and which exist."""
    component = tl.arange(0, side[1])[None, :]
    return rows[:, None] + component, exists[:, None] if side[0] == side[1] else exists[:, None] & (component < side[0])


@jit
def read(array, place, exists, side: tl.constexpr):
    """Read q, k, v or d_out. A place is the batch item, the tokens in it and the heads."""
    rows = array[0] + (place[0].to(tl.int64) * array[1] + place[2] * array[3]) + place[1].to(tl.int64) * array[2]
    return tl.load(*vectors(rows, exists, side), 0.0)


@jit
def load(array, at, exists, side: tl.constexpr):
    return tl.load(*vectors(array + at.to(tl.int64) * side[0], exists, side), 0.0)


@jit
def store(array, at, exists, side: tl.constexpr, values):
    addresses, mask = vectors(array + at.to(tl.int64) * side[0], exists, side)
    # The L2 cache is for the keys.
    tl.store(addresses, values.to(array.dtype.element_ty), mask, eviction_policy="evict_first")


@jit
def add_to_keys(array, lengths, place, exists, side: tl.constexpr, values):
    at = (place[0] * lengths[1] + place[1]) * KEY_HEADS + place[2]
    addresses, mask = vectors(array + at.to(tl.int64) * side[0], exists, side)
    tl.atomic_add(addresses, values, mask, sem="relaxed")


@jit
def last_key(lengths, query):
    if CAUSAL:
        return query + (lengths[1] - lengths[0])
    else:
        return query * 0 + (lengths[1] - 1)


@jit
def of_rows(rows, at, exists):
    """Load the rows' shifts, the inverses of their totals, and their deltas."""
    return tl.load(rows[0] + at, exists, 0.0), tl.load(rows[1] + at, exists, 0.0), tl.load(rows[2] + at, exists, 0.0)


@jit
def own_list(program, lengths, blocks):
    """Its entries, its KV head, and its rows: their place in q, their numbers and whether they exist."""
    head_tiles: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    # The tokens of a KV head run together, and share its keys in the L2 cache.
    head, query = program // head_tiles // lengths[0], program // head_tiles % lengths[0]
    item, key_head, member = head // KEY_HEADS, head % KEY_HEADS, program % head_tiles * ROWS + tl.arange(0, ROWS)
    number, place = (item * lengths[0] + query) * KEY_HEADS + key_head, (item, query, key_head * GROUP + member)
    return blocks + number * LISTED, key_head, place, number * GROUP + member, member < GROUP


@jit
def listed(entries, last, start):
    """A tile of a list's keys, and -1 for each that the token does not see."""
    column = start + tl.arange(0, COLUMNS)
    block = tl.load(entries + tl.minimum(column // SIZE, LISTED - 1))
    j = block * SIZE + column % SIZE
    return tl.where((column < LISTED * SIZE) & (block >= 0) & (j <= last), j, -1)


@jit
def finish(values, scale, shift, total, at, exists, losses, results):
    """`losses` has NaN for each list that is lost, and 0 for the others."""
    out, shifts, totals = results
    total += tl.load(losses + at // GROUP, exists, 0.0)
    store(out, at, exists, V, values * over_total(scale, total)[:, None])
    tl.store(shifts + at, shift, exists)
    tl.store(totals + at, total, exists)


@jit
def attend_list(program, inputs, blocks, losses, results, is_careful: tl.constexpr):
    """Store the list's results, and return its sums. With care, those cannot overflow."""
    q, k, v, scale, lengths = inputs
    entries, key_head, own, at, exists = own_list(program, lengths, blocks)
    queries, factor, last = read(q, own, exists, K), tl.load(scale), last_key(lengths, own[1])
    has_unit: tl.constexpr = is_careful and queries.dtype != tl.float16
    values = tl.full((ROWS, V[1]), 0, tl.float32)
    shift, total = tl.full((ROWS,), LOWEST, tl.float32), tl.full((ROWS,), 0, tl.float32)
    ahead = listed(entries, last, 0)
    for start in range(0, LISTED * SIZE, COLUMNS):
        j, ahead = ahead, listed(entries, last, start + COLUMNS)
        place, earlier = (own[0], j, key_head), total
        s = matmul(queries, tl.trans(read(k, place, j >= 0, K)))
        p, rescale, shift, total = softmax_step(tl.where(j[None, :] >= 0, s * factor, -INFINITY), shift, total)
        if has_unit:
            p, rescale = in_units(p, rescale, earlier, total)
        values = matmul(p, read(v, place, j >= 0, V), values * rescale[:, None])
    finish(values, unit(total) if has_unit else 1.0, shift, total, at, exists, losses, results)
    return values


@jit(noinline=True)
def attend_with_care(program, inputs, blocks, losses, results):
    attend_list(program, inputs, blocks, losses, results, True)


@jit
def pull_list(program, inputs, d_out, rows, blocks, results):
    """Store the list's dq, and add to dk and dv. dk lacks the scale."""
    q, k, v, scale, lengths = inputs
    dq, dk, dv = results
    entries, key_head, own, at, exists = own_list(program, lengths, blocks)
    queries, d_outs, factor = read(q, own, exists, K), read(d_out, own, exists, V), tl.load(scale)
    shift, inverse, delta = of_rows(rows, at, exists)
    total, last = tl.full((ROWS, K[1]), 0, tl.float32), last_key(lengths, own[1])
    ahead = listed(entries, last, 0)
    for start in range(0, LISTED * SIZE, COLUMNS):
        j, ahead = ahead, listed(entries, last, start + COLUMNS)
        place, keep = (own[0], j, key_head), exists[:, None] & (j[None, :] >= 0)
        keys, values = read(k, place, j >= 0, K), read(v, place, j >= 0, V)
        logits = matmul(queries, tl.trans(keys)) * factor
        p = tl.where(keep, tl.exp2((logits - shift[:, None]) * LOG2_E) * inverse[:, None], 0.0)
        ds = tl.where(keep, p * (matmul(d_outs, tl.trans(values)) - delta[:, None]), 0.0)
        total = matmul(ds, keys, total)
        add_to_keys(dk, lengths, place, j >= 0, K, matmul(tl.trans(ds), queries))
        add_to_keys(dv, lengths, place, j >= 0, V, matmul(tl.trans(p), d_outs))
    store(dq, at, exists, K, total * factor)


@jit
def forward_by_query(q, k, v, scale, lengths, blocks, losses, results):
    inputs = q, k, v, scale, lengths
    values = attend_list(tl.program_id(0), inputs, blocks, losses, results, False)
    if not is_finite(tl.sum(tl.sum(values, 1))):
        tl.debug_barrier()
        attend_with_care(tl.program_id(0), inputs, blocks, losses, results)


@jit
def backward_by_query(q, k, v, scale, lengths, d_out, rows, blocks, results):
    pull_list(tl.program_id(0), (q, k, v, scale, lengths), d_out, rows, blocks, results)


@jit
def own_span(chosen, programs):
    """SPAN programs of a kernel by query, as a range. It is empty if none of them is chosen."""
    start = tl.program_id(0) * SPAN
    at = start + tl.arange(0, SPAN)
    return start, tl.where(
        is_any(tl.load(chosen + at, at < programs, 0) != 0), tl.minimum(start + SPAN, programs), start
    )


@jit
def forward_of_some(q, k, v, scale, lengths, blocks, losses, chosen, programs, results):
    start, stop = own_span(chosen, programs)
    for program in range(start, stop):
        if tl.load(chosen + program) != 0:
            attend_list(program, (q, k, v, scale, lengths), blocks, losses, results, True)


@jit
def backward_of_some(q, k, v, scale, lengths, d_out, rows, blocks, chosen, programs, results):
    start, stop = own_span(chosen, programs)
    for program in range(start, stop):
        if tl.load(chosen + program) != 0:
            pull_list(program, (q, k, v, scale, lengths), d_out, rows, blocks, results)


@jit
def own_tokens(chunk):
    """Where a chunk's tokens start and stop. A chunk is its number, its size, and the number of all tokens."""
    first = tl.load(chunk[0]) * chunk[1]
    return first, tl.minimum(first + chunk[1], chunk[2])


@jit
def own_visits(chunk):
    """Where the chunk's visits start, and where this program's start and stop, among those sorted by their blocks."""
    first, end = own_tokens(chunk)
    start = first * (KEY_HEADS * LISTED) + tl.program_id(0) * RUN
    return first * (KEY_HEADS * LISTED), start, tl.minimum(start + RUN, end * (KEY_HEADS * LISTED))


@jit
def held_block(order, lengths, start, stop):
    """Where the visits to the next block stop, and whether it is one. Then its keys' place, and which are seen."""
    targets, visits, count = order
    target, at, blocks = tl.load(targets + start), start + tl.arange(0, RUN), ceil_div(lengths[1], SIZE)
    end = start + tl.sum((tl.load(targets + at, at < stop, -1) == target).to(tl.int32))
    head, block = target % (count + 1) // blocks, target % (count + 1) % blocks
    item, j = head // KEY_HEADS, block * SIZE + tl.arange(0, COLUMNS)
    last = last_key(lengths, tl.load(visits + end - 1) // (KEY_HEADS * LISTED) - item * lengths[0])
    is_seen = (tl.arange(0, COLUMNS) < SIZE) & (j <= last)
    return end, target % (count + 1) < count, (item, j, head % KEY_HEADS), is_seen


@jit
def visitors(visits, lengths, held, first, start, end, first_row):
    """For a tile of rows: whether they exist, their place in q, their numbers, and those of their parts."""
    row = first_row + tl.arange(0, ROWS)
    visit, member = tl.load(visits + tl.minimum(start + row // GROUP, end - 1)), row % GROUP
    number = (visit.to(tl.uint32) // LISTED).to(tl.int32)
    query = (number.to(tl.uint32) // KEY_HEADS).to(tl.int32) - held[0] * lengths[0]
    place = held[0], query, held[2] * GROUP + member
    return start + row // GROUP < end, place, number * GROUP + member, (visit - first) * GROUP + member


@jit
def forward_by_block(q, k, v, scale, lengths, order, chunk, parts, part_rows):
    first, start, stop = own_visits(chunk)
    factor = tl.load(scale)
    while start < stop:
        end, is_block, held, is_seen = held_block(order, lengths, start, stop)
        if is_block:
            keys, values = read(k, held, is_seen, K), read(v, held, is_seen, V)
            for first_row in range(0, (end - start) * GROUP, ROWS):
                exists, place, _, part = visitors(order[1], lengths, held, first, start, end, first_row)
                s = matmul(read(q, place, exists, K), tl.trans(keys))
                keep = is_seen[None, :] & (held[1][None, :] <= last_key(lengths, place[1])[:, None])
                p, _rescale, shift, total = softmax_step(tl.where(keep, s * factor, -INFINITY), LOWEST, 0.0)
                summed = matmul(p, values)
                if parts.dtype.element_ty == tl.float16:  # It holds a mean, since the sum would often overflow.
                    summed *= (1 / tl.where(total == 0, 1.0, total))[:, None]
                store(parts, part, exists, V, summed)
                tl.store(part_rows + 2 * part, shift, exists)
                tl.store(part_rows + 2 * part + 1, total, exists)
        start = end


@jit
def backward_by_block(q, k, v, scale, lengths, d_out, rows, order, chunk, parts, dk, dv):
    """Store each visit's part of dq, and add to dk and dv. dk lacks the scale."""
    first, start, stop = own_visits(chunk)
    factor = tl.load(scale)
    while start < stop:
        end, is_block, held, is_seen = held_block(order, lengths, start, stop)
        if is_block:
            keys, values = read(k, held, is_seen, K), read(v, held, is_seen, V)
            d_keys, d_values = tl.full((COLUMNS, K[1]), 0, tl.float32), tl.full((COLUMNS, V[1]), 0, tl.float32)
            for first_row in range(0, (end - start) * GROUP, ROWS):
                exists, place, at, part = visitors(order[1], lengths, held, first, start, end, first_row)
                queries, d_outs = read(q, place, exists, K), read(d_out, place, exists, V)
                shift, inverse, delta = of_rows(rows, at, exists)
                last = tl.where(exists, last_key(lengths, place[1]), -1)
                keep = is_seen[:, None] & (held[1][:, None] <= last[None, :])
                logits = matmul(keys, tl.trans(queries)) * factor
                p = tl.where(keep, tl.exp2((logits - shift[None, :]) * LOG2_E) * inverse[None, :], 0.0)
                d_values = matmul(p, d_outs, d_values)
                ds = tl.where(keep, p * (matmul(values, tl.trans(d_outs)) - delta[None, :]), 0.0).to(keys.dtype)
                d_keys = matmul(ds, queries, d_keys)
                store(parts, part, exists, K, tl.trans(matmul(tl.trans(keys), ds)) * factor)
            add_to_keys(dk, lengths, held, is_seen, K, d_keys)
            add_to_keys(dv, lengths, held, is_seen, V, d_values)
        start = end


@jit
def rows_to_merge(blocks, chunk):
    """Their numbers and whether they exist, and then their lists and first parts."""
    first, end = own_tokens(chunk)
    own = tl.program_id(0) * MERGED_ROWS + tl.arange(0, MERGED_ROWS)
    at = first * (KEY_HEADS * GROUP) + own
    return (
        at,
        at < end * (KEY_HEADS * GROUP),
        blocks + at // GROUP * LISTED,
        own // GROUP * (LISTED * GROUP) + own % GROUP,
    )


@jit
def merge_parts(parts, part_rows, blocks, losses, chunk, results):
    """A row whose sums are not finite gets a total of NaN, which has its list computed again by query."""
    at, exists, lists, first = rows_to_merge(blocks, chunk)
    values = tl.full((MERGED_ROWS, V[1]), 0, tl.float32)
    shift, total = tl.full((MERGED_ROWS,), LOWEST, tl.float32), tl.full((MERGED_ROWS,), 0, tl.float32)
    for entry in tl.range(0, LISTED, loop_unroll_factor=4):
        part, is_part = first + entry * GROUP, tl.load(lists + entry, exists, -1) >= 0
        theirs, totals = tl.load(part_rows + 2 * part, is_part, LOWEST), tl.load(part_rows + 2 * part + 1, is_part, 0.0)
        rescale, factor, shift, total = softmax_merge(shift, total, theirs, totals)
        if parts.dtype.element_ty == tl.float16:
            factor *= totals
        values = tl.fma(load(parts, part, is_part, V).to(tl.float32), factor[:, None], values * rescale[:, None])
    total = tl.where(is_finite(tl.sum(values, 1)), total, float("nan"))
    finish(values, 1.0, shift, total, at, exists, losses, results)


@jit
def add_parts(parts, blocks, chunk, dq):
    at, exists, lists, first = rows_to_merge(blocks, chunk)
    total = tl.full((MERGED_ROWS, K[1]), 0, tl.float32)
    for entry in tl.range(0, LISTED, loop_unroll_factor=4):
        total += load(parts, first + entry * GROUP, tl.load(lists + entry, exists, -1) >= 0, K).to(tl.float32)
    store(dq, at, exists, K, total)
