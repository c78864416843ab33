"""Reading a tile of pages in any format. This file is not imported: `launch.py` puts it before `kernels.py`.

A side is K or V: its format, the heads in a slot, the step and the start among them, a vector's stored length, and
for TurboQuant the planes of its levels and whether it has a sketch.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

# Two float16 from the lower, or from the upper, bytes of two pairs.
FP8_OF_PAIRS = tl.constexpr(
    tuple(
        f"{{.reg .b32 x; .reg .b16 y; prmt.b32 x, $1, 0, {picks}; cvt.u16.u32 y, x; cvt.rn.f16x2.e4m3x2 $0, y;}}"
        for picks in ("0x20", "0x31")
    )
)
INT8_OF_PAIRS = tl.constexpr(
    tuple(
        f"{{.reg .b32 x, y; xor.b32 x, $1, 0x80808080; mov.b32 y, 0x64806480; prmt.b32 x, x, y, {picks};"
        "sub.f16x2 $0, x, y;}"
        for picks in ("0x5250", "0x5351")
    )
)


@jit
def small_float(bits, mantissa: tl.constexpr, bias: tl.constexpr, is_nan):
    """Moved to their place in a float32, the bits are right but for the exponent's bias."""
    bits = bits.to(tl.uint32)
    moved = ((bits & 128) << 24 | (bits & 127) << (23 - mantissa)).to(tl.float32, bitcast=True)
    return tl.where(is_nan, float("nan"), moved * 2.0 ** (127 - bias))


@jit
def decoded(stored, side: tl.constexpr):
    name: tl.constexpr = side[0]
    if name == "float8_e4m3fn" and ON_NVIDIA and CONVERTS_FP8:
        return stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif name == "float8_e4m3fn":
        return small_float(stored, 3, 7, stored & 127 == 127)
    elif name == "float8_e4m3fnuz":
        return small_float(stored, 3, 8, stored == 128)
    elif name == "float8_e5m2fnuz":
        return small_float(stored, 2, 16, stored == 128)
    elif name == "float8_e5m2":
        return (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif name == "int8" and ON_NVIDIA:
        # The conversion unit is slow. With 0x64 as its upper byte, a float16 is 1024 plus the lower one.
        return tl.inline_asm_elementwise(
            "{.reg .b32 x, y; xor.b32 x, $2, 0x80808080; mov.b32 y, 0x64806480;"
            "prmt.b32 $0, x, y, 0x5150; prmt.b32 $1, x, y, 0x5352; sub.f16x2 $0, $0, y; sub.f16x2 $1, $1, y;}",
            "=r,=r,r",
            [stored],
            tl.float16,
            True,
            4,
        )
    else:
        return stored


@jit
def look_up(addresses):
    """Triton would pipeline a load, and so copy each entry to shared memory on its own."""
    if ON_NVIDIA:
        integers = addresses.to(tl.int64)
        return tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=f,l", [integers], tl.float32, True, 1)
    else:
        return tl.load(addresses)


@jit
def coordinate(stored, side: tl.constexpr, bit: tl.constexpr):
    """One for each byte. `lower` and `upper` each hold that byte of four planes."""
    lower, upper, signs, is_sketch, norm, codebook = stored
    # The product moves a bit of each of the four bytes to the top.
    level = (lower >> bit & 0x01010101) * 0x10204080 >> 28
    if side[5] > 4:
        level |= (upper >> bit & 0x01010101) * 0x10204080 >> 28 << 4
    value = look_up(codebook + level)
    if side[6]:
        value = tl.where(is_sketch, tl.where(signs >> bit & 1 != 0, 1.0, -1.0), value)
    return (value * norm).to(OPERAND)


@jit
def every_second(stored, side: tl.constexpr, top: tl.constexpr):
    """The coordinates of bits `top`, `top - 2`, `top - 4` and `top - 6`."""
    return tl.join(
        tl.join(coordinate(stored, side, top), coordinate(stored, side, top - 4)),
        tl.join(coordinate(stored, side, top - 2), coordinate(stored, side, top - 6)),
    )


@jit
def turboquant(pages, vector, in_use, side: tl.constexpr, first: tl.constexpr, size: tl.constexpr):
    """The levels of a vector's bytes, and after them the signs of its sketch."""
    codes, norms, codebook = pages
    length: tl.constexpr = side[4]
    planes: tl.constexpr = side[5]
    byte = first // 8 + tl.arange(0, size // 8)[None, :]
    codes += vector * ((planes + side[6]) * length) + byte
    lower = tl.full((vector.shape[0], size // 8), 0, tl.uint32)
    upper, signs, norm = lower, lower, tl.load(norms + vector * (1 + side[6]), in_use, 0.0)
    for plane in tl.static_range(planes):
        bits = tl.load(codes + plane * length, in_use & (byte < length), 0).to(tl.uint32) << plane % 4 * 8
        if plane < 4:
            lower |= bits
        else:
            upper |= bits
    if side[6]:
        signs = tl.load(codes + (planes - 1) * length, in_use & (byte >= length) & (byte < 2 * length), 0).to(tl.uint32)
        norm = tl.where(byte >= length, tl.load(norms + vector * 2 + 1, in_use, 0.0), norm)
    stored = lower, upper, signs, byte >= length, norm, codebook
    return tl.reshape(tl.join(every_second(stored, side, 7), every_second(stored, side, 6)), (vector.shape[0], size))


@jit
def entries(array, place, side: tl.constexpr, length: tl.constexpr, within):
    """Of some entries of each key's vector, which has `length` of them."""
    fixed = array + ((place[1] * side[1] + (place[2] * side[2] + side[3]))[:, None] * length + within)
    return fixed + place[0][:, None] * (side[1] * length)


@jit
def read(pages, place, side: tl.constexpr, first: tl.constexpr, size: tl.constexpr):
    """`size` components from `first` on, of a tile of vectors. Those not in use are 0, and are not read."""
    in_use = place[3][:, None]
    if side[0] == "turboquant":
        return turboquant(pages, entries(0, place, side, 1, 0), in_use, side, first, size)
    else:
        component = first + tl.arange(0, size)[None, :]
        mask = in_use & (component < side[4]) if first + size > side[4] else in_use
        return decoded(tl.load(entries(pages[0], place, side, side[4], component), mask, 0.0), side).to(OPERAND)


@jit
def is_marked(pages, place):
    """Which keys of int8 start with the mark that stands for NaN."""
    first = (place[0] + place[1]) * K[1] + (place[2] * K[2] + K[3])
    words, found = pages[0].to(tl.pointer_type(WORD)) + first * (K[4] // WORD_BYTES), place[3]
    for at in tl.static_range(MARK_WORDS):
        found &= tl.load(words + at, place[3], 0) == MARK[at]
    return found


@jit
def byte_of_pairs(pairs, side: tl.constexpr, which: tl.constexpr):
    if ON_NVIDIA and (side[0] == "int8" or (side[0] == "float8_e4m3fn" and CONVERTS_FP8)):
        text: tl.constexpr = (INT8_OF_PAIRS if side[0] == "int8" else FP8_OF_PAIRS)[which]
        return tl.inline_asm_elementwise(text, "=r,r", [pairs], tl.float16, True, 2)
    else:
        return decoded((pairs >> 8 * which).to(tl.int8 if side[0] == "int8" else tl.uint8), side).to(OPERAND)


@jit
def read_pairs(pages, place, side: tl.constexpr, size: tl.constexpr):
    """The even and the odd components of vectors of bytes. Shared memory can transpose pairs, but not single bytes."""
    in_use, pair = place[3][:, None], tl.arange(0, size // 2)[None, :]
    mask = in_use & (pair < side[4] // 2) if size > side[4] else in_use
    pairs = tl.load(entries(pages[0].to(tl.pointer_type(tl.uint16)), place, side, side[4] // 2, pair), mask, 0)
    return byte_of_pairs(pairs, side, 0), byte_of_pairs(pairs, side, 1)
