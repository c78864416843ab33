"""Reading a tile of a KV cache that holds floats of 8, 16 or 32 bits, int8, or TurboQuant's codes.

TurboQuant's coordinate c is norm · codebook[level], where bit b of the level is bit c of plane b.

A side is K or V: its format, the step and the start among a slot's heads, a vector's stored length, and for TurboQuant
the planes of its levels and whether it has a sketch. A place is each key's page, its slot, its KV head and whether it
is read. Without pages, it is each key's position and then its batch item.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

# These make two float16 from the lower, or from the upper, bytes of two pairs.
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
    """Decode one coordinate for each byte. `lower` and `upper` each hold that byte of four planes."""
    lower, upper, signs, is_sketch, norm, codebook = stored
    # The product moves a bit of each of the four bytes to the top.
    level = (lower >> bit & 0x01010101) * 0x10204080 >> 28
    if side[4] > 4:
        level |= (upper >> bit & 0x01010101) * 0x10204080 >> 28 << 4
    value = look_up(codebook + level)
    if side[5]:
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
def turboquant(pages, place, side: tl.constexpr, first: tl.constexpr, size: tl.constexpr):
    """The levels of a vector's bytes, and after them the signs of its sketch."""
    length: tl.constexpr = side[3]
    planes: tl.constexpr = side[4]
    byte, in_use, plane_stride = first // 8 + tl.arange(0, size // 8)[None, :], place[3][:, None], pages[0][4]
    codes, norms, codebook = addresses(pages[0], place, side, byte), addresses(pages[1], place, side, 0), pages[2]
    lower = tl.full(codes.shape, 0, tl.uint32)
    upper, signs, norm = lower, lower, tl.load(norms, in_use, 0.0)
    for plane in tl.static_range(planes):
        bits = tl.load(codes + plane * plane_stride, in_use & (byte < length), 0).to(tl.uint32) << plane % 4 * 8
        if plane < 4:
            lower |= bits
        else:
            upper |= bits
    if side[5]:
        is_sign = in_use & (byte >= length) & (byte < 2 * length)
        signs = tl.load(codes + (planes * plane_stride - length), is_sign, 0).to(tl.uint32)
        norm = tl.where(byte >= length, tl.load(norms + 1, in_use, 0.0), norm)
    stored = lower, upper, signs, byte >= length, norm, codebook
    return tl.reshape(tl.join(every_second(stored, side, 7), every_second(stored, side, 6)), (codes.shape[0], size))


@jit
def addresses(array, place, side: tl.constexpr, within, word: tl.constexpr = None):
    """The addresses of some entries of each key's vector, or of its words if it holds bytes."""
    size: tl.constexpr = 1 if word is None else word.primitive_bitwidth // 8
    pointer = array[0] if word is None else array[0].to(tl.pointer_type(word))
    moving, fixed = (array[1], array[2]) if TABLE == "pages" else (array[2], array[1])
    # Only the first part of a place moves, so a loop computes the rest once.
    start = place[1] * (fixed // size) + (place[2] * side[1] + side[2]) * (array[3] // size)
    return pointer + (start[:, None] + within) + place[0][:, None] * (moving // size)


@jit
def read(pages, place, side: tl.constexpr, first: tl.constexpr, size: tl.constexpr):
    """Read `size` components from `first` on, of a tile of vectors. Those not in use are 0, and are not read."""
    in_use = place[3][:, None]
    if side[0] == "turboquant":
        return turboquant(pages, place, side, first, size)
    else:
        component = first + tl.arange(0, size)[None, :]
        mask = in_use & (component < side[3]) if first + size > side[3] else in_use
        return decoded(tl.load(addresses(pages[0], place, side, component), mask, 0.0), side).to(OPERAND)


@jit
def is_marked(pages, place):
    """Which keys of int8 start with the mark that stands for NaN."""
    words, found = tl.reshape(addresses(pages[0], place, K, 0, WORD), place[3].shape), place[3]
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
    mask = in_use & (pair < side[3] // 2) if size > side[3] else in_use
    pairs = tl.load(addresses(pages[0], place, side, pair, tl.uint16), mask, 0)
    return byte_of_pairs(pairs, side, 0), byte_of_pairs(pairs, side, 1)
