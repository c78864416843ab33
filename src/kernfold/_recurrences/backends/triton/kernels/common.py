"""Addressing. The tokens of all rows are one axis, which is cut into sequences, and each of those into chunks.

`lengths` is the sequences' common length. If PACKED, it is three arrays: each sequence's first token (FlashAttention's
cu_seqlens), each sequence's first chunk, and each chunk's sequence. DK and DV are the head dimensions of k and v.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

LOG2_E = tl.constexpr(1.4426950408889634)


@jit
def sequence(lengths, n):
    """Return the sequence's first token, its length and its first chunk."""
    if PACKED:
        start = tl.load(lengths[0] + n)
        return start.to(tl.int64), tl.load(lengths[0] + n + 1) - start, tl.load(lengths[1] + n)
    else:
        return n.to(tl.int64) * lengths, lengths, n * ((lengths + CHUNK - 1) // CHUNK)


@jit
def own_sequence(lengths):
    """The program has one head of one chunk."""
    chunk = tl.program_id(0) // HEADS
    return tl.load(lengths[2] + chunk) if PACKED else chunk // ((lengths + CHUNK - 1) // CHUNK)


@jit
def own_chunk(lengths):
    """Return the first token of the program's chunk, how many are left from there, and its head."""
    start, length, first = sequence(lengths, own_sequence(lengths))
    done = (tl.program_id(0) // HEADS - first) * CHUNK
    return start + done, length - done, tl.program_id(0) % HEADS


@jit
def tile(array, where, heads: tl.constexpr, width: tl.constexpr, columns):
    """The addresses of a chunk's tokens in an array (tokens, heads, width), and which of them exist."""
    token, left, head = where
    rows = tl.arange(0, CHUNK)[:, None]
    corner = array + (token * heads + head // (HEADS // heads)) * width
    exists = columns[None, :] < width
    if RAGGED:
        exists &= rows < left
    return corner + (rows * (heads * width) + columns[None, :]), exists


@jit
def load(array, where, heads: tl.constexpr, width: tl.constexpr, columns):
    addresses, exists = tile(array, where, heads, width, columns)
    return tl.load(addresses, exists, 0.0)


@jit
def store(array, where, width: tl.constexpr, columns, values):
    addresses, exists = tile(array, where, HEADS, width, columns)
    tl.store(addresses, values.to(array.dtype.element_ty), exists)


@jit
def load_each(array, where):
    """Load one number for each token, from an array (tokens, HEADS)."""
    token, left, head = where
    rows = tl.arange(0, CHUNK)
    return tl.load(array + token * HEADS + head + rows * HEADS, rows < left, 0.0)


@jit
def store_each(array, where, values):
    token, left, head = where
    rows = tl.arange(0, CHUNK)
    tl.store(array + token * HEADS + head + rows * HEADS, values, rows < left)


@jit
def block(array, index, height: tl.constexpr, width: tl.constexpr, rows, columns):
    """Addresses in one matrix of an array (indices, height, width)."""
    return array + index.to(tl.int64) * (height * width) + (rows[:, None] * width + columns[None, :])


@jit
def exp(x):
    return tl.exp2(x * LOG2_E)


@jit
def is_moderate(x):
    """NaN is not moderate."""
    return tl.abs(x) < MOST_RESULT


@jit
def at_least(x, least):
    """Unlike `tl.maximum`, it keeps NaN."""
    return tl.where(x < least, least, x)
