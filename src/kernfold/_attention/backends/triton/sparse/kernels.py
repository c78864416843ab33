"""The kernels of selected attention. This file is not imported: a call's constants are put before its text.

Tokens count through the batch. A list is the blocks of one token and key head, and a visit is one entry of a list.
Either a program owns a list and reads its keys, or it holds a block of keys and reads the queries that visit it.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)


@jit
def product(a, b, total=None):
    """total + a @ b, with a rounded to the dtype of b."""
    if b.dtype != tl.float32 or total is None:
        return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
    else:
        # A tile is summed apart, which rounds less. Triton would move a plain + back into the product.
        return tl.fma(tl.dot(a, b, input_precision="ieee"), 1.0, total)


@jit
def vectors(array, at, exists, side: tl.constexpr):
    """Their addresses in an array (any, width), and which exist. A side is that width, and a tile's."""
    component = tl.arange(0, side[1])[None, :]
    mask = exists[:, None] if side[0] == side[1] else exists[:, None] & (component < side[0])
    return array + at.to(tl.int64)[:, None] * side[0] + component, mask


@jit
def load(array, at, exists, side: tl.constexpr):
    addresses, mask = vectors(array, at, exists, side)
    return tl.load(addresses, mask, 0.0)


@jit
def store(array, at, exists, side: tl.constexpr, values):
    addresses, mask = vectors(array, at, exists, side)
    # The L2 cache is for the keys.
    tl.store(addresses, values.to(array.dtype.element_ty), mask, eviction_policy="evict_first")


@jit
def add(array, at, exists, side: tl.constexpr, values):
    addresses, mask = vectors(array, at, exists, side)
    tl.atomic_add(addresses, values, mask, sem="relaxed")


@jit
def last_key(token):
    if CAUSAL:
        return token % QUERIES + (KEYS - QUERIES)
    else:
        return token * 0 + (KEYS - 1)


@jit
def of_rows(rows, at, exists):
    """Their shifts, the inverses of their totals and their deltas."""
    return tl.load(rows[0] + at, exists, 0.0), tl.load(rows[1] + at, exists, 0.0), tl.load(rows[2] + at, exists, 0.0)


@jit
def own_list(program):
    """Its token and key head, and its rows of q. The tokens of a key head run together, and share its keys in L2."""
    lanes: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    lane, number = program % lanes, program // lanes
    token, key_head = number // (QUERIES * KEY_HEADS) * QUERIES + number % QUERIES, number // QUERIES % KEY_HEADS
    member = lane * ROWS + tl.arange(0, ROWS)
    return token, key_head, (token * KEY_HEADS + key_head) * GROUP + member, member < GROUP


@jit
def listed(blocks, token, key_head, start):
    """A tile of a list's keys, and -1 for each that the token does not see."""
    column = start + tl.arange(0, COLUMNS)
    block = tl.load(blocks + (token * KEY_HEADS + key_head) * LISTED + tl.minimum(column // SIZE, LISTED - 1))
    j = block * SIZE + column % SIZE
    return tl.where((column < LISTED * SIZE) & (block >= 0) & (j <= last_key(token)), j, -1)


@jit
def place_of_keys(item, key_head, j):
    return (item * KEYS + j) * KEY_HEADS + key_head


@jit
def finish(values, unit, shift, total, at, exists, losses, out, shifts, totals):
    """`losses` has NaN for each list that is lost, and 0 for the others."""
    total += tl.load(losses + at // GROUP, exists, 0.0)
    store(out, at, exists, V, values * tl.div_rn(unit, tl.where(total == 0, 1.0, total))[:, None])
    tl.store(shifts + at, shift, exists)
    tl.store(totals + at, total, exists)


@jit
def attend_list(program, q, k, v, scale, blocks, losses, out, shifts, totals, is_careful: tl.constexpr):
    """It stores the list's results, and gives its sums. With care, those cannot overflow."""
    token, key_head, at, exists = own_list(program)
    queries, factor = load(q, at, exists, K), tl.load(scale)
    has_unit: tl.constexpr = is_careful and queries.dtype != tl.float16
    values = tl.full((ROWS, V[1]), 0, tl.float32)
    shift, total = tl.full((ROWS,), LOWEST, tl.float32), tl.full((ROWS,), 0, tl.float32)
    ahead = listed(blocks, token, key_head, 0)
    for start in range(0, LISTED * SIZE, COLUMNS):
        j, ahead = ahead, listed(blocks, token, key_head, start + COLUMNS)
        place = place_of_keys(token // QUERIES, key_head, j)
        s = product(queries, tl.trans(load(k, place, j >= 0, K)))
        logits = tl.where(j[None, :] >= 0, s * factor, float("-inf"))
        greatest = tl.maximum(shift, tl.max(logits, 1))
        p, decay = tl.exp2((logits - greatest[:, None]) * LOG2_E), tl.exp2((shift - greatest) * LOG2_E)
        before, shift, total = total, greatest, tl.fma(total, decay, tl.sum(p, 1))
        if has_unit:
            share = per_unit(total)
            p, decay = p * share[:, None], decay * (above(before) * share)
        values = product(p, load(v, place, j >= 0, V), values * decay[:, None])
    finish(values, above(total) if has_unit else 1.0, shift, total, at, exists, losses, out, shifts, totals)
    return values


@jit(noinline=True)
def attend_with_care(program, q, k, v, scale, blocks, losses, out, shifts, totals):
    attend_list(program, q, k, v, scale, blocks, losses, out, shifts, totals, True)


@jit
def pull_list(program, q, k, v, scale, d_out, rows, blocks, dq, dk, dv):
    """It adds to dk and dv. dk lacks the scale."""
    token, key_head, at, exists = own_list(program)
    queries, d_outs, factor = load(q, at, exists, K), load(d_out, at, exists, V), tl.load(scale)
    shift, inverse, delta = of_rows(rows, at, exists)
    total = tl.full((ROWS, K[1]), 0, tl.float32)
    ahead = listed(blocks, token, key_head, 0)
    for start in range(0, LISTED * SIZE, COLUMNS):
        j, ahead = ahead, listed(blocks, token, key_head, start + COLUMNS)
        place, keep = place_of_keys(token // QUERIES, key_head, j), exists[:, None] & (j[None, :] >= 0)
        keys, values = load(k, place, j >= 0, K), load(v, place, j >= 0, V)
        logits = product(queries, tl.trans(keys)) * factor
        p = tl.where(keep, tl.exp2((logits - shift[:, None]) * LOG2_E) * inverse[:, None], 0.0)
        d_logit = tl.where(keep, p * (product(d_outs, tl.trans(values)) - delta[:, None]), 0.0)
        total = product(d_logit, keys, total)
        add(dk, place, j >= 0, K, product(tl.trans(d_logit), queries))
        add(dv, place, j >= 0, V, product(tl.trans(p), d_outs))
    store(dq, at, exists, K, total * factor)


@jit
def forward_by_query(q, k, v, scale, blocks, losses, out, shifts, totals):
    values = attend_list(tl.program_id(0), q, k, v, scale, blocks, losses, out, shifts, totals, False)
    if not tl.abs(tl.sum(tl.sum(values, 1))) < float("inf"):
        tl.debug_barrier()
        attend_with_care(tl.program_id(0), q, k, v, scale, blocks, losses, out, shifts, totals)


@jit
def backward_by_query(q, k, v, scale, d_out, rows, blocks, dq, dk, dv):
    """It adds to dk and dv."""
    pull_list(tl.program_id(0), q, k, v, scale, d_out, rows, blocks, dq, dk, dv)


@jit
def own_span(chosen):
    """SPAN programs of a kernel by query, as a range. It is empty if none of them is chosen."""
    start = tl.program_id(0) * SPAN
    at = start + tl.arange(0, SPAN)
    has_any = tl.max(tl.load(chosen + at, at < PROGRAMS, 0).to(tl.float32)) > 0
    return start, tl.where(has_any, tl.minimum(start + SPAN, PROGRAMS), start)


@jit
def forward_of_some(q, k, v, scale, blocks, losses, chosen, out, shifts, totals):
    start, stop = own_span(chosen)
    for program in range(start, stop):
        if tl.load(chosen + program) != 0:
            attend_list(program, q, k, v, scale, blocks, losses, out, shifts, totals, True)


@jit
def backward_of_some(q, k, v, scale, d_out, rows, blocks, chosen, dq, dk, dv):
    start, stop = own_span(chosen)
    for program in range(start, stop):
        if tl.load(chosen + program) != 0:
            pull_list(program, q, k, v, scale, d_out, rows, blocks, dq, dk, dv)


@jit
def own_visits(chunk):
    """Where this program's visits start and stop, among those that are sorted by their blocks."""
    start = tl.load(chunk) * (CHUNK * KEY_HEADS * LISTED) + tl.program_id(0) * RUN
    return start, tl.minimum(tl.minimum(start + RUN, (tl.load(chunk) + 1) * (CHUNK * KEY_HEADS * LISTED)), VISITS)


@jit
def held_block(targets, visits, start, stop):
    """Where the visits to the next block stop, and whether it is one. Then its keys, and which any visit sees."""
    target, at = tl.load(targets + start), start + tl.arange(0, RUN)
    end = start + tl.sum((tl.load(targets + at, at < stop, -1) == target).to(tl.float32)).to(tl.int32)
    head, block = target % (TARGETS + 1) // BLOCKS, target % (TARGETS + 1) % BLOCKS
    j, last = block * SIZE + tl.arange(0, COLUMNS), last_key(tl.load(visits + end - 1) // (KEY_HEADS * LISTED))
    is_seen = (tl.arange(0, COLUMNS) < SIZE) & (j <= last)
    return end, target % (TARGETS + 1) < TARGETS, j, place_of_keys(head // KEY_HEADS, head % KEY_HEADS, j), is_seen


@jit
def visits_at(visits, start, end, first_row):
    at = start + (first_row + tl.arange(0, ROWS)) // GROUP
    return tl.where(at < end, tl.load(visits + tl.minimum(at, end - 1)), -1)


@jit
def visitors(visit, first_row):
    """For a tile of rows: their places in q and among the chunk's parts, and the last keys that they see."""
    member, own = (first_row + tl.arange(0, ROWS)) % GROUP, tl.maximum(visit, 0).to(tl.uint32)
    part = (own % (CHUNK * KEY_HEADS * LISTED)).to(tl.int32) * GROUP + member
    return (own // LISTED).to(tl.int32) * GROUP + member, part, last_key((own // (KEY_HEADS * LISTED)).to(tl.int32))


@jit
def forward_by_block(q, k, v, scale, targets, visits, chunk, parts, part_rows):
    start, stop = own_visits(chunk)
    factor = tl.load(scale)
    while start < stop:
        end, is_block, j, place, is_seen = held_block(targets, visits, start, stop)
        if is_block:
            keys, values = load(k, place, is_seen, K), load(v, place, is_seen, V)
            for first_row in range(0, (end - start) * GROUP, ROWS):
                visit = visits_at(visits, start, end, first_row)
                at, part, last = visitors(visit, first_row)
                s = product(load(q, at, visit >= 0, K), tl.trans(keys))
                logits = tl.where(is_seen[None, :] & (j[None, :] <= last[:, None]), s * factor, float("-inf"))
                shift = tl.maximum(tl.max(logits, 1), LOWEST)
                p = tl.exp2((logits - shift[:, None]) * LOG2_E)
                total, summed = tl.sum(p, 1), product(p, values)
                if parts.dtype.element_ty == tl.float16:  # It holds a mean, since the sum would often overflow.
                    summed *= (1 / tl.where(total == 0, 1.0, total))[:, None]
                store(parts, part, visit >= 0, V, summed)
                tl.store(part_rows + 2 * part, shift, visit >= 0)
                tl.store(part_rows + 2 * part + 1, total, visit >= 0)
        start = end


@jit
def backward_by_block(q, k, v, scale, d_out, rows, targets, visits, chunk, parts, dk, dv):
    """As `backward_by_query`, with each visit's part of dq."""
    start, stop = own_visits(chunk)
    factor = tl.load(scale)
    while start < stop:
        end, is_block, j, place, is_seen = held_block(targets, visits, start, stop)
        if is_block:
            keys, values = load(k, place, is_seen, K), load(v, place, is_seen, V)
            d_keys, d_values = tl.full((COLUMNS, K[1]), 0, tl.float32), tl.full((COLUMNS, V[1]), 0, tl.float32)
            for first_row in range(0, (end - start) * GROUP, ROWS):
                visit = visits_at(visits, start, end, first_row)
                at, part, last = visitors(visit, first_row)
                queries, d_outs = load(q, at, visit >= 0, K), load(d_out, at, visit >= 0, V)
                shift, inverse, delta = of_rows(rows, at, visit >= 0)
                keep = is_seen[:, None] & (j[:, None] <= tl.where(visit >= 0, last, -1)[None, :])
                logits = product(keys, tl.trans(queries)) * factor
                p = tl.where(keep, tl.exp2((logits - shift[None, :]) * LOG2_E) * inverse[None, :], 0.0)
                d_values = product(p, d_outs, d_values)
                d_logit = tl.where(keep, p * (product(values, tl.trans(d_outs)) - delta[None, :]), 0.0).to(keys.dtype)
                d_keys = product(d_logit, queries, d_keys)
                store(parts, part, visit >= 0, K, tl.trans(product(tl.trans(keys), d_logit)) * factor)
            add(dk, place, is_seen, K, d_keys)
            add(dv, place, is_seen, V, d_values)
        start = end


@jit
def rows_to_join(blocks, chunk):
    """Their places in q and whether they exist, and then their lists and first parts."""
    own = tl.program_id(0) * JOINED_ROWS + tl.arange(0, JOINED_ROWS)
    at = tl.load(chunk) * (CHUNK * KEY_HEADS * GROUP) + own
    exists = (own < CHUNK * KEY_HEADS * GROUP) & (at < VISITS // LISTED * GROUP)
    return at, exists, blocks + at // GROUP * LISTED, own // GROUP * (LISTED * GROUP) + own % GROUP


@jit
def join_parts(parts, part_rows, blocks, losses, chunk, out, shifts, totals):
    """A row whose sums are not finite gets a total of NaN, which has its list computed again by query."""
    at, exists, lists, first = rows_to_join(blocks, chunk)
    values = tl.full((JOINED_ROWS, V[1]), 0, tl.float32)
    shift, total = tl.full((JOINED_ROWS,), LOWEST, tl.float32), tl.full((JOINED_ROWS,), 0, tl.float32)
    for entry in tl.range(0, LISTED, loop_unroll_factor=4):
        part, is_part = first + entry * GROUP, tl.load(lists + entry, exists, -1) >= 0
        theirs = tl.load(part_rows + 2 * part, is_part, LOWEST)
        greatest = tl.maximum(shift, theirs)
        factor, decay = tl.exp2((theirs - greatest) * LOG2_E), tl.exp2((shift - greatest) * LOG2_E)
        share = tl.load(part_rows + 2 * part + 1, is_part, 0.0) * factor
        if parts.dtype.element_ty == tl.float16:
            factor = share
        values = tl.fma(load(parts, part, is_part, V).to(tl.float32), factor[:, None], values * decay[:, None])
        shift, total = greatest, tl.fma(total, decay, share)
    total = tl.where(tl.abs(tl.sum(values, 1)) < float("inf"), total, float("nan"))
    finish(values, 1.0, shift, total, at, exists, losses, out, shifts, totals)


@jit
def add_parts(parts, blocks, chunk, dq):
    at, exists, lists, first = rows_to_join(blocks, chunk)
    total = tl.full((JOINED_ROWS, K[1]), 0, tl.float32)
    for entry in tl.range(0, LISTED, loop_unroll_factor=4):
        total += load(parts, first + entry * GROUP, tl.load(lists + entry, exists, -1) >= 0, K).to(tl.float32)
    store(dq, at, exists, K, total)
