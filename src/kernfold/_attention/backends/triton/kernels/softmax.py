"""The online softmax (Milakov and Gimelshein, 2018) and the matmuls that all attention kernels share.

A row's state is a shift m, a total ℓ and a sum of values o. With a tile of logits s and their values v,

    m' = max(m, max s)    p = exp(FACTOR · (s - m'))    rescale = exp(FACTOR · (m - m'))
    ℓ' = rescale · ℓ + Σ p    o' = rescale · o + p @ v

and the result is o / ℓ. The shift is never -inf, so logits of -inf give p = 0 and not NaN.

A masked pair enters p @ v as 0 · v, which is NaN if v is not finite, and o may overflow where o / ℓ would not. Both
show in o. So a kernel first ignores them, and repeats a tile whose sums are not finite in a careful pass.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)
# This turns a difference of logits into a power of 2.
TO_EXPONENT = tl.constexpr(FACTOR * LOG2_E)
FLOAT32_PRECISION = tl.constexpr("tf32x3" if ON_NVIDIA and not IEEE else "ieee")


@jit
def ceil_div(a, b):
    return (a + b - 1) // b


@jit
def is_finite(values):
    return tl.abs(values.to(tl.float32)) < INFINITY


@jit
def is_any(conditions):
    return tl.max(tl.where(conditions, 1.0, 0.0)) > 0


@jit
def matmul(a, b, total=None):
    """total + a @ b, with a rounded to the dtype of b."""
    if b.dtype != tl.float32:
        return tl.dot(a.to(b.dtype), b, total)
    elif total is None:
        return tl.dot(a, b, input_precision=FLOAT32_PRECISION)
    else:
        # A tile that is summed apart rounds less. Triton would move a plain + back into the matmul.
        return tl.fma(tl.dot(a, b, input_precision=FLOAT32_PRECISION), 1.0, total)


@jit
def finite_matmul(a, b, total):
    """total + a @ b, without the entries of b that are not finite."""
    return matmul(a, tl.where(is_finite(b), b.to(tl.float32), 0.0).to(b.dtype), total)


@jit
def masked_matmul(a, counts, b, total):
    """total + a @ b, where a is 0 outside `counts`. Given those, NaN and inf in b reach only the rows that see them."""
    if counts is None:
        return matmul(a, b, total)
    else:
        total = finite_matmul(a, b, total)
        ones = tl.where(counts, 1.0, 0.0)
        if ON_NVIDIA:
            # Otherwise Triton computes `counts` again in the matmul's layout, and fails on dropout's hashes.
            ones = tl.inline_asm_elementwise("", "=f,0", [ones], tl.float32, False, 1)
        ones, wide = ones.to(tl.float16), b.to(tl.float32)
        # NaN both rises and falls.
        rises = tl.dot(ones, tl.where(wide < INFINITY, 0.0, 1.0).to(tl.float16)) > 0
        falls = tl.dot(ones, tl.where(wide > -INFINITY, 0.0, 1.0).to(tl.float16)) > 0
        return total + tl.where(rises, INFINITY, 0.0) - tl.where(falls, INFINITY, 0.0)


@jit
def softmax_step(logits, shift, total, totals=None):
    """Take in a tile, and return p, `rescale`, m' and ℓ'. With `totals`, each logit is the shift of a part of a row."""
    greatest = tl.maximum(shift, tl.max(logits, -1))
    p = tl.exp2((logits - tl.expand_dims(greatest, -1)) * TO_EXPONENT)
    rescale = tl.exp2((shift - greatest) * TO_EXPONENT)
    return p, rescale, greatest, tl.fma(total, rescale, tl.sum(p if totals is None else p * totals, -1))


@jit
def softmax_merge(shift, total, other_shift, other_total):
    """Merge two parts of each row, and return the `rescale` of each, m' and ℓ'. A sink is a part with a total of 1."""
    greatest = tl.maximum(shift, other_shift)
    rescale, other = tl.exp2((shift - greatest) * TO_EXPONENT), tl.exp2((other_shift - greatest) * TO_EXPONENT)
    return rescale, other, greatest, tl.fma(total, rescale, other_total * other)


@jit
def over_total(factor, total):
    """factor / ℓ. A row with no pair has o = 0 and ℓ = 0, and its result is 0."""
    return tl.div_rn(factor, tl.where(total == 0, 1.0, total))


@jit
def unit(total):
    """The next power of 2 above ℓ. A careful pass holds o in this unit, in which it cannot overflow."""
    return (((total.to(tl.int32, bitcast=True) >> 23) + 1) << 23).to(tl.float32, bitcast=True)


@jit
def per_unit(total):
    """1 / unit(ℓ), with no division."""
    return (0x7E800000 - (total.to(tl.int32, bitcast=True) & 0x7F800000)).to(tl.float32, bitcast=True)


@jit
def in_units(p, rescale, earlier_total, total):
    """A step's p and `rescale`, for an o that is held in units."""
    share = per_unit(total)
    return p * tl.expand_dims(share, -1), rescale * (unit(earlier_total) * share)


@jit
def seen_range(left, right, own, other, lowest, highest):
    """The start and end of the keys that a `Band` may show to some query from `lowest` to `highest`.

    `own` and `other` are the first and last query and key. With the sides exchanged, it gives the queries of some keys.
    """
    lowest, highest = tl.maximum(lowest, own[0]), tl.minimum(highest, own[1])
    start = tl.maximum(lowest - left, other[0])
    return start, tl.where(lowest <= highest, tl.maximum(tl.minimum(highest + right, other[1]) + 1, start), start)
