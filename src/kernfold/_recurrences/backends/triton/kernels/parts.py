"""Sequence parallelism: a long sequence is cut into parts, so that `carry` can take them side by side.

    S_end = M S_start + N

`transitions` finds M and N of every part but the last, and `join` then finds the state before each part.

Rows of M are the cotangent of S_start for rows of the identity at the end. So `transitions` is `carry` the other way,
on zeros for values, and its output times the part's values is N. Going that way, it can stop as soon as M has
underflowed, since the earlier tokens have been forgotten.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

LEAST_NORMAL = tl.constexpr(2.0**-126)
# Triton pipelines no loop that may end early, so the test follows a run of this many chunks.
RUN = tl.constexpr(8)
JOIN_STEP = tl.constexpr(min(PADDED_DK, 32))


@jit
def through_part(matrix, offset, where, index, column, sides, factors, scores, v_array, whole):
    count = (where[1] + CHUNK - 1) // CHUNK
    v = of_tokens(v_array, where, V_HEADS, DV, OFFSET_TILE)
    operands = described(sides, scores, where, index, count, v)
    ahead, done = load_decays(factors, whole, index + chunk_at(0, count) * HEADS, True), 0
    while done < count:
        for step in range(done, tl.minimum(done + RUN, count)):
            chunk, following = chunk_at(step, count), index + chunk_at(step + 1, count) * HEADS
            decays, ahead = ahead, load_decays(factors, whole, following, step + 1 < count)
            matrix, result, _fed = advance(matrix, matrix.to(WORK), None, operands, chunk, decays)
            offset = dot(result, v.load([chunk * CHUNK, column]), offset)
        done = tl.where(tl.max(tl.abs(matrix)) < LEAST_NORMAL, count, done + RUN)
    return matrix, offset


@jit
def transitions(lengths, parts, sides, factors, scores, v, whole, matrices, offsets):
    """REVERSE is its own direction, and the results are in the order of the recurrence, which is the other one."""
    down: tl.constexpr = PADDED_DK // MATRIX_TILE
    across: tl.constexpr = (DV + OFFSET_TILE - 1) // OFFSET_TILE
    index, column = tl.program_id(0) // (down * across), tl.program_id(0) % across * OFFSET_TILE
    rows = tl.program_id(0) // across % down * MATRIX_TILE + tl.arange(0, MATRIX_TILE)
    channels, turn = tl.arange(0, PADDED_DK), index % (parts - 1)
    where, first = part_of(lengths, index // (parts - 1), chunk_at(parts - 1 - turn, parts), parts)
    matrix = tl.where(rows[:, None] == channels[None, :], 1.0, 0.0)
    offset = tl.full((MATRIX_TILE, OFFSET_TILE), 0.0, tl.float32)
    if where[1] > 0:
        matrix, offset = through_part(matrix, offset, where, first, column, sides, factors, scores, v, whole)
    tl.store(block(matrices, index, PADDED_DK, PADDED_DK, rows, channels), matrix, column == 0)
    addresses, is_entry = entries_of(offsets, index, column + tl.arange(0, OFFSET_TILE)[None, :], rows[:, None])
    tl.store(addresses, offset, is_entry)


@jit
def join(lengths, parts, matrices, offsets, first_state, firsts, flags):
    """A program has JOIN_TILE columns of one head. It clears the flags for `carry` too."""
    tiles: tl.constexpr = (DV + JOIN_TILE - 1) // JOIN_TILE
    owner, rows = tl.program_id(0) // tiles, tl.arange(0, PADDED_DK)
    columns = tl.program_id(0) % tiles * JOIN_TILE + tl.arange(0, JOIN_TILE)[None, :]
    addresses, is_entry = entries_of(first_state, owner, columns, rows[:, None])
    state = tl.load(addresses, is_entry, 0.0) if HAS_FIRST else tl.full((PADDED_DK, JOIN_TILE), 0.0, tl.float32)
    tl.store(entries_of(firsts, owner * parts, columns, rows[:, None])[0], state, is_entry)
    for turn in range(0, parts - 1):
        index = owner * (parts - 1) + turn
        state = tl.load(*entries_of(offsets, index, columns, rows[:, None]), 0.0)
        # A whole matrix may not fit, and Triton cannot slice registers. So the state comes back from memory.
        tl.debug_barrier()
        for first in tl.static_range(0, PADDED_DK, JOIN_STEP):
            channels = first + tl.arange(0, JOIN_STEP)
            matrix = tl.load(block(matrices, index, PADDED_DK, PADDED_DK, rows, channels))
            before = tl.load(*entries_of(firsts, owner * parts + turn, columns, channels[:, None]), 0.0)
            state += tl.dot(matrix, before, input_precision="tf32x3")
        tl.store(entries_of(firsts, owner * parts + turn + 1, columns, rows[:, None])[0], state, is_entry)
    for each in range(tl.program_id(0) % tiles, FLAGS, tiles):
        tl.store(flags + owner * FLAGS + each, 0.0)
