"""The three kernels. This file is not imported: `source.py` puts a problem's constants and functions before its text.

A program owns one tile of queries or of keys, and visits the other side's partial tiles and then its full ones.
Only a partial tile can overhang. n, h, i and j are the item, the query head, the queries and the keys.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)
TEST_EIGHT = tl.constexpr(
    "{ .reg .pred p; .reg .f32 t; mul.f32 t, $8, $9; fma.rn.f32 t, $10, $11, t; fma.rn.f32 t, $12, $13, t; "
    "fma.rn.f32 t, $14, $15, t; testp.finite.f32 p, t; @!p st.global.b8 [$16], -1; }"
)
OF_EIGHT = tl.constexpr(",".join(["=r"] * 8 + ["f"] * 8 + ["l"] * 8))
# From a difference of logits to a power of 2.
TO_EXPONENT = tl.constexpr(FACTOR * LOG2_E)
FLOAT32_PRODUCTS = tl.constexpr("tf32x3" if ON_NVIDIA and not IEEE else "ieee")
# The terms of a table's sum mostly cancel, so they need more digits than the sum.
TERMS = tl.constexpr(tl.float64 if COMPENSATES else tl.float32)


@jit
def find_work(visits, heads: tl.constexpr):
    """This program's item, head and row of `visits`. The heads of a section run together, busiest tiles first."""
    first = tl.program_id(0) // (SECTION * OWN_TILES) * SECTION
    within, size = tl.program_id(0) % (SECTION * OWN_TILES), tl.minimum(SECTION, ITEMS * heads - first)
    n, head = (first + within % size) // heads, (first + within % size) % heads
    row = n.to(tl.int64) * VISITS_OF_ITEM + head.to(tl.int64) * VISITS_OF_HEAD + within // size
    return n, head, visits + row * (FIRST_VISIT + OTHER_TILES)


@jit
def visited(visits, at):
    if HAS_MASK:
        return tl.load(visits + FIRST_VISIT + tl.minimum(at, OTHER_TILES - 1))
    else:
        return at


@jit
def span(visits, partial: tl.constexpr):
    """Where the partial or the full tiles start and stop among the visits."""
    if not HAS_MASK:
        return 0, OTHER_TILES
    elif partial:
        return 0, tl.load(visits + PARTIAL_COUNT)
    else:
        return tl.load(visits + PARTIAL_COUNT), tl.load(visits + COUNT)


@jit
def block(array, n, head, tile, layout: tl.constexpr):
    """The addresses of a tile of an array (items, tokens, heads, width), and which of them exist."""
    tokens: tl.constexpr = layout[0]
    heads: tl.constexpr = layout[1]
    width: tl.constexpr = layout[2]
    token, component = tl.arange(0, layout[3])[:, None], tl.arange(0, layout[4])[None, :]
    corner = array + ((n.to(tl.int64) * tokens + tile * layout[3]) * heads + head) * width
    return corner + (token * (heads * width) + component), token < tokens - tile * layout[3], component < width


@jit
def load(array, n, head, tile, layout: tl.constexpr, partial: tl.constexpr):
    addresses, is_token, is_component = block(array, n, head, tile, layout)
    if partial and layout[0] % layout[3] != 0:
        return tl.load(addresses, is_token & is_component, 0.0)
    elif layout[2] != layout[4]:
        return tl.load(addresses, is_component, 0.0)
    else:
        return tl.load(addresses)


@jit
def store(array, n, head, tile, layout: tl.constexpr, values):
    addresses, is_token, is_component = block(array, n, head, tile, layout)
    tl.store(addresses, values.to(array.dtype.element_ty), is_token & is_component)


@jit
def zeros(layout: tl.constexpr):
    return tl.full((layout[3], layout[4]), 0, tl.float32)


@jit
def of_head(array, n, h):
    """The start of a head in an array (items, heads, queries)."""
    return array + (n.to(tl.int64) * HEADS + h) * QUERIES


@jit
def load_rows(array, n, h, i, partial: tl.constexpr):
    if partial and QUERIES % ROWS != 0:
        return tl.load(of_head(array, n, h) + i, i < QUERIES, 0.0)
    else:
        return tl.load(of_head(array, n, h) + i)


@jit
def product(a, b, total=None):
    """total + a @ b, with a rounded to the dtype of b."""
    if b.dtype != tl.float32:
        return tl.dot(a.to(b.dtype), b, total)
    elif total is None:
        return tl.dot(a, b, input_precision=FLOAT32_PRODUCTS)
    else:
        # Tensor cores truncate their sums, which would bias a long one. Triton would move a plain + back into them.
        return tl.fma(tl.dot(a, b, input_precision=FLOAT32_PRODUCTS), 1.0, total)


@jit
def kept(values, pair, partial: tl.constexpr, otherwise: tl.constexpr = 0.0):
    if partial:
        return tl.where(keep(*pair), values, otherwise)
    else:
        return values


@jit
def is_counted(s, pair, log_sum, partial: tl.constexpr):
    """Whether a pair has a gradient."""
    return (kept(tl.broadcast_to(logit(s, *pair), s.shape), pair, partial, -INFINITY) != -INFINITY) & (
        log_sum != INFINITY
    )


@jit
def times(share, factor):
    """A share of 0 stays 0, whatever the factor."""
    return tl.where(share == 0, 0.0, share * factor)


@jit
def is_finite(values):
    return tl.abs(values.to(tl.float32)) < INFINITY


@jit
def is_any(conditions):
    return tl.max(tl.where(conditions, 1.0, 0.0)) > 0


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
def add_atomically(sums, part, lost_at: tl.constexpr):
    """Unless `lost_at` is 0, the rounding error of the addition is added that far behind the sums."""
    rounded = part.to(tl.float32)
    old = tl.atomic_add(sums, rounded, rounded != 0, sem="relaxed")
    if lost_at != 0:
        lost = (part + old - (rounded + old)).to(tl.float32)
        tl.atomic_add(sums + lost_at, lost, (rounded != 0) & (tl.abs(lost) > 0), sem="relaxed")


@jit
def probabilities(s, pair, shift, log_sum):
    return tl.exp2(tl.fma(logit(s, *pair) - shift, TO_EXPONENT, log_sum * -LOG2_E))


@jit
def before_any_key(tables, n, h):
    """Each row's weighted values, shift and total."""
    sinks = tl.broadcast_to(sink(tables, n, h), (ROWS,))
    shift = tl.maximum(sinks, LOWEST)
    return zeros(OUT), shift, tl.exp2((sinks - shift) * TO_EXPONENT)


@jit
def softmax_step(logits, shift, total):
    """A tile's p, the factor that brings earlier sums to the new shift, that shift, and the new total."""
    greatest = tl.maximum(shift, tl.max(logits, 1))
    p = tl.exp2((logits - greatest[:, None]) * TO_EXPONENT)
    decay = tl.exp2((shift - greatest) * TO_EXPONENT)
    return p, decay, greatest, tl.fma(total, decay, tl.sum(p, 1))


@jit
def normalized(values, total):
    return values * tl.div_rn(1.0, tl.where(total == 0, 1.0, total))[:, None]


@jit
def fold_tiles(state, queries, k, v, visits, tables, n, h, i, partial: tl.constexpr):
    out, shift, total = state
    start, stop = span(visits, partial)
    tile = visited(visits, start)
    for at in range(start, stop):
        pair = tables, n, h, i[:, None], (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        s = product(queries, tl.trans(load(k, n, h // GROUP, tile, K, partial)))
        logits = kept(tl.broadcast_to(logit(s, *pair), s.shape), pair, partial, -INFINITY)
        p, decay, shift, total = softmax_step(logits, shift, total)
        out = product(p * weight(*pair), load(v, n, h // GROUP, tile, V, partial), out * decay[:, None])
        # Reading the next visit a step early hides the wait for it.
        tile = visited(visits, at + 1)
    return out, shift, total


@jit
def attention_forward(q, k, v, visits, tables, out, shifts, totals, alarms):
    clear(alarms)
    n, h, visits = find_work(visits, HEADS)
    tile = tl.load(visits + TILE)
    i, queries = tile * ROWS + tl.arange(0, ROWS), load(q, n, h, tile, Q, True)
    state = before_any_key(tables, n, h)
    if HAS_MASK:
        state = fold_tiles(state, queries, k, v, visits, tables, n, h, i, True)
    values, shift, total = fold_tiles(state, queries, k, v, visits, tables, n, h, i, False)
    store(out, n, h, tile, OUT, normalized(values, total))
    # As one store, the two pass through shared memory once.
    both = tl.where(tl.arange(0, 2)[None, :] == 0, of_head(shifts, n, h), of_head(totals, n, h))
    tl.store(both + i[:, None], tl.join(shift, total), i[:, None] < QUERIES)
    report(alarms, values)


@jit
def add_to_queries(dq, own, k, v, visits, tables, sums, n, h, i, partial: tl.constexpr):
    queries, d_out, shift, log_sum, delta = own
    start, stop = span(visits, partial)
    tile = visited(visits, start)
    for at in range(start, stop):
        pair = tables, n, h, i[:, None], (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        keys, values = load(k, n, h // GROUP, tile, K, partial), load(v, n, h // GROUP, tile, V, partial)
        s, dp = product(queries, tl.trans(keys)), product(d_out, tl.trans(values))
        p = probabilities(s, pair, shift[:, None], log_sum[:, None])
        dq = product(kept(p * (dp * weight(*pair) - delta[:, None]) * slope(s, *pair), pair, partial), keys, dq)
        # A table cannot be repaired, so its terms are found with care.
        share = tl.where(is_counted(s, pair, log_sum[:, None], partial), p, 0.0)
        add_to_tables(sums, times(share, times(weight(*pair), dp).to(TERMS) - delta[:, None]), s, *pair)
        tile = visited(visits, at + 1)
    return dq


@jit
def attention_dq(q, k, v, d_out, shifts, log_sums, deltas, visits, tables, dq, alarms, sums):
    """Also adds the tables' cotangents to `sums`."""
    clear(alarms)
    n, h, visits = find_work(visits, HEADS)
    tile = tl.load(visits + TILE)
    i = tile * ROWS + tl.arange(0, ROWS)
    own = (
        load(q, n, h, tile, Q, True),
        load(d_out, n, h, tile, OUT, True),
        load_rows(shifts, n, h, i, True),
        load_rows(log_sums, n, h, i, True),
        load_rows(deltas, n, h, i, True),
    )
    total = zeros(Q)
    if HAS_MASK:
        total = add_to_queries(total, own, k, v, visits, tables, sums, n, h, i, True)
    total = add_to_queries(total, own, k, v, visits, tables, sums, n, h, i, False)
    store(dq, n, h, tile, Q, total * SLOPE_FACTOR)
    report(alarms, total)


@jit
def add_to_keys(state, keys, values, of_queries, visits, tables, n, key_head, j, partial: tl.constexpr):
    """Tiles are transposed here, so that p and its cotangent stay in registers as the left side of a product."""
    dk, dv = state
    q, d_out, shifts, log_sums, deltas = of_queries
    start, stop = span(visits, partial)
    tile = visited(visits, start)
    # One loop over tiles and query heads keeps the pipeline full.
    for step in range(start * GROUP, stop * GROUP):
        h, i = key_head * GROUP + step % GROUP, tile * ROWS + tl.arange(0, ROWS)
        pair = tables, n, h, i[None, :], j[:, None]
        queries, d_outs = load(q, n, h, tile, Q, partial), load(d_out, n, h, tile, OUT, partial)
        shift, log_sum = load_rows(shifts, n, h, i, partial), load_rows(log_sums, n, h, i, partial)
        s = product(keys, tl.trans(queries))
        p = tl.broadcast_to(probabilities(s, pair, shift[None, :], log_sum[None, :]), s.shape)
        dv = product(kept(p * weight(*pair), pair, partial), d_outs, dv)
        dp, delta = product(values, tl.trans(d_outs)), load_rows(deltas, n, h, i, partial)
        d_logit = p * (dp * weight(*pair) - delta[None, :])
        dk = product(kept(d_logit * slope(s, *pair), pair, partial), queries, dk)
        tile = visited(visits, (step + 1) // GROUP)
    return dk, dv


@jit
def attention_dk(q, k, v, d_out, shifts, log_sums, deltas, visits, tables, dk, dv, alarms):
    clear(alarms)
    n, head, visits = find_work(visits, HEADS // GROUP)
    tile = tl.load(visits + TILE)
    j, of_queries = tile * COLUMNS + tl.arange(0, COLUMNS), (q, d_out, shifts, log_sums, deltas)
    keys, values = load(k, n, head, tile, K, True), load(v, n, head, tile, V, True)
    state = zeros(K), zeros(V)
    if HAS_MASK:
        state = add_to_keys(state, keys, values, of_queries, visits, tables, n, head, j, True)
    state = add_to_keys(state, keys, values, of_queries, visits, tables, n, head, j, False)
    store(dk, n, head, tile, K, state[0] * SLOPE_FACTOR)
    store(dv, n, head, tile, V, state[1])
    report(alarms, state[0])
    report(alarms, state[1])
