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
def across_halves(level):
    """Whether i is in the second half and j in the first of one block of 2, 4, 8... tokens."""
    i, j = pair_indices()
    return (i > j) & ((i ^ j) >> level == 1)


@jit
def inverted(lower):
    """The UT transform, (I - tril(lower, -1))⁻¹, by joining blocks. A series of powers would cancel badly."""
    i, j = pair_indices()
    inverse = tl.where(i == j, 1.0, tl.where(across_halves(0), lower, 0.0))
    for level in range(1, LEVELS):
        joint = tl.where(across_halves(level), lower, 0.0)
        inverse = tl.dot(tl.dot(inverse, joint, input_precision=FINER), inverse, inverse, input_precision=FINER)
    return inverse


@jit
def inner_products(a, a_heads: tl.constexpr, b, b_heads: tl.constexpr, where, width: tl.constexpr, step: tl.constexpr):
    """Return A Bᵀ, where the rows of A and B are the chunk's tokens."""
    total = tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    for first in range(0, width, step):
        columns = first + tl.arange(0, step)
        total = dot(load(a, where, a_heads, width, columns), tl.trans(load(b, where, b_heads, width, columns)), total)
    return total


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
