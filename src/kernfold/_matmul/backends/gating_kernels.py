"""An expert layer's activation in Triton's language. This file is not imported: `gating.py` adds its functions.

    hidden = activation(gate + bias, up + bias)        d_weight = ⟨d_hidden, hidden⟩

A row of `both` is gate and then up, each HALF wide and without its bias. `d_hidden` lacks its pair's weight.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def operands(gate, up, tables, expert, column):
    """What `activation` takes."""
    bias, vectors, inside, captured = tables[0], tables[1], column < HALF, ()
    if HAS_BIAS:
        own = bias + expert.to(tl.int64) * (2 * HALF) + column
        gate, up = gate + tl.load(own, inside, 0).to(tl.float32), up + tl.load(own + HALF, inside, 0).to(tl.float32)
    for at in tl.static_range(CAPTURED):
        captured += (tl.load(vectors + at * HALF + column, inside, 0),)
    return gate, up, captured


@jit
def loaded(both, tables, expert, row, column):
    own = both + row * (2 * HALF) + column
    gate, up = tl.load(own, column < HALF, 0).to(tl.float32), tl.load(own + HALF, column < HALF, 0).to(tl.float32)
    return operands(gate, up, tables, expert, column)


@jit
def activate(both, tables, experts, pairs, hidden):
    across: tl.constexpr = (HALF + BLOCK - 1) // BLOCK
    row, column = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(experts + tl.load(pairs + row))
    if (expert >= 0) & (expert < EXPERTS):
        gate, up, captured = loaded(both, tables, expert, row, column)
        tl.store(hidden + row * HALF + column, activation(gate, up, captured), column < HALF)


@jit
def pull_back(both, tables, experts, pairs, weights, d_hidden, d_both, weighted, d_weights):
    row = tl.program_id(0).to(tl.int64)
    pair = tl.load(pairs + row)
    expert = tl.load(experts + pair)
    d_weight = tl.where(expert == SKIPPED, 0.0, float("nan"))
    if (expert >= 0) & (expert < EXPERTS):
        weight, total = tl.load(weights + pair).to(tl.float32), tl.full((BLOCK,), 0.0, tl.float32)
        for first in range(0, HALF, BLOCK):
            column = first + tl.arange(0, BLOCK)
            inside = column < HALF
            change = tl.load(d_hidden + row * HALF + column, inside, 0).to(tl.float32)
            gate, up, captured = loaded(both, tables, expert, row, column)
            hidden, d_gate, d_up = with_slopes(change * weight, gate, up, captured)
            total += tl.where(inside, change * hidden, 0)
            tl.store(d_both + row * (2 * HALF) + column, d_gate, inside)
            tl.store(d_both + row * (2 * HALF) + HALF + column, d_up, inside)
            tl.store(weighted + row * HALF + column, hidden * weight, inside)
        d_weight = tl.sum(total, 0)
    tl.store(d_weights + pair, d_weight)
