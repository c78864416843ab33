"""Grouped GEMM with split-K and weight-only quantization, in Triton's language. Each call adds its constants.

    out[rows of g] = x[rows of g] w[g]        d_w[g] = x[rows of g]ᵀ d_out[rows of g]
    w = (element - zero) · scale, if it is quantized

w is (K, N). LENGTH is the contracted axis and WIDTH the result's, so they are K and N unless TRANSPOSED. A tile is ROWS
by COLUMNS, and a step is DEPTH deep. It is computed transposed, with the weights on the left: tensor cores take that
operand from registers, where it is decoded, and the other may be as narrow as a few rows of x.

A word of codes holds several columns, its lanes, and several rows, the places of a unit. Bringing those into order
would move them between threads. So each lane and place is a plane with a matmul of its own, and x is reordered.
"""

# ruff: noqa: F821, RUF005
import triton.language as tl
from triton import jit


@jit
def multiply(a, b, total):
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="tf32x3")
    else:
        return tl.dot(a, b, total)


@jit
def below(index, length: tl.constexpr, tile: tl.constexpr):
    """Return index < length, which needs no test if no tile overhangs."""
    if length % tile == 0:
        return tl.full(index.shape, 1, tl.int1)
    else:
        return index < length


@jit
def in_bands(number, down, across):
    """A tile's row and column. Tiles that run together lie in a few rows, and so share operands in the L2 cache."""
    first = number // (8 * across) * 8
    within, height = number - first * across, tl.minimum(down - first, 8)
    return first + within % height, within // height


@jit
def moved(word, source: tl.constexpr, target: tl.constexpr):
    if source > target:
        return word >> (source - target)
    else:
        return word << (target - source)


@jit
def masked_into(word, mask: tl.constexpr, rest):
    """Return word & mask | rest, of which the compiler would make two instructions."""
    if ON_NVIDIA:
        operands = [word, tl.full(word.shape, mask, tl.uint32), rest]
        return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xea;", "=r,r,r,r", operands, tl.uint32, True, 1)
    else:
        return word & mask | rest


@jit
def minifloat(word, at: tl.constexpr, kind: tl.constexpr):
    """The small float whose bits start at `at`. In a float16 they mean the same, but for a power of two.

    Both halves of the word are moved at once, and the compiler shares that work with the other half's call.
    """
    exponent_bits: tl.constexpr = kind[0]
    low: tl.constexpr = 10 - kind[1]
    width: tl.constexpr = exponent_bits + kind[1]
    both = moved(word, at % 16, low) & ((2**width - 1) << low) * 0x10001
    if kind[2] < 2**width:
        # A code past the largest carries into the one exponent bit that float16 has more, and so becomes NaN.
        tl.static_assert(exponent_bits == 4)
        both = masked_into(both + (2**width - kind[2] << low) * 0x10001, 0x40004000, both)
    both = masked_into(moved(word, at % 16 + width, 15), 0x80008000, both)
    half = (both >> at // 16 * 16).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 2.0 ** (16 - 2 ** (exponent_bits - 1))


@jit
def looked_up(code):
    """The lowest bits of the code index the table."""
    if ON_NVIDIA:
        return tl.inline_asm_elementwise(LOOK_UP, "=f,r", [code], tl.float32, True, 1)
    else:
        value = tl.full(code.shape, 0, tl.float32)
        for at in tl.static_range(2**BITS):
            value = tl.where(code & (2**BITS - 1) == at, TABLE[at], value)
        return value


@jit
def by_group(array, group, word, lane: tl.constexpr, inside):
    """A lane's entries, as (columns, runs). They are loaded with their neighbours', since narrow loads are slow."""
    dtype: tl.constexpr = array.dtype.element_ty
    bits: tl.constexpr = dtype.primitive_bitwidth
    count: tl.constexpr = min(LANES, 64 // bits)
    wide = array.to(tl.pointer_type(tl.core.get_int_dtype(bits * count, False)))
    offsets = group[None, :].to(OFFSET) * (N // count) + word[:, None] * (LANES // count) + lane // count
    together = tl.load(wide + offsets, inside, 0)
    return (together >> lane % count * bits).to(tl.core.get_int_dtype(bits, False)).to(dtype, bitcast=True)


@jit
def for_each_unit(values):
    runs: tl.constexpr = values.shape[1]
    if runs == 1 or runs == UNITS:
        return values
    else:
        spread = tl.broadcast_to(values[:, :, None], (values.shape[0], runs, UNITS // runs))
        return tl.reshape(spread, (values.shape[0], UNITS))


@jit
def scale_and_zero(w, matrix, k, word, lane: tl.constexpr, place: tl.constexpr):
    """Rows come in runs that share a group, so these are loaded once for each run."""
    _, scales, zeros, tensor_scale, group_index = w
    row = k + tl.arange(0, TILE_K // max(RUN, COUNT)) * max(RUN, COUNT) + place // RUN * RUN
    is_column = below(word, N // LANES, TILE_N // LANES)[:, None]
    inside = is_column & below(row, K, TILE_K)[None, :]
    if HAS_INDEX:
        group = tl.load(group_index + matrix * K + row, below(row, K, TILE_K), 0)
        is_known = ((group >= 0) & (group < SCALE_ROWS))[None, :]
        inside &= is_known
    else:
        group = row // GROUP_SIZE
    first = matrix * SCALE_ROWS * N
    scale = by_group(scales + first, group, word, lane, inside)
    if SCALE == "e8m0":
        bits = scale.to(tl.uint32)
        scale = tl.where(bits == 255, float("nan"), tl.maximum(bits << 23, 1 << 22).to(tl.float32, bitcast=True))
    elif SCALE == "e4m3":
        whole = tl.load(tensor_scale + matrix * N + word[:, None] * LANES + lane, is_column, 0)
        scale = minifloat(scale.to(tl.uint32), 0, E4M3) * whole
    scale = scale.to(tl.float32)
    if HAS_INDEX:
        scale = tl.where(is_known, scale, float("nan"))
    return scale, by_group(zeros + first, group, word, lane, inside).to(tl.float32) if ELEMENT == "integer" else scale


@jit
def weight(words, lane: tl.constexpr, place: tl.constexpr, scale, zero):
    """Decode the code at this place of a unit. `words` are the unit's bytes, with a column in each lane."""
    byte: tl.constexpr = place * BITS // 8
    low: tl.constexpr = place * BITS % 8
    if low + BITS > 8:
        word = (words[byte] >> 8 * lane & 255) | (words[byte + 1] >> 8 * lane << 8)
        at: tl.constexpr = low
    else:
        word = words[byte]
        at: tl.constexpr = lane * 8 + low
    if ELEMENT == "integer":
        # In the mantissa of a power of two, a code needs neither a shift nor a conversion. That power and the whole
        # part of the zero point are subtracted exactly, and its fraction goes into the multiply-add.
        power = tl.full(word.shape, (150 - at % 16) << 23, tl.uint32)
        biased = masked_into(word >> at // 16 * 16, (2**BITS - 1) << at % 16, power).to(tl.float32, bitcast=True)
        whole = tl.floor(zero + 0.5)
        steps = biased - for_each_unit(whole + 2.0 ** (23 - at % 16))
        return tl.fma(steps, for_each_unit(scale), for_each_unit((whole - zero) * scale))
    elif ELEMENT == "table":
        return looked_up(word >> at) * for_each_unit(scale)
    else:
        return minifloat(word, at, MINIFLOAT) * for_each_unit(scale)


@jit
def decoded(w, matrix, k, n, dtype: tl.constexpr):
    """The weights from (k, n) on. Bytes are loaded in words, and each lane and place in a unit gives a plane."""
    word, unit = n // LANES + tl.arange(0, TILE_N // LANES), k // COUNT + tl.arange(0, UNITS)
    inside = below(word, N // LANES, TILE_N // LANES)[:, None] & below(unit, ALL_UNITS, UNITS)[None, :]
    codes = (w[0] + matrix * ALL_UNITS * SIZE * N).to(tl.pointer_type(WORD))
    codes += unit[None, :].to(OFFSET) * (SIZE * N // LANES) + word[:, None]
    words, planes = (), ()
    for byte in tl.static_range(SIZE):
        words += (tl.load(codes + byte * (N // LANES), inside, 0).to(tl.uint32),)
    for lane in tl.static_range(LANES):
        for place in tl.static_range(COUNT):
            scale, zero = scale_and_zero(w, matrix, k, word, lane, place)
            values = weight(words, lane, place, scale, zero).to(STORED).to(dtype)
            planes += (tl.trans(values) if TRANSPOSED else values,)
    return planes


@jit
def interleaved(parts):
    if len(parts) == 1:
        return parts[0]
    else:
        evens, odds = (), ()
        for at in tl.static_range(0, len(parts), 2):
            evens, odds = evens + (parts[at],), odds + (parts[at + 1],)
        both = tl.join(interleaved(evens), interleaved(odds))
        return tl.reshape(both, (both.shape[0], 2 * both.shape[1]))


@jit
def weights(w, matrix, start, first, dtype: tl.constexpr):
    """Return each plane's tile: the result's columns from `first` on, by the contracted axis from `start` on."""
    if ELEMENT == "plain":
        column, depth = first + tl.arange(0, COLUMNS)[:, None], start + tl.arange(0, DEPTH)[None, :]
        offsets = column.to(OFFSET) * N + depth if TRANSPOSED else depth.to(OFFSET) * N + column
        inside = below(column, WIDTH, COLUMNS) & below(depth, LENGTH, DEPTH)
        return (tl.load(w[0] + matrix * K * N + offsets, inside, 0),)
    elif TRANSPOSED:
        return decoded(w, matrix, first, start, dtype)
    else:
        return decoded(w, matrix, start, first, dtype)


@jit
def matmul(x, tokens, w, plan, m, tiles, out):
    """x has m rows, in `tiles` tiles. Each of the SPLITS parts of the contracted axis has a result of its own."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    dtype: tl.constexpr = (x if IN_PAIRS else x[0]).dtype.element_ty
    if ONE_TILE:  # Decoding has short programs, in which the divisions below would show.
        tiles = 1
    split, number = tl.program_id(0) // (tiles * across), tl.program_id(0) % (tiles * across)
    tile, first = in_bands(number, tiles, across)
    first *= COLUMNS
    steps: tl.constexpr = (LENGTH + DEPTH - 1) // DEPTH
    begin, stop = split * steps // SPLITS, (split + 1) * steps // SPLITS
    if IS_GROUPED:
        matrix = tl.load(plan + GROUP * tiles + tile).to(tl.int64)
        top, end = tl.load(plan + TOP * tiles + tile), tl.load(plan + END * tiles + tile)
        stop = tl.where(matrix < 0, begin, stop)
        initial = tl.where(tl.load(plan + LOST * tiles + tile) != 0, float("nan"), 0.0)
    else:
        matrix, top, end, initial = tl.full((), 0, tl.int64), tile * ROWS, m, 0.0
    row = top + tl.arange(0, ROWS)[None, :]
    source = (tl.load(tokens + row, row < end, 0) if IS_GATHERED else row).to(tl.int64)
    totals = (tl.full((COLUMNS // COLUMN_PLANES, ROWS), initial, tl.float32),) * COLUMN_PLANES
    length: tl.constexpr = X_LENGTH // DEPTH_PLANES
    for step in range(begin, stop):
        depth = step * (DEPTH // DEPTH_PLANES) + tl.arange(0, DEPTH // DEPTH_PLANES)[:, None]
        inside, blocks = ((row < end) | ALL_FULL) & below(depth, length, DEPTH // DEPTH_PLANES), ()
        for plane in tl.static_range(DEPTH_PLANES):
            if IN_PAIRS:
                pairs = tl.load(x.to(tl.pointer_type(tl.uint32)) + source * length + depth, inside, 0)
                blocks += ((pairs >> 16 * plane).to(tl.uint16).to(dtype, bitcast=True),)
            else:
                blocks += (tl.load(x[0] + source * x[1] + plane * length + depth, inside, 0),)
        parts, sums = weights(w, matrix, step * DEPTH, first, dtype), ()
        for own in tl.static_range(COLUMN_PLANES):
            total = totals[own]
            for plane in tl.static_range(DEPTH_PLANES):
                total = multiply(parts[own * DEPTH_PLANES + plane], blocks[plane], total)
            sums += (total,)
        totals = sums
    results = ()
    for own in tl.static_range(COLUMN_PLANES):
        results += (tl.trans(totals[own].to(out.dtype.element_ty)),)
    row, column = top + tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    target = out + (split.to(tl.int64) * m + row) * WIDTH + column
    tl.store(target, interleaved(results), ((row < end) | ALL_FULL) & below(column, WIDTH, COLUMNS))


@jit
def gated_matmul(x, tokens, w, tables, plan, tiles, hidden, both):
    """A program has the same columns of gate and of up. `gating.py` adds the activation."""
    tile, first = in_bands(tl.program_id(0), tiles, (HALF + COLUMNS - 1) // COLUMNS)
    expert = tl.load(plan + GROUP * tiles + tile)
    if expert < 0:
        return
    row, column = tl.load(plan + TOP * tiles + tile) + tl.arange(0, ROWS), first * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = row < tl.load(plan + END * tiles + tile), below(column, HALF, COLUMNS)[:, None]
    source = x[0] + tl.load(tokens + row, is_row, 0).to(tl.int64)[None, :] * x[1]
    across: tl.constexpr = LENGTH if TRANSPOSED else 1
    down: tl.constexpr = 1 if TRANSPOSED else 2 * HALF
    matrix = w + expert.to(tl.int64) * LENGTH * (2 * HALF) + column.to(tl.int64)[:, None] * across
    gate, up = tl.full((COLUMNS, ROWS), 0.0, tl.float32), tl.full((COLUMNS, ROWS), 0.0, tl.float32)
    for start in range(0, LENGTH, DEPTH):
        depth = start + tl.arange(0, DEPTH)
        is_deep = below(depth, LENGTH, DEPTH)
        block = tl.load(source + depth[:, None], is_row[None, :] & is_deep[:, None], 0)
        own, inside = matrix + depth.to(tl.int64)[None, :] * down, is_column & is_deep[None, :]
        gate = multiply(tl.load(own, inside, 0), block, gate)
        up = multiply(tl.load(own + HALF * across, inside, 0), block, up)
    row, column, inside = row.to(tl.int64)[None, :], column[:, None], is_row[None, :] & is_column
    if IS_SAVING:
        tl.store(both + row * (2 * HALF) + column, gate, inside)
        tl.store(both + row * (2 * HALF) + HALF + column, up, inside)
    gate, up, captured = operands(gate, up, tables, expert, column)
    tl.store(hidden + row * HALF + column, activation(gate, up, captured), inside)


@jit
def deinterleave(x, out):
    """Put every DEPTH_PLANES-th element of a row together, as the codes at one place of the units are."""
    across: tl.constexpr = (X_LENGTH + ELEMENTS - 1) // ELEMENTS
    row, first = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * ELEMENTS
    at = first + tl.arange(0, ELEMENTS)
    units = tl.reshape(tl.load(x[0] + row * x[1] + at, at < LENGTH, 0), (ELEMENTS // DEPTH_PLANES, DEPTH_PLANES))
    length: tl.constexpr = X_LENGTH // DEPTH_PLANES
    unit = first // DEPTH_PLANES + tl.arange(0, ELEMENTS // DEPTH_PLANES)[:, None]
    tl.store(out + row * X_LENGTH + (tl.arange(0, DEPTH_PLANES)[None, :] * length + unit), units, unit < length)


@jit
def add_splits(sums, m, out):
    at, size = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS), m.to(tl.int64) * WIDTH
    total = tl.full((ELEMENTS,), 0.0, tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + split * size + at, at < size, 0.0)
    tl.store(out + at, total.to(out.dtype.element_ty), at < size)


@jit
def weight_gradient(a, b, tokens, bounds, out):
    down: tl.constexpr = (K + ROWS - 1) // ROWS
    across: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    group = tl.program_id(0) // (down * across)
    tile_row, tile_column = in_bands(tl.program_id(0) % (down * across), down, across)
    row, column = tile_row * ROWS + tl.arange(0, ROWS)[:, None], tile_column * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    end = tl.load(bounds + group + 1)
    total = tl.full((ROWS, COLUMNS), tl.where(end < 0, float("nan"), 0.0), tl.float32)
    for start in range(tl.load(bounds + group), end, DEPTH):
        at = start + tl.arange(0, DEPTH)
        wide, is_own = at.to(tl.int64), at < end
        of_a = tl.load(tokens + at, is_own, 0).to(tl.int64) if GATHERS_A else wide
        of_b = tl.load(tokens + at, is_own, 0).to(tl.int64) if GATHERS_B else wide
        left = tl.load(a[0] + of_a[None, :] * a[1] + row, is_own[None, :] & below(row, K, ROWS), 0)
        right = tl.load(b[0] + of_b[:, None] * b[1] + column, is_own[:, None] & below(column, N, COLUMNS), 0)
        total = multiply(left, right, total)
    target = out + (group.to(tl.int64) * K + row) * N + column
    tl.store(target, total.to(out.dtype.element_ty), below(row, K, ROWS) & below(column, N, COLUMNS))
