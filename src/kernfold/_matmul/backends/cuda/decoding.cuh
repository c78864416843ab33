// From codes to the left operand of wgmma, of which a thread holds two neighbouring columns of w.
//
// Codes stay as they are stored, with a column in each byte of a row. One transposed load gives a thread two rows of
// its two columns. At 4 bits that word is a whole operand, with a pair in each byte. At 8 bits it takes two words.

enum { INTEGER, TABLED, E4M3, E8M0, FLOAT };  // the kinds of ELEMENT and of SCALE

INLINED Pair pair_of(float low, float high) { return rounded<X_IS_BF16>(low, high); }
INLINED Pair twice(float value) { return pair_of(value, value); }

template <typename T> struct alignas(2 * sizeof(T)) Two { T of[2]; };

template <typename T> INLINED Two<T> load_two(unsigned address) {
  if constexpr (sizeof(T) < 4) return shared<Two<T>>(address);
  else return {shared<float2>(address).x, shared<float2>(address).y};
}

// For each value of a byte and each lane, TABLE's two entries. So no two lanes read the same bank.
constexpr int TABLE_BYTES = ELEMENT == TABLED ? 256 * 128 : 0;

INLINED void fill_table(unsigned table) {
  const float own = entry(LANE % 16), low = __shfl_sync(~0u, own, threadIdx.x / 8 % 16);
  UNROLLED(pass, TABLE_BYTES / 512 / WARPS) {
    const unsigned at = threadIdx.x + pass * 32 * WARPS;
    const Pair pair = pair_of(low, __shfl_sync(~0u, own, at / 128));
    shared<uint4>(table + 16 * at) = {pair, pair, pair, pair};
  }
}

// The matrix's scale multiplies the results. Without it, an e4m3 code times an e4m3 scale could pass float16's range.
constexpr float HEADROOM = SCALE == E4M3 && BITS == 8 ? 4 : 1;

INLINED float scale_of(Two<Scale> scales, int column) {
  if (SCALE == FLOAT) return widened(scales.of[column]);
  const unsigned short bytes = (const unsigned short&)scales;
  if (SCALE == E4M3) return half_of<false>(from_e4m3(bytes), column) / HEADROOM;
  // The least power is subnormal, and infinity times 0 makes the greatest NaN.
  const float power = fmaxf(__uint_as_float(unsigned(bytes) << 23 - 8 * column & 0x7f800000), 0x1p-127f);
  return fmaf(power, 0, power);
}

// What the weights of one column and one group share. In 16 bits, a float32 scale is the sum of `high` and `low`.
struct Group {
  float scale, whole, rest;
  Pair high, low, offset, fraction;

  INLINED void read(Two<Scale> scales, Two<Zero> zeros, int column) {
    float factor = scale = scale_of(scales, column);
    if (ELEMENT == INTEGER) {
      // The nearest code to the zero point is subtracted exactly, and the rest goes into a multiply-add.
      constexpr float TOP = (1 << BITS) - 1, SHIFT = 0x1p23f;
      const float zero = widened(zeros.of[column]);
      whole = fmaf(__saturatef(zero * (1 / TOP)), TOP, SHIFT);
      const float code = whole - SHIFT;
      rest = (code - zero) * scale;
      fraction = twice(rest);
      offset = X_IS_BF16 ? twice(code * -0x1p-6f) : pair_of(-1024 - code, -64 - code);
      if (X_IS_BF16) factor *= 0x1p6f;
    }
    high = twice(factor);
    low = twice(factor - half_of<X_IS_BF16>(high, 1));
  }

  INLINED float of_integer(unsigned word, int byte) const {
    return fmaf(__uint_as_float(picked(word, 0x4b000000, 0x7440 + byte)) - whole, scale, rest);
  }

  // The two weights in one byte of 4-bit codes.
  INLINED Pair of_nibbles(unsigned word, int byte, unsigned table) const {
    if (ELEMENT == TABLED) {
      const Pair pair = shared<Pair>(__dp4a(word, 128u << 8 * byte, table));
      return SCALE == FLOAT ? multiply_add(pair, high, times(pair, low)) : times(pair, high);
    }
    const unsigned evens = word & 0x0f0f0f0f, odds = word & 0xf0f0f0f0;
    // float16 has too little range for the parts of a float32 scale.
    if (!X_IS_BF16 && sizeof(Scale) != 2) return pair_of(of_integer(evens, byte), of_integer(odds >> 4, byte));
    // Alone in the low byte of a bfloat16, a code is itself times 2⁻¹³³. An odd one is 16 times that.
    const Pair codes = picked(evens, odds, 0x8480 + 0x101 * byte);
    const Pair steps = X_IS_BF16 ? multiply_add(codes, 0x7d007f00, offset)
                                 : multiply_add(codes | 0x64006400, 0x2c003c00, offset);
    return multiply_add(steps, high, X_IS_BF16 ? multiply_add(steps, low, fraction) : fraction);
  }

  // The two weights of one column in a word of 8-bit codes.
  INLINED Pair of_bytes(unsigned word, int column) const {
    if (ELEMENT == INTEGER) return pair_of(of_integer(word, column), of_integer(word, column + 2));
    const Pair pair = from_e4m3(picked(word, 0, 0x3120) >> 16 * column);
    return pair_of(half_of<false>(pair, 0) * scale, half_of<false>(pair, 1) * scale);
  }
};

// Sixteen rows of the thread's two columns.
INLINED void decode(Pair (&operand)[4], const unsigned* words, const Group (&groups)[2], unsigned table) {
  UNROLLED(at, 4) {
    const Group& group = groups[at % 2];
    operand[at] = BITS == 4 ? group.of_nibbles(words[0], at, table) : group.of_bytes(words[at / 2], at % 2);
  }
}

// The row of codes that a lane names to `load_transposed`, so that each thread gets the rows that wgmma wants of it.
INLINED int row_to_load() {
  const int row = LANE % 8, matrix = LANE / 8;
  if (BITS == 4) return 8 * matrix + row / 2 + row % 2 * 4;
  // With 8-bit x a thread wants four rows. Half of the threads get the last two first, which spreads the banks.
  return IS_ROUNDED ? matrix / 2 * 16 + row / 2 * 4 + (matrix + row / 4) % 2 * 2 + row % 2 : LANE;
}

// For `unscaled`, an integer code stands in the operand as code / UNIT + BIAS.
constexpr bool IS_SUBNORMAL = ELEMENT == INTEGER && !IS_ROUNDED && X_IS_BF16 && BITS == 8;
constexpr float UNIT = IS_SUBNORMAL ? 64 : 1, BIAS = IS_ROUNDED || IS_SUBNORMAL ? 0 : X_IS_BF16 ? 128 : 1024;

// One operand of codes without their scales.
INLINED void unscaled(unsigned (&operand)[4], const unsigned* words, unsigned table) {
  constexpr Pair BIASES = X_IS_BF16 ? 0x43004300 : 0x64006400;
  UNROLLED(at, 4) {
    if (IS_ROUNDED) {
      const unsigned first = LANE % 4 < 2 ? 0x6420 : 0x2064;
      operand[at] = picked(words[at / 2 * 2], words[at / 2 * 2 + 1], first + at % 2 * 0x1111);
    } else if (ELEMENT == TABLED) {
      operand[at] = shared<Pair>(__dp4a(words[0], 128u << 8 * at, table));
    } else if (ELEMENT == E4M3) {
      const Pair pair = from_e4m3(picked(words[at / 2], 0, 0x3120) >> at % 2 * 16);
      operand[at] = X_IS_BF16 ? pair_of(half_of<false>(pair, 0), half_of<false>(pair, 1)) : pair;
    } else if (BITS == 8) {
      const Pair codes = picked(words[at / 2], X_IS_BF16 ? 0 : BIASES, 0x5250 + at % 2 * 0x101);
      operand[at] = X_IS_BF16 ? times(codes, 0x7f007f00) : codes;
    } else {
      // This pairs rows that are eight apart, which takes the fewest instructions. `sum_rows` does the same to x.
      operand[at] = masked_into<0x000f000f>(words[0] >> at % 2 * 8 + at / 2 * 4, BIASES);
    }
  }
}
