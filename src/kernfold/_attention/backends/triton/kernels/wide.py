"""The kernels of `dense.py` for heads so wide that a tile's operands and sums do not fit on a multiprocessor.

A program takes its visits in panels of several tiles. It first finds each tile's weights, which are p or ds, by matmuls
that stream both operands in chunks of the width, and writes them to a scratch array of its own. It then multiplies the
panel by the other side, for one chunk of the result at a time. So every matmul has a large tile, and none is repeated
for each chunk. Between panels the sums wait in scratch too.

Programs are persistent, which bounds the scratch, and take their work from a counter. The layouts that end in _CHUNK
are what the first matmuls read, and those in _STEP what the second read. Q, K, V and OUT have the chunks of results.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def next_work(counter):
    return tl.num_programs(0) + tl.atomic_add(counter, 1, sem="relaxed")


@jit
def visit_at(visits, at, head, by_keys: tl.constexpr):
    """The other side's head and tile. A tile of keys visits each tile of queries once for each head of its group."""
    if by_keys:
        head, at = head * GROUP + at % GROUP, at // GROUP
    else:
        head = head // GROUP
    ahead = read_ahead(visits, at)
    return head, tl.where(at < visits[0], visited(visits, at, ahead, True), visited(visits, at, ahead, False))


@jit
def add_panel(
    result, factor, scratch, other, work, first, stop, alarms,
    by_keys: tl.constexpr, of_other: tl.constexpr, of_result: tl.constexpr,
):  # fmt: skip
    """Add the panel of the visits from `first` to `stop` to the sums. The last writes `factor` times them.

    In the forward pass, `rescales` points to each tile's `rescale`, and has their product.
    """
    panel, sums, rescales = scratch
    n, head, tile, visits = work
    rows, chunk = tl.arange(0, of_result[3]), tl.arange(0, of_result[4])
    steps: tl.constexpr = PANEL[2] // of_other[3]
    sums += tl.program_id(0) * (ceil_div(of_result[2], of_result[4]) * of_result[4] * of_result[3])
    tl.debug_barrier()
    for start in range(0, of_result[2], of_result[4]):
        waiting = sums + start * of_result[3] + (rows[:, None] * of_result[4] + chunk[None, :])
        total = zeros(of_result)
        if rescales is not None:
            rescale = tl.load(rescales[0] + rows)
        for step in range((stop - first) * steps):
            slot, within = step // steps, step % steps
            other_head, other_tile = visit_at(visits, first + slot, head, by_keys)
            weights = operand(
                contiguous(panel, PANEL), tl.program_id(0), 0, slot, PANEL_STEP, False, within * of_other[3]
            )
            values = operand(other, n, other_head, other_tile * steps + within, of_other, True, start)
            if rescales is not None:
                total *= rescale[:, None]
                # Reading it a step early hides the wait.
                has_next = (within == steps - 1) & (first + slot + 1 < stop)
                rescale = tl.load(rescales[0] + (slot + 1) * ROWS + rows, has_next, 1.0)
            total = add_matmul(weights, values, total)
        if first > 0:
            total += tl.load(waiting) if rescales is None else tl.load(waiting) * rescales[1][:, None]
        if stop < visits[1] * (GROUP if by_keys else 1):
            tl.store(waiting, total)
        else:
            store(result, n, head, tile, of_result, total * factor, start)
            report(alarms, total)
    tl.debug_barrier()


@jit
def attention_wide_forward(q, k, v, t, s, schedule, captured, out, shifts, totals, alarms, panels):
    slots, counter, scratch = panels[0], panels[1], panels[2:]
    q, k, v, out = (q, t), (k, s), (v, s), (out, t)
    panel, sums, rescales = (scratch[0], slots * ROWS), scratch[1], scratch[2] + tl.program_id(0) * slots * ROWS
    clear(alarms)
    number = tl.program_id(0)
    while number < schedule[0] * HEADS * schedule[1]:
        work = find_work(schedule, captured, number, False)
        n, h, tile, visits = work
        _, shift, total = before_any_key(captured, n, h)
        for first in range(0, visits[1], slots):
            stop, of_panel = tl.minimum(first + slots, visits[1]), tl.full((ROWS,), 1, tl.float32)
            for at in range(first, stop):
                other = visit_at(visits, at, h, False)
                pair = pair_at(captured, n, h, tile, other[1])
                logits = masked_logits(products_in_chunks(q, k, n, (h, tile), other, Q_CHUNK, K_CHUNK), pair, HAS_MASK)
                p, rescale, shift, total = softmax_step(logits, shift, total)
                store_operand(panel, tl.program_id(0), 0, at - first, PANEL, p * weight(*pair))
                tl.store(rescales + (at - first) * ROWS + tl.arange(0, ROWS), rescale)
                of_panel *= rescale
            factor = over_total(1.0, total)[:, None]
            add_panel(
                out, factor, (panel, sums, (rescales, of_panel)), v, work, first, stop, alarms, False, V_STEP, OUT
            )
        store_rows(shifts, totals, t, n, h, tile, shift, total)
        number = next_work(counter)


@jit
def attention_wide_dq(q, k, v, d_out, t, s, rows, schedule, captured, dq, sums, alarms, panels):
    slots, counter, scratch = panels[0], panels[1], panels[2:]
    q, k, v, d_out, dq, panel = (q, t), (k, s), (v, s), (d_out, t), (dq, t), (scratch[0], slots * ROWS)
    clear(alarms)
    number = tl.program_id(0)
    while number < schedule[0] * HEADS * schedule[1]:
        work = find_work(schedule, captured, number, False)
        n, h, tile, visits = work
        of_rows = each_row(rows, t, n, h, (tile * ROWS + tl.arange(0, ROWS))[:, None])
        for first in range(0, visits[1], slots):
            stop = tl.minimum(first + slots, visits[1])
            for at in range(first, stop):
                other = visit_at(visits, at, h, False)
                dots = products_in_chunks(q, k, n, (h, tile), other, Q_CHUNK, K_CHUNK)
                dp = products_in_chunks(d_out, v, n, (h, tile), other, OUT_CHUNK, V_CHUNK)
                pair = pair_at(captured, n, h, tile, other[1])
                store_operand(
                    panel, tl.program_id(0), 0, at - first, PANEL, pull_back(dots, dp, pair, of_rows, sums, HAS_MASK)
                )
            add_panel(dq, SLOPE_FACTOR, (panel, scratch[1], None), k, work, first, stop, alarms, False, K_STEP, Q)
        number = next_work(counter)


@jit
def attention_wide_dk(q, k, v, d_out, t, s, rows, schedule, captured, results, alarms, panels):
    slots, counter, scratch = panels[0], panels[1], panels[2:]
    q, k, v, d_out, dk, dv = (q, t), (k, s), (v, s), (d_out, t), (results[0], s), (results[1], s)
    of_ds, of_p = (scratch[0], slots * COLUMNS), (scratch[2], slots * COLUMNS)
    clear(alarms)
    number = tl.program_id(0)
    while number < schedule[0] * (HEADS // GROUP) * schedule[1]:
        work = find_work(schedule, captured, number, True)
        n, head, tile, visits = work
        j = tile * COLUMNS + tl.arange(0, COLUMNS)
        for first in range(0, visits[1] * GROUP, slots):
            stop = tl.minimum(first + slots, visits[1] * GROUP)
            for at in range(first, stop):
                other = visit_at(visits, at, head, True)
                i = (other[1] * ROWS + tl.arange(0, ROWS))[None, :]
                pair = captured, n, other[0], i, j[:, None]
                dots = products_in_chunks(k, q, n, (head // HEAD_PARTS, tile), other, K_CHUNK, Q_CHUNK, True)
                dp = products_in_chunks(v, d_out, n, (head // HEAD_PARTS, tile), other, V_CHUNK, OUT_CHUNK, True)
                shift, log_sum, delta = each_row(rows, t, n, other[0], i)
                p = tl.broadcast_to(probabilities(dots, pair, shift, log_sum), dots.shape)
                store_operand(of_p, tl.program_id(0), 0, at - first, PANEL, kept(p * weight(*pair), pair, HAS_MASK))
                store_operand(
                    of_ds,
                    tl.program_id(0),
                    0,
                    at - first,
                    PANEL,
                    kept(p * (dp * weight(*pair) - delta) * slope(dots, *pair), pair, HAS_MASK),
                )
            add_panel(dk, SLOPE_FACTOR, (of_ds, scratch[1], None), q, work, first, stop, alarms, True, Q_STEP, K)
            add_panel(dv, 1.0, (of_p, scratch[3], None), d_out, work, first, stop, alarms, True, OUT_STEP, V)
        number = next_work(counter)
