// How a search reads its points, and makes the tensor cores' operands of them.
//
// Points of one 16-bit type are multiplied as they are. Others are centred, scaled and rounded to float16. A vector
// that is not finite, or is out of range, is wild: all its pairs are candidates.

// A chunk is 32 components, of which lane 4 g + t loads 8 t to 8 t + 7. A step is what is multiplied at once.
constexpr int STEPS = (WIDTH + 32 * CHUNKS - 1) / (32 * CHUNKS), PADDED = 32 * CHUNKS * STEPS;
// The relative error of a float32 sum of WIDTH terms, and of a few more operations.
constexpr float SUM_ERROR = (WIDTH + 32) * 0x1p-24f;

#ifdef __CUDA_ARCH__
INLINED float from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
INLINED void prefetch_to_l2(const void* at) { asm volatile("prefetch.global.L2 [%0];" : : "l"(at)); }
#endif

template <int Bytes> struct Unit;
template <> struct Unit<2> { using Type = unsigned short; };
template <> struct Unit<4> { using Type = unsigned; };
template <> struct Unit<8> { using Type = uint2; };
template <> struct Unit<16> { using Type = uint4; };

// float16, or bfloat16.
template <bool IsBrain> struct Narrow {
  static constexpr bool IS_BRAIN = IsBrain;
  unsigned short bits;
};

INLINED float widened(float value) { return value; }
INLINED float widened(Narrow<false> value) { return from_half(value.bits); }
INLINED float widened(Narrow<true> value) { return __uint_as_float(unsigned(value.bits) << 16); }

// Eight neighbouring components, which are 0 past the end of their vector.
template <typename T> struct Eight {
  static constexpr int BYTES = WIDTH * sizeof(T), UNIT = BYTES % 16 ? BYTES & -BYTES : 16, EACH = UNIT / sizeof(T);
  using Piece = typename Unit<UNIT>::Type;
  union {
    Piece pieces[8 / EACH];
    unsigned words[2 * sizeof(T)];
  };

  INLINED void load(const T* vector, int first, bool may_end = PADDED != WIDTH) {
    UNROLLED(at, 8 / EACH)
      pieces[at] = !may_end || first + at * EACH < WIDTH ? __ldg((const Piece*)(vector + first) + at) : Piece{};
  }

  INLINED float operator[](int at) const {
    if constexpr (sizeof(T) == 4) return __uint_as_float(words[at]);
    else if constexpr (T::IS_BRAIN) return __uint_as_float(at % 2 ? words[at / 2] & 0xffff0000 : words[at / 2] << 16);
    else return from_half(words[at / 2] >> at % 2 * 16);
  }
};

template <typename T> INLINED void prefetch_vector(const T* vector) {
  _Pragma("unroll 4") for (int at = 0; at < WIDTH; at += 128 / sizeof(T)) prefetch_to_l2(vector + at);
}

// Combines the values of `lanes` lanes that are `apart` from each other.
enum Combine { SUM, LEAST, GREATEST };
template <typename T> INLINED T across(int lanes, T value, Combine how, int apart = 1) {
  UNROLLED(bit, 5) if (1 << bit < lanes) {
    const T other = __shfl_sync(EVERY_LANE, value, LANE ^ apart << bit);
    value = how == SUM ? value + other : (how == LEAST ? other < value : other > value) ? other : value;
  }
  return value;
}

INLINED float greatest_in_block(float* of_warps, float value) {
  of_warps[threadIdx.x / 32] = across(32, value, GREATEST);
  __syncthreads();
  UNROLLED(at, WARPS) value = fmaxf(value, of_warps[at]);
  __syncthreads();
  return value;
}

// A point becomes `scale` times itself, plus `shift`. That decides how many pairs are candidates, never what is right.
struct Frame {
  float4 shift[IS_ROUNDED && IS_DISTANCE ? PADDED / 4 : 1];
  float scale[4];  // of the rows and of the columns

  // A Winsorized mean, which lies between clusters and does not follow an outlier.
  static INLINED float centre_of(const float* nine) {
    float lows[] = {INFINITY, INFINITY}, highs[] = {-INFINITY, -INFINITY}, sum = 0;
    UNROLLED(at, 9) {
      lows[1] = fminf(lows[1], fmaxf(lows[0], nine[at])), lows[0] = fminf(lows[0], nine[at]);
      highs[1] = fmaxf(highs[1], fminf(highs[0], nine[at])), highs[0] = fmaxf(highs[0], nine[at]);
    }
    UNROLLED(at, 9) sum += fminf(fmaxf(nine[at], lows[1]), highs[1]) - lows[1];
    return is_finite(lows[1] + sum / 9) ? lows[1] + sum / 9 : 0;
  }

  // The centre is that of nine rows. Powers of two bring those and nine columns into float16's range.
  INLINED void choose(const X* x, int rows, const Y* y, int columns, float* of_warps) {
    float largest[2] = {}, found[2];
    for (int c = threadIdx.x; c < PADDED; c += 32 * WARPS) {
      float sample[2][9] = {};
      UNROLLED(at, 9) if (c < WIDTH) {
        sample[0][at] = widened(x[(long long)(rows / 18 * (2 * at + 1) + rows % 18 * at / 9) * WIDTH + c]);
        sample[1][at] = widened(y[(long long)(columns / 18 * (2 * at + 1) + columns % 18 * at / 9) * WIDTH + c]);
      }
      const float centre = IS_DISTANCE ? centre_of(sample[0]) : 0;
      UNROLLED(side, 2) UNROLLED(at, 9) if (is_finite(sample[side][at]))
        largest[side && !IS_DISTANCE] = fmaxf(largest[side && !IS_DISTANCE], fabsf(sample[side][at] - centre));
      if (IS_DISTANCE) ((float*)shift)[c] = -centre;
    }
    UNROLLED(side, IS_DISTANCE ? 1 : 2) {
      const float size = fminf(greatest_in_block(of_warps, largest[side]), 0x1p54f);
      found[side] = size ? 16 / __uint_as_float(__float_as_uint(fmaxf(size, 0x1p-46f)) & 0x7f800000) : 1;
    }
    for (int c = threadIdx.x; IS_DISTANCE && c < PADDED; c += 32 * WARPS) ((float*)shift)[c] *= found[0];
    if (threadIdx.x == 0) scale[0] = found[0], scale[1] = found[!IS_DISTANCE];
    __syncthreads();
  }

  INLINED void copy(const Frame& other) {
    for (int at = threadIdx.x; at < sizeof(Frame) / 16; at += 32 * WARPS)
      ((float4*)this)[at] = ((const float4*)&other)[at];
    __syncthreads();
  }

  INLINED float scale_of(int side) const { return IS_ROUNDED ? scale[side] : 1; }
};

// What a lane has seen of a vector, and after `join` what the vector is like.
struct Measure {
  float squares = 0, lost = 0;
  unsigned bits = 0;

  // The four words that the tensor cores take. A distance is that of the rounded points, so it needs their norms.
  template <typename T> INLINED uint4 convert(const Eight<T>& raw, int first, const Frame& frame, float scale) {
    uint4 halves;
    UNROLLED(at, IS_DISTANCE ? 0 : 2 * sizeof(T)) bits |= raw.words[at];
    UNROLLED(at, 4) {
      float two[] = {raw[2 * at], raw[2 * at + 1]};
      unsigned word = raw.words[at];
      if (IS_ROUNDED) {
        const float* shift = (const float*)(frame.shift + (IS_DISTANCE ? first / 4 : 0)) + 2 * at;
        UNROLLED(u, 2) two[u] = IS_DISTANCE ? fmaf(two[u], scale, shift[u]) : two[u] * scale;
        word = two_halves(two[0], two[1]);
        UNROLLED(u, 2) {
          const float rounded = from_half(word >> 16 * u);
          lost = fmaf(two[u] - rounded, two[u] - rounded, lost);
          two[u] = IS_DISTANCE ? rounded : two[u];
        }
      }
      UNROLLED(u, 2) squares = fmaf(two[u], two[u], squares);
      (&halves.x)[at] = word;
    }
    return halves;
  }

  template <typename T> INLINED void join() {
    squares = across(4, squares, SUM);
    if (IS_ROUNDED && IS_PACKED) lost = across(4, lost, SUM);
    if (!IS_DISTANCE) bits = across(4, bits & (sizeof(T) == 4 ? 0x7fffffff : 0x7fff7fff), GREATEST);
  }

  // The norm, and what covers the components that underflow. In a dot product a vector of zeros has no error.
  INLINED float reach() const {
    return IS_DISTANCE || bits ? fast_sqrt(squares) + (IS_ROUNDED ? 0x1p-7f : 0x1p-55f) : 0;
  }

  // How far rounding has moved the vector, as a share of its reach. Only a packed search has the time to measure it.
  INLINED float rounding() const {
    if (!IS_ROUNDED || !IS_PACKED) return IS_ROUNDED * 0x1p-11f;
    return (lost ? fast_sqrt(lost) / reach() : 0) + 0x1p-23f;
  }

  INLINED bool is_tame(float scale) const {
    return squares < (IS_ROUNDED ? 0x1p31f : 0x1p60f) && (IS_DISTANCE || squares / scale / scale < 0x1p60f);
  }
};

// Of a group of 8 columns, the greatest |a| |y|, the greatest rounding, and whether any is wild.
struct alignas(16) Extremes {
  float reach, rounding;
  unsigned is_wild;
};

// What a tile has besides its points: v = a (x . y) + b. A column that is wild, or past the end, has a b of NaN.
struct Facts {
  float2 a[COLUMNS / 2], b[COLUMNS / 2];
  Extremes groups[COLUMNS / 8];

  // Lane 4 g + t has measured column g of its `group`. factor(j, |y|^2) is a[j], or NaN.
  template <typename Factor>
  INLINED void describe(const Measure& column, int group, unsigned tile, int last, float scale, Factor factor) {
    const int at = 8 * group + LANE / 4, j = min(tile + at, last - 1u);
    float times = 1, reach = column.reach();
    if (HAS_FACTORS) {
      const float squares = column.squares / scale / scale, doubt = column.bits ? 0x1p-120f : 0;
      times = factor(j, fmaxf(squares * (1 - 2 * SUM_ERROR) - doubt, 0));
      // A dot product's error is at least 2 SUM_ERROR of its reach, so this covers the factor's own.
      const float doubt_of_factor = fabsf(factor(j, squares * (1 + 2 * SUM_ERROR) + doubt) - times);
      reach *= fabsf(times) + doubt_of_factor * (0.5f / SUM_ERROR + 1);
    }
    const bool is_tame = column.is_tame(scale) && is_finite(reach);
    ((float*)a)[at] = times;
    ((float*)b)[at] = !is_tame || j != tile + at ? NAN : IS_DISTANCE ? column.squares : 0;
    groups[group] = {
        across(8, is_tame ? reach : 0, GREATEST, 4),
        IS_PACKED ? across(8, is_tame ? column.rounding() : 0, GREATEST, 4) : 0,
        across(8, unsigned(!is_tame), GREATEST, 4)};
  }
};

// A step of a tile's columns, as `multiply` takes them.
struct Step {
  unsigned words[2 * CHUNKS][COLUMNS * 8];

  INLINED void store(uint4 halves, int group, int chunk) {
    UNROLLED(at, 4) words[2 * chunk + at / 2][64 * group + at % 2 * 32 + LANE] = (&halves.x)[at];
  }
};

struct Tile {
  Step steps[STEPS];
  Facts facts;
};

// The columns of one pass, where there are so many rows that it pays to prepare them once.
struct Packed {
  Frame frame;
  Tile tiles[1];
};
static_assert(sizeof(Frame) == FRAME_BYTES && sizeof(Tile) == TILE_BYTES);

// A block packs tile `number` of the columns from `first` to `last`.
template <typename Factor>
INLINED void pack(const X* x, int rows, const Y* y, int first, int last, int number, Packed& out, Factor factor) {
  Frame& frame = *(Frame*)tiles;
  if (IS_ROUNDED) frame.choose(x, rows, y + (long long)first * WIDTH, last - first, (float*)(&frame + 1));
  if (IS_ROUNDED && number == 0) out.frame.copy(frame);
  const unsigned tile = first + number * COLUMNS;
  Tile& into = (&out.tiles[0])[number];
  for (int group = threadIdx.x / 32; group < COLUMNS / 8; group += WARPS) {
    const Y* vector = y + (long long)min(tile + 8 * group + LANE / 4, last - 1u) * WIDTH;
    constexpr int AT_ONCE = PADDED < 384 ? PADDED / 32 : 12;
    Measure measure;
    for (int start = 0; start < PADDED / 32; start += AT_ONCE) {
      Eight<Y> raw[AT_ONCE];
      UNROLLED(at, AT_ONCE) raw[at].load(vector, 32 * (start + at) + LANE % 4 * 8, true);
      UNROLLED(at, AT_ONCE) if (const int chunk = start + at; chunk < PADDED / 32) {
        const uint4 halves = measure.convert(raw[at], 32 * chunk + LANE % 4 * 8, frame, frame.scale_of(1));
        into.steps[chunk / CHUNKS].store(halves, group, chunk % CHUNKS);
      }
    }
    measure.join<Y>();
    into.facts.describe(measure, group, tile, last, frame.scale_of(1), factor);
  }
}
