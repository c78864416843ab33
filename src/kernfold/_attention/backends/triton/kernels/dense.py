"""FlashAttention-2 (Dao, 2023), forward and backward, with grouped-query attention (GQA) and any score and mask.

With s = q @ kᵀ, and w for dropout's weight,

    p = exp(FACTOR · (logit(s) - shift) - log_sum)      out = (w · p) @ v
    ds = FACTOR · slope(s) · p · (w · (d_out @ vᵀ) - delta)
    dq = ds @ k      dk = dsᵀ @ q      dv = (w · p)ᵀ @ d_out

A program owns one tile of queries, or of keys for dk and dv. It visits the other side's partial tiles, which need the
mask, and then its full ones. Only a partial tile can overhang. A program whose sums are not finite raises an alarm
for `repair.py`.

n, h, i and j are the batch item, the query head, the queries and the keys. An array (items, tokens, heads, width) is
paired with its number of tokens, which a kernel gets as t or s. Its layout holds whether tiles divide that number, its
heads and width, and then a tile's tokens and width.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

# The columns of a row of `tiles.visits`.
TILE, PARTIAL_COUNT, COUNT, FIRST_VISIT = map(tl.constexpr, range(4))
TEST_EIGHT = tl.constexpr(
    "{ .reg .pred p; .reg .f32 t; mul.f32 t, $8, $9; fma.rn.f32 t, $10, $11, t; fma.rn.f32 t, $12, $13, t; "
    "fma.rn.f32 t, $14, $15, t; testp.finite.f32 p, t; @!p st.global.b8 [$16], -1; }"
)
OF_EIGHT = tl.constexpr(",".join(["=r"] * 8 + ["f"] * 8 + ["l"] * 8))
# The terms of a table's sum mostly cancel, so they need more digits than the sum.
TERMS = tl.constexpr(tl.float64 if COMPENSATES else tl.float32)


@jit
def visits_in_band(limits, tile, by_keys: tl.constexpr):
    """The counts of the partial and of all visits, and then the first tile and the first and number of full ones."""
    left, right, own, other, is_exact = limits
    size: tl.constexpr = COLUMNS if by_keys else ROWS
    step: tl.constexpr = ROWS if by_keys else COLUMNS
    if by_keys:
        left, right, own, other = right, left, other, own
    lowest, highest = tile * size, tile * size + (size - 1)
    start, end = seen_range(left, right, own, other, lowest, highest)
    first, count = (
        tl.where(start < end, start // step, 0),
        tl.where(start < end, ceil_div(end, step) - start // step, 1),
    )
    first_full = ceil_div(tl.maximum(highest - left, other[0]), step)
    full = tl.maximum((tl.minimum(lowest + right, other[1]) + 1) // step - first_full, 0)
    if HAS_MASK:
        # As in a list, there is always one partial visit.
        full = tl.where(is_exact & (own[0] <= lowest) & (highest <= own[1]), tl.minimum(full, count - 1), 0)
    return count - full, count, (first, first_full, full)


@jit
def place(work, heads: tl.constexpr, tiles):
    """The item, the head and the tile."""
    return work // tiles // heads, work // tiles % heads, work % tiles


@jit
def find_work(schedule, captured, number, by_keys: tl.constexpr):
    """The item, head, tile and visits with this number. The heads of a section run together, busiest tiles first."""
    items, tiles, section, lists = schedule
    heads: tl.constexpr = HEADS // GROUP if by_keys else HEADS
    first = number // (section * tiles) * section
    within, size = number - first * tiles, tl.minimum(section, items * heads - first)
    rank = within // size
    n, head = (first + within - rank * size) // heads, (first + within - rank * size) % heads
    if IS_LISTED:
        table, item_rows, head_rows, length = lists
        row = table + (n.to(tl.int64) * item_rows + (head // HEAD_PARTS).to(tl.int64) * head_rows + rank) * length
        visits = tl.load(row + PARTIAL_COUNT), tl.load(row + COUNT), (row, length)
        return n, head, tl.load(row + TILE), visits
    else:
        # Under a causal mask, the last queries and the first keys have the most pairs.
        tile = rank if by_keys else tiles - 1 - rank
        return n, head, tile, visits_in_band(band(captured, n), tile, by_keys)


@jit
def span(visits, partial: tl.constexpr):
    """Where the partial or the full tiles start and stop among the visits."""
    if partial:
        return 0, visits[0]
    elif HAS_MASK:
        return visits[0], visits[1]
    else:
        return 0, visits[1]


@jit
def read_ahead(visits, at):
    """Reading a listed visit a step early hides the wait for it."""
    if IS_LISTED:
        row, length = visits[2]
        return tl.load(row + tl.minimum(FIRST_VISIT + at, length - 1))
    else:
        return 0


@jit
def visited(visits, at, ahead, partial: tl.constexpr):
    if IS_LISTED:
        # This changes nothing, but Triton 3.9 fails to pipeline Blackwell's loop if two operations read `ahead`.
        return tl.maximum(ahead, 0)
    else:
        first, first_full, full = visits[2]
        if partial:
            return first + at + tl.where(first + at < first_full, 0, full)
        else:
            return first_full - visits[0] + at


@jit
def contiguous(array, layout: tl.constexpr):
    """An array with no strides, with those that follow from its shape."""
    pointer, tokens = array
    heads, width = tl.full((), layout[1], tl.int32), tl.full((), layout[2], tl.int32)
    return (pointer, tokens.to(tl.int64) * (heads * width), heads * width, width), tokens


@jit
def block(array, n, head, tile, layout: tl.constexpr, start):
    """The addresses of a tile from the component `start` on, and which of its tokens and components exist."""
    pointer, item_stride, token_stride, head_stride = array[0]
    token, component = tl.arange(0, layout[3])[:, None], tl.arange(0, layout[4])[None, :]
    corner = pointer + n.to(tl.int64) * item_stride + head * head_stride + tile.to(tl.int64) * layout[3] * token_stride
    addresses = corner + start + (token * token_stride + component)
    return addresses, token < array[1] - tile * layout[3], component < layout[2] - start


@jit
def decoded(stored):
    """Bytes are FP8. In the place of a bfloat16's bits, theirs give a number that is 2**120 times too small."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint32)
        small = ((bits & 128) << 24 | (bits & 127) << 20).to(tl.float32, bitcast=True)
        return tl.where(bits & 127 == 127, float("nan"), small * 2.0**120).to(tl.bfloat16)
    else:
        return stored


@jit
def load(array, n, head, tile, layout: tl.constexpr, partial: tl.constexpr, start=0):
    addresses, is_token, is_component = block(array, n, head, tile, layout, start)
    if partial and not layout[0]:
        return decoded(tl.load(addresses, is_token & is_component, 0.0))
    elif layout[2] % layout[4] != 0:
        return decoded(tl.load(addresses, is_component, 0.0))
    else:
        return decoded(tl.load(addresses))


@jit
def store(array, n, head, tile, layout: tl.constexpr, values, start=0):
    addresses, is_token, is_component = block(contiguous(array, layout), n, head, tile, layout, start)
    tl.store(addresses, values.to(array[0].dtype.element_ty), is_component if layout[0] else is_token & is_component)


@jit
def operand(array, n, head, tile, layout: tl.constexpr, partial: tl.constexpr, start=0):
    """A tile as `parts.py` multiplies it. An array that is already in parts has them as three heads."""
    if not IN_PARTS:
        return load(array, n, head, tile, layout, partial, start)
    elif array[0][0].dtype.element_ty == tl.float32:
        return in_parts(load(array, n, head, tile, layout, partial, start))
    else:
        return (
            load(array, n, 3 * head, tile, layout, partial, start),
            load(array, n, 3 * head + 1, tile, layout, partial, start),
            load(array, n, 3 * head + 2, tile, layout, partial, start),
        )


@jit
def store_operand(array, n, head, tile, layout: tl.constexpr, values):
    """The layout counts each part as a head."""
    if IN_PARTS:
        parts = in_parts(values)
        for part in tl.static_range(3):
            store(array, n, 3 * head + part, tile, layout, parts[part])
    else:
        store(array, n, head, tile, layout, values)


@jit
def products_in_chunks(a, b, n, own, other, first: tl.constexpr, second: tl.constexpr, swapped: tl.constexpr = False):
    """a @ bᵀ for a tile of each, given by its head and number. The layouts may be narrower than the heads."""
    total = tl.full((first[3], second[3]), 0, tl.float32)
    for start in range(0, first[2], first[4]):
        of_a, of_b = operand(a, n, *own, first, True, start), operand(b, n, *other, second, True, start)
        total = products(of_a, of_b, total, swapped)
    return total


@jit
def zeros(layout: tl.constexpr):
    return tl.full((layout[3], layout[4]), 0, tl.float32)


@jit
def of_head(pointer, queries, n, h):
    """The start of a head in an array (items, heads, queries)."""
    # Where the tiles divide the queries, this shows the compiler that it is aligned.
    return pointer + (n.to(tl.int64) * HEADS + h) * (queries // ROWS * ROWS if Q[0] else queries)


@jit
def load_rows(pointer, queries, n, h, i, partial: tl.constexpr):
    if partial and not Q[0]:
        return tl.load(of_head(pointer, queries, n, h) + i, i < queries, 0.0)
    else:
        return tl.load(of_head(pointer, queries, n, h) + i)


@jit
def each_row(rows, queries, n, h, i):
    """The shifts, log_sums and deltas of the queries i."""
    return (
        load_rows(rows[0], queries, n, h, i, True),
        load_rows(rows[1], queries, n, h, i, True),
        load_rows(rows[2], queries, n, h, i, True),
    )


@jit
def store_rows(shifts, totals, queries, n, h, tile, shift, total):
    # As one store, the two pass through shared memory once.
    both = tl.where(tl.arange(0, 2)[None, :] == 0, of_head(shifts, queries, n, h), of_head(totals, queries, n, h))
    i = (tile * ROWS + tl.arange(0, ROWS))[:, None]
    tl.store(both + i, tl.join(shift, total), None if Q[0] else i < queries)


@jit
def kept(values, pair, partial: tl.constexpr, otherwise: tl.constexpr = 0.0):
    if partial:
        return tl.where(keep(*pair), values, otherwise)
    else:
        return values


@jit
def masked_logits(s, pair, partial: tl.constexpr):
    return kept(tl.broadcast_to(logit(s, *pair), s.shape), pair, partial, -INFINITY)


@jit
def is_counted(s, pair, log_sum, partial: tl.constexpr):
    """Whether a pair has a gradient."""
    return (masked_logits(s, pair, partial) != -INFINITY) & (log_sum != INFINITY)


@jit
def times(share, factor):
    """A share of 0 stays 0, whatever the factor."""
    return tl.where(share == 0, 0.0, share * factor)


@jit
def clear(alarms):
    tl.store(alarms + tl.program_id(0), 0)
    tl.debug_barrier()


@jit
def report(alarms, values):
    """Raise this program's alarm unless the values are finite."""
    own = alarms + tl.program_id(0)
    if ON_NVIDIA:
        # A sum over the threads would wait behind the other programs' loads. An overflow is only a false alarm.
        tl.inline_asm_elementwise(TEST_EIGHT, OF_EIGHT, [values, own.to(tl.int64)], tl.int32, False, 8)
    else:
        tl.store(own, -1, is_finite(tl.sum(values)) == 0)


@jit
def add_atomically(sums, part, lost_at):
    """Unless `lost_at` is None, the rounding error of the addition is added that far behind the sums."""
    rounded = part.to(tl.float32)
    old = tl.atomic_add(sums, rounded, rounded != 0, sem="relaxed")
    if lost_at is not None:
        lost = (part + old - (rounded + old)).to(tl.float32)
        tl.atomic_add(sums + lost_at, lost, (rounded != 0) & (tl.abs(lost) > 0), sem="relaxed")


@jit
def probabilities(s, pair, shift, log_sum):
    return tl.exp2(tl.fma(logit(s, *pair) - shift, TO_EXPONENT, log_sum * -LOG2_E))


@jit
def before_any_key(captured, n, h):
    """Each row's sum of values, shift and total, with only its sink."""
    sinks = tl.broadcast_to(sink(captured, n, h), (ROWS,))
    _, _, shift, total = softmax_merge(
        tl.full((ROWS,), LOWEST, tl.float32), tl.full((ROWS,), 0, tl.float32), sinks, 1.0
    )
    return zeros(OUT), shift, total


@jit
def pair_at(captured, n, h, row, column):
    """The arguments of `logit`, `keep` and `weight` for a tile."""
    i, j = row * ROWS + tl.arange(0, ROWS), column * COLUMNS + tl.arange(0, COLUMNS)
    return captured, n, h, i[:, None], j[None, :]


@jit
def attend_tiles(state, queries, k, v, visits, captured, n, h, own, partial: tl.constexpr):
    out, shift, total = state
    start, stop = span(visits, partial)
    ahead = read_ahead(visits, start)
    for at in range(start, stop):
        tile = visited(visits, at, ahead, partial)
        pair = pair_at(captured, n, h, own, tile)
        s = products(queries, operand(k, n, h // GROUP, tile, K, partial))
        p, rescale, shift, total = softmax_step(masked_logits(s, pair, partial), shift, total)
        out = weighted(p * weight(*pair), operand(v, n, h // GROUP, tile, V, partial), out * rescale[:, None])
        ahead = read_ahead(visits, at + 1)
    return out, shift, total


@jit
def attend_only_tile(state, queries, k, v, captured, n, h, own):
    """With no loop to run ahead in, the keys and the values are loaded together."""
    tile = tl.full((), 0, tl.int32)
    keys, values = operand(k, n, h // GROUP, tile, K, True), operand(v, n, h // GROUP, tile, V, True)
    pair = pair_at(captured, n, h, own, tile)
    logits = masked_logits(products(queries, keys), pair, HAS_MASK)
    p, _, shift, total = softmax_step(logits, state[1], state[2])
    return weighted(p * weight(*pair), values, state[0]), shift, total


@jit
def attention_forward(q, k, v, t, s, schedule, captured, out, shifts, totals, alarms):
    q, k, v, out = (q, t), (k, s), (v, s), (out, t)
    clear(alarms)
    n, h, tile, visits = find_work(schedule, captured, tl.program_id(0), False)
    queries, state = operand(q, n, h, tile, Q, True), before_any_key(captured, n, h)
    if HAS_ONE_TILE:
        values, shift, total = attend_only_tile(state, queries, k, v, captured, n, h, tile)
    else:
        if HAS_MASK:
            state = attend_tiles(state, queries, k, v, visits, captured, n, h, tile, True)
        values, shift, total = attend_tiles(state, queries, k, v, visits, captured, n, h, tile, False)
    store(out, n, h, tile, OUT, values * over_total(1.0, total)[:, None])
    store_rows(shifts, totals, t, n, h, tile, shift, total)
    report(alarms, values)


@jit
def pull_back(s, dp, pair, of_rows, sums, partial: tl.constexpr):
    """A tile's ds, without its constant factor. It also adds the tables' cotangents to `sums`."""
    shift, log_sum, delta = of_rows
    p = probabilities(s, pair, shift, log_sum)
    # A table cannot be repaired, so its terms are found with care.
    share = tl.where(is_counted(s, pair, log_sum, partial), p, 0.0)
    add_to_tables(sums, times(share, times(weight(*pair), dp).to(TERMS) - delta), s, *pair)
    return kept(p * (dp * weight(*pair) - delta) * slope(s, *pair), pair, partial)


@jit
def add_to_dq(dq, of_queries, k, v, visits, captured, sums, n, h, own, partial: tl.constexpr):
    queries, d_out, of_rows = of_queries
    start, stop = span(visits, partial)
    ahead = read_ahead(visits, start)
    for at in range(start, stop):
        tile = visited(visits, at, ahead, partial)
        pair = pair_at(captured, n, h, own, tile)
        keys, values = operand(k, n, h // GROUP, tile, K, partial), operand(v, n, h // GROUP, tile, V, partial)
        s, dp = products(queries, keys), products(d_out, values)
        dq = weighted(pull_back(s, dp, pair, of_rows, sums, partial), keys, dq)
        ahead = read_ahead(visits, at + 1)
    return dq


@jit
def attention_dq(q, k, v, d_out, t, s, rows, schedule, captured, dq, sums, alarms):
    """`rows` are the shifts, log_sums and deltas. It also adds the tables' cotangents to `sums`."""
    q, k, v, d_out, dq = (q, t), (k, s), (v, s), (d_out, t), (dq, t)
    clear(alarms)
    n, h, tile, visits = find_work(schedule, captured, tl.program_id(0), False)
    i = (tile * ROWS + tl.arange(0, ROWS))[:, None]
    of_queries = operand(q, n, h, tile, Q, True), operand(d_out, n, h, tile, OUT, True), each_row(rows, t, n, h, i)
    total = zeros(Q)
    if HAS_MASK:
        total = add_to_dq(total, of_queries, k, v, visits, captured, sums, n, h, tile, True)
    total = add_to_dq(total, of_queries, k, v, visits, captured, sums, n, h, tile, False)
    store(dq, n, h, tile, Q, total * SLOPE_FACTOR)
    report(alarms, total)


@jit
def add_to_dk_and_dv(state, keys, values, of_queries, visits, captured, n, key_head, j, partial: tl.constexpr):
    """Tiles are transposed here, so that p and its cotangent stay in registers as the left side of a matmul."""
    dk, dv = state
    q, d_out, rows, results, alarms = of_queries
    start, stop = span(visits, partial)
    ahead = read_ahead(visits, start)
    # One loop over tiles and query heads keeps the pipeline full.
    for step in range(start * GROUP, stop * GROUP):
        tile = visited(visits, step // GROUP, ahead, partial)
        h, i = key_head * GROUP + step % GROUP, tile * ROWS + tl.arange(0, ROWS)
        pair = captured, n, h, i[None, :], j[:, None]
        queries, d_outs = operand(q, n, h, tile, Q, partial), operand(d_out, n, h, tile, OUT, partial)
        shift, log_sum = load_rows(rows[0], q[1], n, h, i, partial), load_rows(rows[1], q[1], n, h, i, partial)
        s = products(keys, queries, swapped=True)
        p = tl.broadcast_to(probabilities(s, pair, shift[None, :], log_sum[None, :]), s.shape)
        dv = weighted(kept(p * weight(*pair), pair, partial), d_outs, dv)
        dp, delta = products(values, d_outs, swapped=True), load_rows(rows[2], q[1], n, h, i, partial)
        d_logit = p * (dp * weight(*pair) - delta[None, :])
        ds = kept(d_logit * slope(s, *pair), pair, partial)
        dk = weighted(ds, queries, dk)
        if HAS_ONE_TILE:
            whole = matmul(tl.trans(ds.to(keys.dtype)), keys)
            store((results[2], q[1]), n, h, tile, Q, whole * SLOPE_FACTOR)
            report(alarms, whole)
        ahead = read_ahead(visits, (step + 1) // GROUP)
    return dk, dv


@jit
def attention_dk(q, k, v, d_out, t, s, rows, schedule, captured, results, alarms):
    """`results` are dk and dv. If one tile has all the keys, it visits every tile of queries, and they have dq too.

    dk and dv have HEAD_PARTS heads for each head of k, and GROUP counts the query heads of one of those.
    """
    q, k, v, d_out, dk, dv = (q, t), (k, s), (v, s), (d_out, t), (results[0], s), (results[1], s)
    clear(alarms)
    n, head, tile, visits = find_work(schedule, captured, tl.program_id(0), True)
    j, of_queries = tile * COLUMNS + tl.arange(0, COLUMNS), (q, d_out, rows, results, alarms)
    keys = operand(k, n, head // HEAD_PARTS, tile, K, True)
    values = operand(v, n, head // HEAD_PARTS, tile, V, True)
    state = zeros(K), zeros(V)
    if HAS_ONE_TILE:
        visits = ceil_div(t, ROWS) if HAS_MASK else 0, ceil_div(t, ROWS), (0, 0, 0)
        state = add_to_dk_and_dv(state, keys, values, of_queries, visits, captured, n, head, j, HAS_MASK)
    else:
        if HAS_MASK:
            state = add_to_dk_and_dv(state, keys, values, of_queries, visits, captured, n, head, j, True)
        state = add_to_dk_and_dv(state, keys, values, of_queries, visits, captured, n, head, j, False)
    store(dk, n, head, tile, K, state[0] * SLOPE_FACTOR)
    store(dv, n, head, tile, V, state[1])
    report(alarms, state[0])
    report(alarms, state[1])
