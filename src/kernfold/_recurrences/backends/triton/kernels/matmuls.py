"""The matmuls within a chunk. WORK is the type of their factors, and of what one kernel leaves for the next."""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

WORK = tl.constexpr(tl.bfloat16 if IN_BFLOAT16 else tl.float32)
# The UT transform has more bits than the operands, since keys that are alike lose several there.
FINER = tl.constexpr("tf32" if IN_BFLOAT16 else "tf32x3")
# The scale goes into the scores and the decays. Up to this factor, it takes no score from LEAST_SCORE to an underflow.
MOST_SCALE = tl.constexpr(2.0**20)


@jit
def nearest(x):
    """Tensor cores cut a float32 off at TF32. Beside float16's rounding that shows, so it is rounded first."""
    if not IN_BFLOAT16 and PRECISION == "tf32":
        rounded = ((x.to(tl.int32, bitcast=True) + 4096) & -8192).to(tl.float32, bitcast=True)
        return tl.where(tl.abs(x) < float("inf"), rounded, x)
    else:
        return x


@jit
def dot(a, b, total=None):
    return tl.dot(nearest(a.to(WORK)), nearest(b.to(WORK)), total, input_precision=PRECISION)


@jit
def sums(a, b, floats_first: tl.constexpr):
    """a @ b for a float32 matrix and a boolean one. It has more bits than `dot`, since it gives exponents."""
    if not IN_BFLOAT16:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="tf32x3")
    elif floats_first:
        return dot(a, b.to(tl.float32), dot(a - a.to(WORK).to(tl.float32), b.to(tl.float32)))
    else:
        return dot(a.to(tl.float32), b, dot(a.to(tl.float32), b - b.to(WORK).to(tl.float32)))


@jit
def pair_indices():
    return tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]


@jit
def store_pairs(array, values):
    tl.store(block(array, tl.program_id(0), CHUNK, CHUNK, tl.arange(0, CHUNK), tl.arange(0, CHUNK)), values.to(WORK))


@jit
def joined(inverse, lower, distances, first: tl.constexpr, end: tl.constexpr):
    """Double the size of the blocks that are inverted, at each of a range of levels. `distances` is i ^ j."""
    for level in tl.static_range(first, end):
        joint = tl.where(distances >> level == 1, tl.dot(inverse, lower, input_precision=FINER), 0.0)
        inverse = tl.dot(joint, inverse, inverse, input_precision=FINER)
    return inverse


@jit
def inverted(lower):
    """The UT transform, (I - tril(lower, -1))⁻¹, by joining blocks. A series of powers would cancel badly.

    Each warp first inverts its own diagonal block of 16 tokens.
    """
    i, j = pair_indices()
    count: tl.constexpr = CHUNK // 16
    lower = tl.where(i > j, lower, 0.0)
    is_own = tl.arange(0, count)[:, None, None, None] == tl.arange(0, count)[None, None, :, None]
    blocks = tl.sum(tl.where(is_own, tl.reshape(lower, (count, 16, count, 16)), 0.0), 2)
    distances = tl.arange(0, 16)[None, :, None] ^ tl.arange(0, 16)[None, None, :]
    inverse = joined(tl.where(distances == 0, 1.0, tl.where(distances == 1, blocks, 0.0)), blocks, distances, 1, 4)
    return joined(tl.reshape(tl.where(is_own, inverse[:, :, None, :], 0.0), (CHUNK, CHUNK)), lower, i ^ j, 4, LEVELS)


@jit
def inner_products(a, a_heads: tl.constexpr, b, b_heads: tl.constexpr, where, width: tl.constexpr, step: tl.constexpr):
    """Return A Bᵀ, where the rows of A and B are the chunk's tokens."""
    total = tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    for first in range(0, width, step):
        columns = first + tl.arange(0, step)
        total = dot(load(a, where, a_heads, width, columns), tl.trans(load(b, where, b_heads, width, columns)), total)
    return total


@jit
def diagonal(matrix):
    i, j = pair_indices()
    return tl.sum(tl.where(i == j, matrix.to(tl.float32), 0.0), 1)


@jit
def row_products(a, a_heads: tl.constexpr, b, b_heads: tl.constexpr, where):
    """Return each token's inner product of two vectors of a key's size. Tensor cores waste the least time on it."""
    return diagonal(inner_products(a, a_heads, b, b_heads, where, DK, DK_STEP))


@jit
def inverse_norm(array, where, heads: tl.constexpr):
    """It is NaN for a huge vector, which sends the sequence down the careful path."""
    squares = row_products(array, heads, array, heads, where)
    return tl.where(squares < MOST_RESULT, tl.rsqrt(squares + NORM_EPSILON), float("nan"))


@jit
def inverse_norms(tokens, where):
    """Return the factors of each token's q and k."""
    if NORMALIZE:
        return inverse_norm(tokens[0], where, Q_HEADS), inverse_norm(tokens[1], where, K_HEADS)
    else:
        ones = tl.full((CHUNK,), 1.0, tl.float32)
        return ones, ones


@jit
def project(changes, array, where, heads: tl.constexpr, factors):
    along = row_products(changes, HEADS, array, heads, where) * factors * factors
    tl.debug_barrier()
    for first in range(0, DK, DK_STEP):
        columns = first + tl.arange(0, DK_STEP)
        change, vectors = load(changes, where, HEADS, DK, columns), load(array, where, heads, DK, columns)
        store(changes, where, DK, columns, change.to(tl.float32) - along[:, None] * vectors.to(tl.float32))


@jit
def through_norms(d_tokens, tokens, where, norms):
    """The stored cotangents of q and k take the norms for constants. Remove their parts along q and k themselves."""
    if NORMALIZE:
        tl.debug_barrier()
        project(d_tokens[0], tokens[0], where, Q_HEADS, norms[0])
        project(d_tokens[1], tokens[1], where, K_HEADS, norms[1])


@jit
def pair_cotangent(d_read, written, where, heads: tl.constexpr):
    """Return the cotangent of the scores with which `written` was added to a reading."""
    return inner_products(d_read, HEADS, written, heads, where, DV, DV_STEP)


@jit
def saved_state(states, columns, channels):
    addresses = block(states, tl.program_id(0), PADDED_DV, DK, columns, channels)
    if DV % DV_STEP or DK % DK_TILE:
        return tl.load(addresses, (columns[:, None] < DV) & (channels[None, :] < DK), 0.0)
    else:
        return tl.load(addresses)


@jit
def through_state(values, states, where, heads: tl.constexpr, channels):
    """Each token's values times a saved state: a cotangent of what read that state, or of what wrote it."""
    total = tl.full((CHUNK, DK_TILE), 0.0, tl.float32)
    for first in range(0, DV, DV_STEP):
        columns = first + tl.arange(0, DV_STEP)
        total = dot(load(values, where, heads, DV, columns), saved_state(states, columns, channels), total)
    return total


@jit
def whole_cotangent(states, d_states, channels):
    """Return the cotangent of each channel's decay over the whole chunk."""
    total = tl.full((DV_STEP, DK_TILE), 0.0, tl.float32)
    for first in range(0, DV, DV_STEP):
        columns = first + tl.arange(0, DV_STEP)
        state, d_state = saved_state(states, columns, channels), saved_state(d_states, columns, channels)
        total = tl.fma(state.to(tl.float32), d_state.to(tl.float32), total)
    return tl.sum(total, 0)


@jit
def least_norm(array, where, heads: tl.constexpr):
    """Return the least maximum norm among the tokens' vectors that are not 0, or 1 if that is less."""
    sizes = tl.full((CHUNK,), 0.0, tl.float32)
    for first in range(0, DK, 16):
        vectors = load(array, where, heads, DK, first + tl.arange(0, 16)).to(tl.float32)
        sizes = tl.maximum(sizes, tl.max(tl.abs(vectors), 1))
    return -tl.max(tl.where(sizes > 0, -tl.minimum(sizes, 1.0), -1.0), 0)


@jit
def nan_if_extreme(greatest, tokens, scale, where):
    """NaN, which sends the sequence down the careful path, if the scale or the scores are tiny or huge, and else 0.

    `greatest` is each token's score of the most magnitude. Where it is tiny, the operands are read again, to tell an
    underflow from a true 0.
    """
    rows = tl.arange(0, CHUNK)
    is_tiny = (rows >= LAG) & (rows < where[1]) & (greatest < LEAST_SCORE)
    worst = tl.max(tl.where(greatest > MOST_RESULT, 2.0, tl.where(is_tiny, 1.0, 0.0)), 0)
    size = tl.where(scale == 0, 1.0, tl.abs(scale))
    is_extreme = (worst == 2) | (size > MOST_SCALE) | (size < 1 / MOST_SCALE)
    if worst == 1:
        reader, writer = least_norm(tokens[0], where, Q_HEADS), least_norm(tokens[1], where, K_HEADS)
        if FEEDS and not DELTA:
            writer = tl.minimum(writer, least_norm(tokens[6], where, HEADS))
        is_extreme |= reader * writer < LEAST_SCORE
    return tl.where(is_extreme, float("nan"), 0.0)


@jit
def flag_unless_moderate(flags, lengths, sums):
    """Flag this program's head and sequence, if a token's sum of its results is huge or NaN."""
    owner = own_sequence(lengths) * HEADS + tl.program_id(0) % HEADS
    tl.store(flags + owner * FLAGS + tl.full((CHUNK,), 0, tl.int32), 1.0, ~is_moderate(sums))
