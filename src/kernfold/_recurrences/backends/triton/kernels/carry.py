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
def through_chunks(state, where, index, column, is_saved, sides, factors, scores, v_array, whole, results):
    count = (where[1] + CHUNK - 1) // CHUNK
    v, out = (
        of_tokens(v_array, where, V_HEADS, DV, DV_TILE),
        of_tokens(results[0], where, HEADS, DV, DV_TILE),
    )
    states = of_chunks(results[2], index, count, PADDED_DV, DK, DV_TILE, PADDED_DK)
    q = of_tokens(sides[0], where, Q_HEADS, DK, PADDED_DK) if HAS_Q else v
    r = of_tokens(sides[1], where, R_HEADS, DK, PADDED_DK) if FEEDS else v
    k = of_tokens(sides[2], where, K_HEADS, DK, PADDED_DK) if HAS_K else v
    b = of_tokens(sides[3], where, B_HEADS, DK, PADDED_DK) if FEEDS and BY_CHANNEL else v
    qk = of_pairs(scores[0], index, count) if HAS_Q and HAS_K else v
    qb = of_pairs(scores[1], index, count) if HAS_Q and FEEDS else v
    rk = of_pairs(scores[2], index, count) if HAS_K and FEEDS else v
    inverse = of_pairs(scores[3], index, count) if FEEDS else v
    saved_fed = of_tokens(results[1], where, HEADS, DV, DV_TILE) if HAS_Q and FEEDS else v

    total = tl.full((DV_TILE,), 0.0, tl.float32)
    # Triton's own pipeline would have every thread copy these small vectors.
    ahead = load_decays(factors, whole, index + (count - 1 if REVERSE else 0) * HEADS, True)
    for step in range(0, count):
        chunk = count - 1 - step if REVERSE else step
        following = index + (chunk - 1 if REVERSE else chunk + 1) * HEADS
        decays, ahead, token = ahead, load_decays(factors, whole, following, step + 1 < count), chunk * CHUNK
        before = state.to(WORK)
        if is_saved:
            states.store([chunk * (HEADS * PADDED_DV) + column, 0], before)
        values = tl.trans(v.load([token, column]))
        state *= decays[0][None, :] if BY_CHANNEL else decays[0]
        if FEEDS:
            reader = r.load([token, 0])
            fed = decayed(dot(before, tl.trans(reader)), decays, 1)
            fed = mixed(mixed(values, rk, chunk, fed) if HAS_K else fed + values.to(tl.float32), inverse, chunk)
            state = dot(decayed(fed, decays, 3), b.load([token, 0]) if BY_CHANNEL else reader, state)
        if HAS_K:
            state = dot(decayed(values, decays, 2), k.load([token, 0]), state)
        if HAS_Q:
            result = decayed(dot(before, tl.trans(q.load([token, 0]))), decays, 0)
            if HAS_K:
                result = mixed(values, qk, chunk, result)
            if FEEDS:
                result = mixed(fed, qb, chunk, result)
                if is_saved:
                    saved_fed.store([token, column], tl.trans(fed.to(WORK)))
        else:
            result = fed
        out.store([token, column], tl.trans(result.to(WORK)))
        total += tl.sum(result, 1)
    return state, total


@jit
def carry(lengths, saving, sides, factors, scores, v, whole, first_state, results, last_state, flags):
    """The results are out and, if `saving`, what was fed and the state before each chunk.

    A program's flag says that its part of out or of the last state is huge or NaN.
    """
    tiles: tl.constexpr = PADDED_DV // DV_TILE
    owner, column = tl.program_id(0) // tiles, tl.program_id(0) % tiles * DV_TILE
    columns, channels = column + tl.arange(0, DV_TILE)[:, None], tl.arange(0, PADDED_DK)[None, :]
    entries = owner.to(tl.int64) * (DK * DV) + (columns * COLUMN_STRIDE + channels * ROW_STRIDE)
    is_entry = (columns < DV) & (channels < DK)
    state = tl.load(first_state + entries, is_entry, 0.0) if HAS_FIRST else tl.full(entries.shape, 0.0, tl.float32)
    start, length, first = sequence(lengths, owner // HEADS)
    total = tl.full((DV_TILE,), 0.0, tl.float32)
    if length > 0:
        where, index = (start, length, owner % HEADS), first.to(tl.int64) * HEADS + owner % HEADS
        is_saved = REVERSE or saving != 0
        state, total = through_chunks(state, where, index, column, is_saved, sides, factors, scores, v, whole, results)
    total += tl.sum(state, 1)
    if HAS_LAST:
        tl.store(last_state + entries, state, is_entry)
    tl.store(flags + tl.program_id(0), tl.where(is_moderate(tl.sum(total, 0)), 0.0, 1.0))
