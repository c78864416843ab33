"""The careful pass of FlashAttention-2, which repairs any GPU backend's results in place. `dense.py` has its equations.

These kernels leave at once unless an earlier one raised an alarm. Otherwise the programs share the tiles, and compute
again each one that is not finite, so that no masked pair enters a matmul. They test the mask of each tile themselves,
since a list of visits would cost every call its time.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

ALARMS_AT_ONCE = tl.constexpr(8192)


@jit
def is_raised(alarms):
    """Each of `alarms` is a vector and its length. All but the last few are loaded 16 at a time."""
    found, in_tail = tl.full((ALARMS_AT_ONCE,), 0, tl.int32), tl.full((16,), 0, tl.int32)
    for number in tl.static_range(len(alarms)):
        pointer, length = alarms[number]
        tail = length // 16 * 16
        in_tail |= tl.load(pointer + tail + tl.arange(0, 16), tail + tl.arange(0, 16) < length, 0).to(tl.int32)
        for start in range(0, tail, ALARMS_AT_ONCE):
            at = start + tl.arange(0, ALARMS_AT_ONCE)
            found |= tl.load(pointer + at, at < tail, 0).to(tl.int32)
    return is_any(found < 0) | is_any(in_tail < 0)


@jit
def has_pairs(pair):
    return is_any(tl.broadcast_to(keep(*pair), (ROWS, COLUMNS)))


@jit
def is_undropped(pair):
    return tl.broadcast_to(weight(*pair), (ROWS, COLUMNS)) != 0


@jit
def load_wide(array, n, head, tile, layout: tl.constexpr):
    """float16 is widened, since it lacks the range for a cotangent, and for p in units."""
    values = load(array, n, head, tile, layout, True)
    return values.to(tl.float32 if values.dtype == tl.float16 else values.dtype)


@jit
def is_spoiled(result, n, head, tile, layout: tl.constexpr):
    return is_any(is_finite(load(contiguous(result, layout), n, head, tile, layout, True)) == 0)


@jit
def mend(result, n, head, tile, layout: tl.constexpr, values):
    """What is finite was right, and keeps its bits."""
    old = load(contiguous(result, layout), n, head, tile, layout, True).to(tl.float32)
    store(result, n, head, tile, layout, tl.where(is_finite(old), old, values))


@jit
def attention_repair_forward(q, k, v, t, s, items, alarms, captured, results):
    """`results` has out, and after a kernel whose sums may be off too, the shifts and the log_sums."""
    q, k, v, out = (q, t), (k, s), (v, s), (results[0], t)
    if is_raised(alarms):
        tiles = ceil_div(t, ROWS)
        for work in range(tl.program_id(0), items * HEADS * tiles, tl.num_programs(0)):
            n, h, tile = place(work, HEADS, tiles)
            if is_spoiled(out, n, h, tile, OUT):
                values, shift, total = careful_out(q, k, v, captured, n, h, tile)
                mend(out, n, h, tile, OUT, values)
                if len(results) > 1:
                    i = tile * ROWS + tl.arange(0, ROWS)
                    tl.store(of_head(results[1], t, n, h) + i, shift, i < t)
                    tl.store(of_head(results[2], t, n, h) + i, libdevice.log(total), i < t)


@jit
def careful_out(q, k, v, captured, n, h, row):
    out, shift, total = before_any_key(captured, n, h)
    for column in range(ceil_div(k[1], COLUMNS)):
        pair = pair_at(captured, n, h, row, column)
        if has_pairs(pair):
            s = products_in_chunks(q, k, n, (h, row), (h // GROUP, column), Q_CHUNK, K_CHUNK)
            logits = masked_logits(s, pair, True)
            earlier = total
            p, rescale, shift, total = softmax_step(logits, shift, total)
            p, rescale = in_units(p, rescale, earlier, total)
            counts, values = (logits != -INFINITY) & is_undropped(pair), load_wide(v, n, h // GROUP, column, V)
            out = masked_matmul(p * weight(*pair), counts, values, out * rescale[:, None])
    return out * over_total(unit(total), total)[:, None], shift, total


@jit
def attention_repair_backward(q, k, v, d_out, t, s, rows, items, alarms, captured, results):
    dq, dk, dv = results
    given, dq, dk, dv = ((q, t), (k, s), (v, s), (d_out, t), rows, captured), (dq, t), (dk, s), (dv, s)
    if is_raised(alarms):
        row_tiles, column_tiles = ceil_div(t, ROWS), ceil_div(s, COLUMNS)
        for work in range(tl.program_id(0), items * HEADS * row_tiles, tl.num_programs(0)):
            n, h, tile = place(work, HEADS, row_tiles)
            if is_spoiled(dq, n, h, tile, Q):
                mend(dq, n, h, tile, Q, careful_dq(given, n, h, tile) * SLOPE_FACTOR)
        for work in range(tl.program_id(0), items * (HEADS // GROUP) * column_tiles, tl.num_programs(0)):
            n, head, tile = place(work, HEADS // GROUP, column_tiles)
            if is_spoiled(dk, n, head, tile, K) | is_spoiled(dv, n, head, tile, V):
                of_keys, of_values = careful_dk_and_dv(given, n, head, tile)
                mend(dk, n, head, tile, K, of_keys * SLOPE_FACTOR)
                mend(dv, n, head, tile, V, of_values)


@jit
def cotangents(given, n, h, row, column):
    """For each pair of a tile: whether its value counts, that value's weight, and ds without its constant factor."""
    q, k, v, d_out, rows, captured = given
    pair, i = pair_at(captured, n, h, row, column), (row * ROWS + tl.arange(0, ROWS))[:, None]
    s = products_in_chunks(q, k, n, (h, row), (h // GROUP, column), Q_CHUNK, K_CHUNK)
    dp = products_in_chunks(d_out, v, n, (h, row), (h // GROUP, column), OUT_CHUNK, V_CHUNK)
    log_sum = load_rows(rows[1], q[1], n, h, i, True)
    counts = is_counted(s, pair, log_sum, True)
    p = tl.where(counts, probabilities(s, pair, load_rows(rows[0], q[1], n, h, i, True), log_sum), 0.0)
    d_logit = times(p, times(weight(*pair), dp) - load_rows(rows[2], q[1], n, h, i, True))
    return counts & is_undropped(pair), times(weight(*pair), p), times(d_logit, slope(s, *pair))


@jit
def careful_dq(given, n, h, row):
    dq, k, captured = zeros(Q), given[1], given[5]
    for column in range(ceil_div(k[1], COLUMNS)):
        if has_pairs(pair_at(captured, n, h, row, column)):
            dq = finite_matmul(cotangents(given, n, h, row, column)[2], load_wide(k, n, h // GROUP, column, K), dq)
    return dq


@jit
def careful_dk_and_dv(given, n, key_head, column):
    dk, dv, q, d_out, captured = zeros(K), zeros(V), given[0], given[3], given[5]
    for step in range(ceil_div(q[1], ROWS) * GROUP):
        h, row = key_head * GROUP + step % GROUP, step // GROUP
        if has_pairs(pair_at(captured, n, h, row, column)):
            counts, weights, ds = cotangents(given, n, h, row, column)
            dk = finite_matmul(tl.trans(ds), load_wide(q, n, h, row, Q), dk)
            dv = masked_matmul(tl.trans(weights), tl.trans(counts), load_wide(d_out, n, h, row, OUT), dv)
    return dk, dv
