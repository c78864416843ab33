"""The chunkwise form's inter-chunk recurrence, which carries a matrix state S through a sequence, and its gradient.

    fed = inverse (r S + rk v)        out = q S + qk v + qb fed        S = whole ∘ S + kᵀ v + bᵀ fed

q and r read the state, and k and b write it, each decayed to its end of the chunk. qk and the like are their scores.
For the delta rule, `fed` is the WY representation's U - W S, and `inverse` is the matrix of the UT transform.
The gradient is the same recurrence run in REVERSE, with readers and writers exchanged and the scores transposed.
A missing rk or qb is the identity, and any other missing term is 0.

A program holds some columns of S, transposed. So each matmul takes its left factor from the registers in which the
one before left it, and its right factor straight from memory.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def of_tokens(array, where, heads: tl.constexpr, width: tl.constexpr, tile: tl.constexpr):
    """Describe one head of one sequence to TMA, which reads 0 and writes nothing past its ends."""
    start, length, head = where
    corner = array + (start * heads + head // (HEADS // heads)) * width
    return tl.make_tensor_descriptor(corner, [length, width], [heads * width, 1], [CHUNK, tile])


@jit
def of_chunks(array, index, count, height: tl.constexpr, width: tl.constexpr, down: tl.constexpr, across: tl.constexpr):
    """Describe the matrices of each chunk and head as one below the other, from this head's first to its last."""
    rows = ((count - 1) * HEADS + 1) * height
    return tl.make_tensor_descriptor(array + index * (height * width), [rows, width], [width, 1], [down, across])


@jit
def of_pairs(array, index, count):
    return of_chunks(array, index, count, CHUNK, CHUNK, CHUNK, CHUNK)


@jit
def mixed(values, scores, chunk, total=None):
    matrix = scores.load([chunk * (HEADS * CHUNK), 0])
    return dot(values, matrix if REVERSE else tl.trans(matrix), total)


@jit
def load_decays(factors, whole, index, exists):
    """The whole chunk's decay, and a factor for each token and side. Those of channels are in the sides already."""
    if BY_CHANNEL:
        return (tl.load(whole + index * PADDED_DK + tl.arange(0, PADDED_DK), exists, 0.0),)
    else:
        each = block(factors, index, CHUNK, 4, tl.arange(0, CHUNK), tl.arange(0, 4))
        return tl.load(whole + index, exists, 0.0), tl.load(each, exists, 0.0)


@jit
def decayed(values, decays, side: tl.constexpr):
    """`side` counts q, r, k and b."""
    if BY_CHANNEL:
        return values
    else:
        halves = tl.split(tl.reshape(decays[1], (CHUNK, 2, 2)))
        return values.to(tl.float32) * tl.split(halves[side % 2])[(side // 2 + REVERSE) % 2][None, :]


@jit
def described(sides, scores, where, index, count, unused):
    return (
        of_tokens(sides[0], where, Q_HEADS, DK, PADDED_DK) if HAS_Q else unused,
        of_tokens(sides[1], where, R_HEADS, DK, PADDED_DK) if FEEDS else unused,
        of_tokens(sides[2], where, K_HEADS, DK, PADDED_DK) if HAS_K else unused,
        of_tokens(sides[3], where, B_HEADS, DK, PADDED_DK) if FEEDS and BY_CHANNEL else unused,
        of_pairs(scores[0], index, count) if HAS_Q and HAS_K else unused,
        of_pairs(scores[1], index, count) if HAS_Q and FEEDS else unused,
        of_pairs(scores[2], index, count) if HAS_K and FEEDS else unused,
        of_pairs(scores[3], index, count) if FEEDS else unused,
    )


@jit
def chunk_at(step, count):
    return count - 1 - step if REVERSE else step


@jit
def advance(state, before, values, operands, chunk, decays):
    """Return the state after the chunk, the output and what was fed. `values` may be None, for zeros."""
    q, r, k, b, qk, qb, rk, inverse = operands
    token, fed = chunk * CHUNK, 0.0
    state *= decays[0][None, :] if BY_CHANNEL else decays[0]
    if FEEDS:
        reader = r.load([token, 0])
        fed = decayed(dot(before, tl.trans(reader)), decays, 1)
        if values is not None:
            # Triton would fold a plain sum into the matmul's accumulator, and then not load the values ahead.
            fed = mixed(values, rk, chunk, fed) if HAS_K else tl.fma(values.to(tl.float32), 1.0, fed)
        fed = mixed(fed, inverse, chunk)
        state = dot(decayed(fed, decays, 3), b.load([token, 0]) if BY_CHANNEL else reader, state)
    if HAS_K:
        state = dot(decayed(values, decays, 2), k.load([token, 0]), state)
    if HAS_Q:
        result = decayed(dot(before, tl.trans(q.load([token, 0]))), decays, 0)
        if HAS_K:
            result = mixed(values, qk, chunk, result)
        if FEEDS:
            result = mixed(fed, qb, chunk, result)
    else:
        result = fed
    return state, result, fed


@jit
def through_chunks(state, where, index, column, is_saved, sides, factors, scores, v_array, whole, results):
    count = (where[1] + CHUNK - 1) // CHUNK
    v, out = of_tokens(v_array, where, V_HEADS, DV, DV_TILE), of_tokens(results[0], where, HEADS, DV, DV_TILE)
    states = of_chunks(results[2], index, count, PADDED_DV, DK, DV_TILE, PADDED_DK)
    operands = described(sides, scores, where, index, count, v)
    saved_fed = of_tokens(results[1], where, HEADS, DV, DV_TILE) if HAS_Q and FEEDS else v

    total = tl.full((DV_TILE,), 0.0, tl.float32)
    # Triton's own pipeline would have every thread copy these small vectors.
    ahead = load_decays(factors, whole, index + chunk_at(0, count) * HEADS, True)
    for step in range(0, count):
        chunk, following = chunk_at(step, count), index + chunk_at(step + 1, count) * HEADS
        decays, ahead, token = ahead, load_decays(factors, whole, following, step + 1 < count), chunk * CHUNK
        before = state.to(WORK)
        if is_saved:
            states.store([chunk * (HEADS * PADDED_DV) + column, 0], before)
        state, result, fed = advance(state, before, tl.trans(v.load([token, column])), operands, chunk, decays)
        if HAS_Q and FEEDS and is_saved:
            saved_fed.store([token, column], tl.trans(fed.to(WORK)))
        out.store([token, column], tl.trans(result.to(WORK)))
        total += tl.sum(result, 1)
    return state, total


@jit
def part_of(lengths, owner, part, parts):
    """Return the first token, the length and the head of a sequence's part, and the index of its first chunk."""
    start, length, first = sequence(lengths, owner // HEADS)
    size = (length + CHUNK * parts - 1) // (CHUNK * parts)
    done = part * size * CHUNK
    where = start + done, tl.minimum(length - done, size * CHUNK), owner % HEADS
    return where, (first + part * size).to(tl.int64) * HEADS + owner % HEADS


@jit
def entries_of(states, index, columns, channels):
    """Addresses in one of several states that are laid out as users see them, and which of those exist."""
    offsets = index.to(tl.int64) * (DK * DV) + (columns * COLUMN_STRIDE + channels * ROW_STRIDE)
    return states + offsets, (columns < DV) & (channels < DK)


@jit
def carry(lengths, saving, parts, sides, factors, scores, v, whole, first_state, results, last_state, flags):
    """The results are out and, if `saving`, what was fed and the state before each chunk.

    A flag says that some columns of out or of the last state are huge or NaN. With IN_PARTS, each part of a sequence
    has its own programs and first state, in the order of the recurrence, and the flags are 0 already.
    """
    tiles: tl.constexpr = PADDED_DV // DV_TILE
    index, tile, count = tl.program_id(0) // tiles, tl.program_id(0) % tiles, parts if IN_PARTS else 1
    owner, turn, column = index // count, index % count, tile * DV_TILE
    columns, channels = column + tl.arange(0, DV_TILE)[:, None], tl.arange(0, PADDED_DK)[None, :]
    state, total = tl.full((DV_TILE, PADDED_DK), 0.0, tl.float32), tl.full((DV_TILE,), 0.0, tl.float32)
    if HAS_FIRST or IN_PARTS:
        state = tl.load(*entries_of(first_state, index, columns, channels), 0.0)
    where, first = part_of(lengths, owner, chunk_at(turn, count), count)
    if where[1] > 0:
        is_saved = REVERSE or saving != 0
        state, total = through_chunks(state, where, first, column, is_saved, sides, factors, scores, v, whole, results)
    total += tl.sum(state, 1)
    if HAS_LAST:
        addresses, is_entry = entries_of(last_state, owner, columns, channels)
        tl.store(addresses, state, is_entry & (turn == count - 1))
    flag = tl.where(is_moderate(tl.sum(total, 0)), 0.0, 1.0)
    tl.store(flags + owner * tiles + tile, flag, flag != 0 if IN_PARTS else True)
