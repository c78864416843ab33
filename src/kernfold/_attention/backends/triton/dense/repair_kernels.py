"""The kernels that repair results in place. This file is not imported: `source.py` puts it after `kernels.py`.

They leave at once unless an earlier kernel raised an alarm. Otherwise the programs share the tiles, and compute again
each one that is not finite, so that no pair which is left out enters a product. They test the mask of each tile
themselves, since a list of visits would cost every call its time.
"""

# ruff: noqa: F821
# mypy: ignore-errors
import triton.language as tl
from triton import jit


@jit
def is_raised(alarms):
    found = tl.full((ALARMS_AT_ONCE,), 0, tl.int1)
    for number in tl.static_range(len(ALARM_COUNTS)):
        for start in range(0, ALARM_COUNTS[number], ALARMS_AT_ONCE):
            at = start + tl.arange(0, ALARMS_AT_ONCE)
            found |= tl.load(alarms[number] + at, at < ALARM_COUNTS[number], 0) < 0
    return is_any(found)


@jit
def place(work, heads: tl.constexpr, count: tl.constexpr):
    """The item, the head and the tile."""
    return work // count // heads, work // count % heads, work % count


@jit
def pair_at(tables, n, h, row, column):
    return tables, n, h, (row * ROWS + tl.arange(0, ROWS))[:, None], (column * COLUMNS + tl.arange(0, COLUMNS))[None, :]


@jit
def has_pairs(pair):
    return is_any(tl.broadcast_to(keep(*pair), (ROWS, COLUMNS)))


@jit
def is_undropped(pair):
    return tl.broadcast_to(weight(*pair), (ROWS, COLUMNS)) != 0


@jit
def is_spoiled(array, n, head, tile, layout: tl.constexpr):
    return is_any(is_finite(load(array, n, head, tile, layout, True)) == 0)


@jit
def mend(array, n, head, tile, layout: tl.constexpr, values):
    """What is finite was right, and keeps its bits."""
    old = load(array, n, head, tile, layout, True).to(tl.float32)
    store(array, n, head, tile, layout, tl.where(is_finite(old), old, values))


@jit
def finite_product(a, b, total):
    """total + a @ b, without the entries of b that are not finite. A cotangent may be too large for float16."""
    finite = tl.where(is_finite(b), b.to(tl.float32), 0.0)
    if b.dtype == tl.bfloat16:
        return product(a, finite.to(tl.bfloat16), total)
    else:
        return product(a, finite, total)


@jit
def counted_product(weights, counts, b, total):
    """total + weights @ b, where what is not finite in b reaches only the rows for which it counts."""
    ones, wide = tl.where(counts, 1.0, 0.0).to(tl.float16), b.to(tl.float32)
    above = tl.dot(ones, tl.where(wide < INFINITY, 0.0, 1.0).to(tl.float16))
    below = tl.dot(ones, tl.where(wide > -INFINITY, 0.0, 1.0).to(tl.float16))
    total = finite_product(tl.where(counts, weights, 0.0), b, total)
    return total + tl.where(above > 0, INFINITY, 0.0) - tl.where(below > 0, INFINITY, 0.0)


@jit
def attention_repair_forward(q, k, v, alarms, tables, out):
    if is_raised(alarms):
        for work in range(tl.program_id(0), ITEMS * HEADS * ROW_TILES, tl.num_programs(0)):
            n, h, tile = place(work, HEADS, ROW_TILES)
            if is_spoiled(out, n, h, tile, OUT):
                mend(out, n, h, tile, OUT, attended(q, k, v, tables, n, h, tile))


@jit
def attended(q, k, v, tables, n, h, own):
    queries = load(q, n, h, own, Q, True)
    out, shift, total = before_any_key(tables, n, h)
    for tile in range(COLUMN_TILES):
        pair = pair_at(tables, n, h, own, tile)
        if has_pairs(pair):
            s = product(queries, tl.trans(load(k, n, h // GROUP, tile, K, True)))
            logits = kept(tl.broadcast_to(logit(s, *pair), s.shape), pair, True, -INFINITY)
            p, decay, shift, total = softmax_step(logits, shift, total)
            counts, values = (logits != -INFINITY) & is_undropped(pair), load(v, n, h // GROUP, tile, V, True)
            # With these weights, no sum is greater than the greatest value.
            out = counted_product(p * weight(*pair) * SHARE, counts, values, out * decay[:, None])
    return normalized(out, total * SHARE)


@jit
def attention_repair_backward(q, k, v, d_out, shifts, log_sums, deltas, alarms, tables, results):
    """`results` are dq, dk and dv."""
    if is_raised(alarms):
        given = q, k, v, d_out, shifts, log_sums, deltas, tables
        for work in range(tl.program_id(0), ITEMS * HEADS * ROW_TILES, tl.num_programs(0)):
            n, h, tile = place(work, HEADS, ROW_TILES)
            if is_spoiled(results[0], n, h, tile, Q):
                mend(results[0], n, h, tile, Q, of_queries(given, n, h, tile) * SLOPE_FACTOR)
        for work in range(tl.program_id(0), ITEMS * (HEADS // GROUP) * COLUMN_TILES, tl.num_programs(0)):
            n, head, tile = place(work, HEADS // GROUP, COLUMN_TILES)
            if is_spoiled(results[1], n, head, tile, K) | is_spoiled(results[2], n, head, tile, V):
                dk, dv = of_keys(given, n, head, tile)
                mend(results[1], n, head, tile, K, dk * SLOPE_FACTOR)
                mend(results[2], n, head, tile, V, dv)


@jit
def cotangents(given, n, h, row, column):
    """For each pair of a tile: whether its value counts, that value's weight, and the cotangent of its product."""
    q, k, v, d_out, shifts, log_sums, deltas, tables = given
    pair, i = pair_at(tables, n, h, row, column), (row * ROWS + tl.arange(0, ROWS))[:, None]
    s = product(load(q, n, h, row, Q, True), tl.trans(load(k, n, h // GROUP, column, K, True)))
    dp = product(load(d_out, n, h, row, OUT, True), tl.trans(load(v, n, h // GROUP, column, V, True)))
    log_sum = load_rows(log_sums, n, h, i, True)
    counts = is_counted(s, pair, log_sum, True)
    p = tl.where(counts, probabilities(s, pair, load_rows(shifts, n, h, i, True), log_sum), 0.0)
    d_logit = times(p, times(weight(*pair), dp) - load_rows(deltas, n, h, i, True))
    return counts & is_undropped(pair), p * weight(*pair), times(d_logit, slope(s, *pair))


@jit
def of_queries(given, n, h, row):
    dq = zeros(Q)
    for column in range(COLUMN_TILES):
        if has_pairs(pair_at(given[7], n, h, row, column)):
            d_product = cotangents(given, n, h, row, column)[2]
            dq = finite_product(d_product, load(given[1], n, h // GROUP, column, K, True), dq)
    return dq


@jit
def of_keys(given, n, key_head, column):
    dk, dv = zeros(K), zeros(V)
    for step in range(ROW_TILES * GROUP):
        h, row = key_head * GROUP + step % GROUP, step // GROUP
        if has_pairs(pair_at(given[7], n, h, row, column)):
            counts, weights, d_product = cotangents(given, n, h, row, column)
            dk = finite_product(tl.trans(d_product), load(given[0], n, h, row, Q, True), dk)
            dv = counted_product(tl.trans(weights), tl.trans(counts), load(given[3], n, h, row, OUT, True), dv)
    return dk, dv
