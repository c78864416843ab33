"""float32 matmuls on tensor cores at float32 accuracy, as six matmuls of bfloat16 parts (BF16x6).

    x = high + middle / STEP + low / STEP²

This is exact, and bfloat16 has the range of float32, so nothing is scaled by other entries. STEP keeps the parts of
tiny numbers from underflowing. The three products that are left out come to about one rounding of their term. Tensor
cores truncate as they accumulate, so the small products are summed apart, and each tile's result is added in float32.

If IN_PARTS, an operand is a tuple of three tiles. Otherwise it is one tile, and these functions are plain matmuls.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

STEP = tl.constexpr(128.0)
# These take two numbers to bfloat16, and leave what that drops. Triton's own conversions take one, which is slower.
PEEL = (
    "{ .reg .b32 both, a, b; cvt.%s.bf16x2.f32 both, $4, $3; shl.b32 a, both, 16; and.b32 b, both, 0xffff0000; "
    "sub.f32 $1, $3, a; sub.f32 $2, $4, b; mov.b32 $0, both; }"
)
TRUNCATE, ROUND = tl.constexpr(PEEL % "rz"), tl.constexpr(PEEL % "rn")


@jit
def in_parts(x):
    """The high part is truncated, so that it is finite if x is. If x is not, the other parts are NaN."""
    if ON_NVIDIA:
        high, rest = tl.inline_asm_elementwise(TRUNCATE, "=r,=f,=f,f,f", [x], (tl.bfloat16, tl.float32), True, 2)
        middle, rest = tl.inline_asm_elementwise(
            ROUND, "=r,=f,=f,f,f", [rest * STEP], (tl.bfloat16, tl.float32), True, 2
        )
    else:
        leading = (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
        rest = (x - leading) * STEP
        high, middle = leading.to(tl.bfloat16), rest.to(tl.bfloat16)
        rest -= middle.to(tl.float32)
    return high, middle, (rest * STEP).to(tl.bfloat16)


@jit
def six_matmuls(a, b, swapped: tl.constexpr):
    """a @ b, as the product of the high parts and STEP times the rest. `swapped` gives the bits of (bᵀ @ aᵀ)ᵀ."""
    if swapped:
        least = tl.dot(a[2], b[0], tl.dot(a[0], b[2]))
        rest = tl.dot(a[1], b[0], tl.dot(a[0], b[1], tl.dot(a[1], b[1], least) * (1 / STEP)))
    else:
        least = tl.dot(a[0], b[2], tl.dot(a[2], b[0]))
        rest = tl.dot(a[0], b[1], tl.dot(a[1], b[0], tl.dot(a[1], b[1], least) * (1 / STEP)))
    return tl.dot(a[0], b[0]), rest


@jit
def products(a, b, total=None, swapped: tl.constexpr = False):
    """total + a @ bᵀ. Every kernel must get the same bits, or a large logit would stray from its row's shift."""
    if IN_PARTS:
        high, rest = six_matmuls(a, (tl.trans(b[0]), tl.trans(b[1]), tl.trans(b[2])), swapped)
        # An infinite product may have a finite logit, or mask its pair, so it must not turn into NaN.
        found = tl.where(rest == rest, tl.fma(rest, 1 / STEP, high), high)  # noqa: PLR0124
        return found if total is None else total + found
    elif b.dtype == tl.float32:
        return tl.dot(a, tl.trans(b), total, input_precision="ieee")
    else:
        return tl.dot(a, tl.trans(b), total)


@jit
def add_matmul(a, b, total):
    if IN_PARTS:
        high, rest = six_matmuls(a, b, False)
        return total + tl.fma(rest, 1 / STEP, high)
    else:
        return matmul(a, b, total)


@jit
def weighted(weights, b, total):
    """total + weights @ b, for a tile of float32 weights."""
    return add_matmul(in_parts(weights) if IN_PARTS else weights, b, total)
