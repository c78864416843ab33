// Exact top-k of wide points by filter and refine. One 16-bit matmul, with a bound on its error, rules out nearly every
// pair, and the others are computed as the formula is written.
//
//   v[i, j] = a[j] (x[i] . y[j]) + b[j]      -2 and |y[j]|^2 for a distance, 1 / |y[j]| and 0 for a cosine
//   a pair is a candidate unless v[i, j] - error > (the k-th least v[i, :] so far) + error
//
// Both arrays are read where they lie. Points of one 16-bit type are multiplied as they are. Others are centred, scaled
// and rounded to float16 on their way. A vector that is not finite, or is out of range, is wild: all its pairs are
// candidates. `search.py` writes the constants in capitals, and the functions of the formula.
//
// A block takes 16 rows for each warp, and a split of the columns. Lane 4 g + t has two rows, and of each 8 columns
// 2 t and 2 t + 1. It keeps its own candidates, and the four lanes of a row meet only for the threshold and at the end.

namespace search {

constexpr int K_OF_A_LANE = (K + 3) / 4, ROWS = 16 * WARPS;
// A chunk is 32 components, of which a lane loads 8. A step is what is multiplied between two barriers.
constexpr int STEPS = (WIDTH + 32 * CHUNKS - 1) / (32 * CHUNKS), PADDED = 32 * CHUNKS * STEPS;
constexpr bool HOLDS_ROWS = PADDED <= 128;
// The columns that a lane loads for each tile, and the words of 32 bits that mark its candidates there.
constexpr int LOADED = COLUMNS / (8 * WARPS), MASKS = COLUMNS / 128;
constexpr int MAX_RECORDS = K == 1 ? 16 : 48 + 6 * K_OF_A_LANE;
constexpr float LARGEST = 0x1.fffffep127f;
// The relative error of a float32 sum of WIDTH terms, and of a few more operations.
constexpr float SUM_ERROR = (WIDTH + 32) * 0x1p-24f;

#ifdef __CUDA_ARCH__
INLINED float from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
// A GPU's NaN has no sign, so it does not count as negative.
INLINED unsigned with_sign_of(float value, unsigned signs) { return __funnelshift_l(__float_as_uint(value), signs, 1); }
// This keeps the compiler from moving the making of wgmma's operands past its fence.
#define SETTLED(kind, value) asm volatile("" : kind(value) : : "memory")
INLINED void mma_brain(float* c, uint4 a, unsigned b0, unsigned b1) { MMA("m16n8k16.row.col.f32.bf16.bf16"); }
#endif

// `multiply` adds 16 rows times 128 columns to `sums`, over 16 components. Tensor cores truncate their sums.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// Hopper's keep two more bits, and add 16 products at once.
constexpr float MATMUL_ERROR = SUM_ERROR;
#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_16(at) SUMS_4(at), SUMS_4(at + 4), SUMS_4(at + 8), SUMS_4(at + 12)
#define TEN(n) "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "
#define WGMMA_128(type) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" \
               TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;" \
               : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48) \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(descriptor))
INLINED void multiply(float* sums, uint4 a, const unsigned* b) {
  // No swizzle. Blocks of 8 columns and 16 bytes are 128 bytes apart along the components, and 256 across.
  const unsigned long long descriptor = 16ull << 32 | 8u << 16 | shared_address(b) >> 4;
  if (IS_BRAIN) WGMMA_128("bf16");
  else WGMMA_128("f16");
}
INLINED void commit() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }
INLINED void await(float* sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : : : "memory");
  UNROLLED(at, COLUMNS / 2) SETTLED("+f", sums[at]);
}
#else
constexpr float MATMUL_ERROR = 2 * SUM_ERROR;
INLINED void multiply(float* sums, uint4 a, const unsigned* b) {
  UNROLLED(n, 16) (IS_BRAIN ? mma_brain : mma_half)(sums + 4 * n, a, b[64 * n + LANE], b[64 * n + 32 + LANE]);
}
INLINED void commit() {}
INLINED void await(float*) {}
#endif

// The error of a dot product, as a share of the product of the norms.
constexpr float DOT_ERROR = 1.02f * (MATMUL_ERROR + SUM_ERROR + IS_ROUNDED * 0x1p-10f);

// ---- Reading points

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
  _Pragma("unroll 4") for (int at = 0; at < WIDTH; at += 128 / sizeof(T)) prefetch(vector + at);
}

enum Combine { SUM, LEAST, GREATEST };
template <typename T> INLINED T across(int lanes, T value, Combine how) {
  UNROLLED(bit, 5) if (1 << bit < lanes) {
    const T other = __shfl_sync(EVERY_LANE, value, LANE ^ 1 << bit);
    value = how == SUM ? value + other : (how == LEAST ? other < value : other > value) ? other : value;
  }
  return value;
}

// What a lane has seen of a vector.
struct Measure {
  float squares = 0;
  unsigned bits = 0;

  template <typename T> INLINED void join() {
    squares = across(4, squares, SUM);
    if (!IS_DISTANCE) bits = across(4, bits & (sizeof(T) == 4 ? 0x7fffffff : 0x7fff7fff), GREATEST);
  }
  // The norm, and for a dot product what covers the components that underflow.
  INLINED float reach() const {
    return IS_DISTANCE ? fast_sqrt(squares) : bits ? fast_sqrt(squares) + (IS_ROUNDED ? 0x1p-7f : 0x1p-55f) : 0;
  }
  INLINED bool is_tame(float unit) const {
    return squares < (IS_ROUNDED ? 0x1p31f : 0x1p60f) && (IS_DISTANCE || squares * unit * unit < 0x1p60f);
  }
};

// The four words that the tensor cores take. A distance is that of the rounded points, so it needs their norms.
template <typename T> INLINED uint4 converted(const Eight<T>& raw, const float* shift, float scale, Measure& measure) {
  uint4 halves;
  UNROLLED(at, IS_DISTANCE ? 0 : 2 * sizeof(T)) measure.bits |= raw.words[at];
  UNROLLED(at, 4) {
    float two[] = {raw[2 * at], raw[2 * at + 1]};
    unsigned word = raw.words[at];
    if (IS_ROUNDED) {
      UNROLLED(u, 2) two[u] = IS_DISTANCE ? fmaf(two[u], scale, shift[2 * at + u]) : two[u] * scale;
      word = two_halves(two[0], two[1]);
      UNROLLED(u, 2 * IS_DISTANCE) two[u] = from_half(word >> 16 * u);
    }
    UNROLLED(u, 2) measure.squares = fmaf(two[u], two[u], measure.squares);
    (&halves.x)[at] = word;
  }
  return halves;
}

struct Shared {
  // Two steps of columns, as `multiply` takes them.
  unsigned columns[2][2 * CHUNKS][COLUMNS * 8];
  // For two tiles: a and b, and for each warp the greatest |a| |y| and whether any column is wild.
  float2 a[2][COLUMNS / 2], b[2][COLUMNS / 2], extremes[2][8];
  float4 shift[IS_ROUNDED && IS_DISTANCE ? PADDED / 4 : 1];
  float of_rows[ROWS][ROW_VALUES], of_warps[8];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

INLINED float greatest_in_block(Shared& shared, float value) {
  shared.of_warps[threadIdx.x / 32] = across(32, value, GREATEST);
  __syncthreads();
  UNROLLED(at, WARPS) value = fmaxf(value, shared.of_warps[at]);
  __syncthreads();
  return value;
}

// Powers of two that bring a sample of the block's rows and of the columns into float16's range. It also sets the
// centre, a median of medians of those rows. All of these decide how many pairs are candidates, never what is right.
template <typename RowAt> INLINED float2 scales(Shared& shared, const X* x, RowAt row_at, int rows, const Y* y, int columns) {
  const auto median = [](const float* of) { return fmaxf(fminf(of[0], of[1]), fminf(fmaxf(of[0], of[1]), of[2])); };
  float* const shift = (float*)shared.shift;
  float largest[2] = {};
  for (int c = threadIdx.x; c < PADDED; c += 32 * WARPS) {
    float sample[2][9] = {};
    UNROLLED(at, 9) if (c < WIDTH) {
      sample[0][at] = widened(x[(long long)row_at(rows * (2 * at + 1) / 18) * WIDTH + c]);
      sample[1][at] = widened(y[(long long)int(columns * (2 * at + 1ll) / 18) * WIDTH + c]);
    }
    const float thirds[] = {median(sample[0]), median(sample[0] + 3), median(sample[0] + 6)};
    const float centre = IS_DISTANCE && is_finite(median(thirds)) ? median(thirds) : 0;
    UNROLLED(side, 2) UNROLLED(at, 9) if (is_finite(sample[side][at]))
      largest[side && !IS_DISTANCE] = fmaxf(largest[side && !IS_DISTANCE], fabsf(sample[side][at] - centre));
    if (IS_DISTANCE) shift[c] = -centre;
  }
  float scale[2];
  UNROLLED(side, IS_DISTANCE ? 1 : 2) {
    const float size = fminf(greatest_in_block(shared, largest[side]), 0x1p54f);
    scale[side] = size ? 16 / __uint_as_float(__float_as_uint(fmaxf(size, 0x1p-46f)) & 0x7f800000) : 1;
  }
  for (int c = threadIdx.x; IS_DISTANCE && c < PADDED; c += 32 * WARPS) shift[c] *= scale[0];
  return {scale[0], scale[!IS_DISTANCE]};
}

// ---- Exact results

// A term and its column, as one number in the order of the selection. Its last bit marks -0.
using Entry = unsigned long long;
constexpr Entry MISSING = ~0ull;

INLINED Entry entry(float term, int j) {
  const unsigned bits = __float_as_uint(term + 0.0f);
  const unsigned rank = term != term ? (NAN_WINS ? 0 : ~0u) : bits >> 31 ? ~bits : bits | 1u << 31;
  return term == INFINITY ? MISSING : (Entry)rank << 32 | unsigned(j) << 1 | (__float_as_uint(term) == 1u << 31);
}

template <typename Store> INLINED void store_entry(Store store, int i, int slot, Entry found) {
  const unsigned rank = found >> 32;
  const float term = found & 1 ? -0.0f : __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank);
  store(i, slot, found == MISSING ? INFINITY : term, found == MISSING ? -1 : int(unsigned(found) >> 1));
}

template <int Length, typename T> INLINED void insert(T* ascending, T value) {
  if constexpr (Length <= 4 && sizeof(T) == 4) {
    value = fminf(value, INFINITY);
    UNROLLED(at, Length) {
      const T held = ascending[at];
      ascending[at] = fminf(held, value), value = fmaxf(held, value);
    }
  } else if (value < ascending[Length - 1]) {
    int at = Length - 1;
    _Pragma("unroll 1") for (; at && value < ascending[at - 1]; at--) ascending[at] = ascending[at - 1];
    ascending[at] = value;
  }
}

// A warp merges the ascending lists that the splits have left for one row.
template <typename Store> INLINED void merge(const Entry* lists, int splits, int i, Store store) {
  Entry heads[MAX_SPLITS / 32];
  int taken[MAX_SPLITS / 32];
  UNROLLED(at, MAX_SPLITS / 32) heads[at] = 32 * at + LANE < splits ? lists[(32 * at + LANE) * K] : MISSING, taken[at] = 0;
  _Pragma("unroll 1") for (int slot = 0; slot < K; slot++) {
    Entry own = heads[0];
    UNROLLED(at, MAX_SPLITS / 32) if (32 * at < splits) own = heads[at] < own ? heads[at] : own;
    const Entry least = across(32, own, LEAST);
    if (LANE == 0) store_entry(store, i, slot, least);
    UNROLLED(at, MAX_SPLITS / 32) if (32 * at < splits && heads[at] == least && least != MISSING && slot + 1 < K)
      heads[at] = lists[(32 * at + LANE) * K + ++taken[at]];
  }
}

// ---- The filter

// A key is what the filter ranks by: the distance, or a[j] (x[i] . y[j]), scaled, and signed so that less is better.
struct Units {
  float sign, of_key, floor;
};

// What a lane knows of one of its rows.
struct Row {
  float reach, squares;  // `reach` is NaN if the row is wild
  // The least bounds that the lane has seen. Those of all four lanes together are K or more.
  float least[K_OF_A_LANE];
  float kth = INFINITY;
  // A pair with a key above `beyond` is not among the results. For a distance, neither is one with v above `cut`.
  float beyond = INFINITY, cut;

  // How far a squared distance as written and the matmul's can be apart, if either is this key.
  INLINED float error(float key, const Units& units) const {
    const float squared = fmaxf(key * units.sign, 0), other = 1.1f * (reach + fast_sqrt(squared));
    const float sums = 2 * MATMUL_ERROR * reach * other + SUM_ERROR * ((squares + other * other) / 4 + squared);
    // Rounding moves each point, and so their distance, by a share of its norm.
    const float moved = IS_ROUNDED ? 0x1p-11f * (reach + other) + 0x1p-17f : 0;
    return 1.02f * (sums + moved * (2 * fast_sqrt(squared + sums) + moved)) + units.floor;
  }

  // `bound` rounds, so keys that differ may tie. The threshold moves out until it is strictly worse.
  template <typename Bound> INLINED void tighten(float found, const Units& units, Bound bound) {
    kth = found;
    const float key = IS_DISTANCE ? found + units.sign * squares : found;
    const float high = IS_DISTANCE ? key + error(key, units) : key, worst = bound(high);
    float margin = fmaf(fabsf(high), 0x1p-21f, 0x1p-100f);
    _Pragma("unroll 1") while (margin < INFINITY && !(bound(high + margin) > worst)) margin *= 16;
    beyond = fminf(beyond, high + margin);
    if (IS_DISTANCE) cut = beyond + error(beyond, units) - units.sign * squares;
  }
};

// Some of a lane's candidates in one row: bit 31 - u marks column `first` + 8 (u / 2) + u % 2.
struct Record {
  float low;  // no key of theirs is less
  int first;  // its last bit says which row
  unsigned mask;
};

// A limit that is infinite would let in the pairs that are left out, whose v is infinite too.
INLINED float finite_cut(float cut, float reach) { return reach != reach ? NAN : cut < LARGEST ? cut : LARGEST; }

// describe(values, i) fills in the row's values, and gives the sign of its terms' slope, or NaN if the row is wild.
// bound(values, key) is the term at a key. factor(j, |y|^2) is a[j], or NaN. keep(i, j) and term(i, j) are as written.
// With several splits, `lists` takes the block's results in place of store(i, slot, term, j).
template <typename Describe, typename Bound, typename Factor, typename Keep, typename Term, typename Store>
INLINED void filter_and_refine(
    const X* x, const Y* y, const int* order, int rows, int columns, int top, int first, int last, Entry* lists, int splits,
    Describe describe, Bound bound, Factor factor, Keep keep, Term term, Store store) {
  Shared& shared = *(Shared*)tiles;
  const int warp = threadIdx.x / 32, g = LANE / 4, t = LANE % 4;
  // Few rows are spread over all the warps.
  const auto place = [&](int r) { return (8 * r + g) * WARPS + warp; };
  const auto is_real = [&](int r) { return place(r) < rows - top; };
  const auto row_at = [&](int place) {
    const int at = top + min(place, rows - 1 - top);
    return IS_ORDERED ? __ldg(order + at) : at;
  };
  const int own_rows[] = {row_at(place(0)), row_at(place(1))};
  const auto row_of = [&](int r) { return r ? own_rows[1] : own_rows[0]; };
  const auto shift_at = [&](int c) { return (const float*)(shared.shift + (IS_ROUNDED && IS_DISTANCE ? c / 4 : 0)); };

  // The columns go through registers into shared memory, a step ahead of their products.
  Eight<Y> incoming[LOADED][CHUNKS];
  Measure measures[LOADED];
  unsigned staged_tile = first;
  int staged_step = 0, turn = 0, tile_turn = 0;
  const auto load_columns = [&] {
    UNROLLED(n, LOADED) {
      const Y* vector = y + (long long)min(staged_tile + 8 * (LOADED * warp + n) + g, columns - 1u) * WIDTH;
      UNROLLED(chunk, CHUNKS) incoming[n][chunk].load(vector, 32 * (CHUNKS * staged_step + chunk) + 8 * t);
    }
  };
  Eight<X> own[HOLDS_ROWS ? STEPS : 1][CHUNKS][2];
  const auto load_rows = [&](int step) {
    UNROLLED(r, 2) UNROLLED(chunk, CHUNKS)
      own[HOLDS_ROWS ? step : 0][chunk][r].load(x + (long long)row_of(r) * WIDTH, 32 * (CHUNKS * step + chunk) + 8 * t);
  };
  UNROLLED(step, HOLDS_ROWS ? STEPS : 1) load_rows(step);
  load_columns();

  const float2 scale = IS_ROUNDED ? scales(shared, x, row_at, min(rows - top, ROWS), y, columns) : float2{1, 1};
  const float row_unit = 1 / scale.x, column_unit = 1 / scale.y;
  float slope = 0;
  if (threadIdx.x < ROWS) slope = describe(shared.of_rows[threadIdx.x], row_at(threadIdx.x));
  const Units units = {
      greatest_in_block(shared, slope < 0) ? -1.0f : 1.0f, row_unit * column_unit,
      (HAS_FACTORS ? 0x1p-46f : 0x1p-110f) * fmaxf(scale.x * scale.y, 1)};
  const auto bound_in = [&](int row, float key) {
    const float unscaled = key * units.sign * units.of_key;
    return bound(shared.of_rows[row], IS_DISTANCE && unscaled < 0 ? 0 : unscaled);
  };
  if (threadIdx.x < ROWS) {
    const float ends[] = {bound_in(threadIdx.x, -LARGEST), bound_in(threadIdx.x, LARGEST)};
    shared.of_rows[threadIdx.x][0] = slope * units.sign >= 0 && ends[0] <= ends[1];
  }
  __syncthreads();

  uint4 held[HOLDS_ROWS ? STEPS : 1][CHUNKS][2];
  Row state[2];
  UNROLLED(r, 2) {
    Measure measure;
    if constexpr (HOLDS_ROWS) {
      UNROLLED(step, STEPS) UNROLLED(chunk, CHUNKS) held[step][chunk][r] =
          converted(own[step][chunk][r], shift_at(32 * (CHUNKS * step + chunk) + 8 * t), scale.x, measure);
    } else {
      _Pragma("unroll 8") for (int c = 8 * t; c < PADDED; c += 32) {
        Eight<X> raw;
        raw.load(x + (long long)row_of(r) * WIDTH, c);
        converted(raw, shift_at(c), scale.x, measure);
      }
    }
    measure.join<X>();
    state[r].reach = shared.of_rows[place(r)][0] && measure.is_tame(row_unit) ? measure.reach() : NAN;
    state[r].squares = measure.squares, state[r].cut = INFINITY;
    UNROLLED(at, K_OF_A_LANE) state[r].least[at] = INFINITY;
  }

  // Once a tile's last step is staged. Its branches must not lie between a product and its wait.
  const auto describe_columns = [&] {
    if (staged_step) return;
    Measure mine;
    UNROLLED(n, LOADED) {
      measures[n].join<Y>();
      if (t % LOADED == n) mine = measures[n];
      measures[n] = {};
    }
    const int at = 8 * (LOADED * warp + t % LOADED) + g;
    const unsigned j = staged_tile - COLUMNS + at;
    const bool exists = j < last;
    float a = 1, reach = mine.reach();
    if (HAS_FACTORS) {
      const float squares = mine.squares * column_unit * column_unit, doubt = mine.bits ? 0x1p-120f : 0;
      a = factor(exists ? j : first, fmaxf(squares * (1 - 2 * SUM_ERROR) - doubt, 0));
      const float other = factor(exists ? j : first, squares * (1 + 2 * SUM_ERROR) + doubt);
      reach *= fabsf(a) + fabsf(other - a) * (1 / DOT_ERROR + 1);
    }
    const bool is_tame = mine.is_tame(column_unit) && is_finite(reach);
    ((float*)shared.a[tile_turn])[at] = is_tame ? a * units.sign : 0;
    ((float*)shared.b[tile_turn])[at] = !exists ? INFINITY : !is_tame ? NAN : IS_DISTANCE ? mine.squares * units.sign : 0;
    const float greatest = IS_DISTANCE ? 0 : across(32, is_tame ? reach : 0, GREATEST);
    shared.extremes[tile_turn][warp] = {greatest, float(!__all_sync(EVERY_LANE, is_tame))};
    tile_turn ^= 1;
  };
  const auto stage = [&] {
    UNROLLED(chunk, CHUNKS) UNROLLED(n, LOADED) {
      const float* shift = shift_at(32 * (CHUNKS * staged_step + chunk) + 8 * t);
      const uint4 halves = converted(incoming[n][chunk], shift, scale.y, measures[n]);
      UNROLLED(at, 4) shared.columns[turn][2 * chunk + at / 2][64 * (LOADED * warp + n) + at % 2 * 32 + LANE] = (&halves.x)[at];
    }
    publish_copies();
    if (++staged_step == STEPS) staged_step = 0, staged_tile += COLUMNS;
    load_columns();
  };
  stage();
  describe_columns();

  Record records[MAX_RECORDS];
  Entry best[2][K];
  int count = 0;
  bool has_refined = false;
  _Pragma("unroll 1") for (int at = 0; at < 2 * K; at++) best[at / K][at % K] = MISSING;

  for (int tile = first, parity = 0;; tile += COLUMNS, parity ^= 1) {
    constexpr int UNROLL = HOLDS_ROWS ? STEPS : 1;
    float v[COLUMNS / 2] = {};
    _Pragma("unroll UNROLL") for (int step = 0; step < STEPS; step++) {
      uint4 a[2 * CHUNKS];
      UNROLLED(chunk, CHUNKS) {
        uint4 two[2];
        Measure unused;
        const float* shift = shift_at(32 * (CHUNKS * step + chunk) + 8 * t);
        UNROLLED(r, 2) two[r] = HOLDS_ROWS ? held[step][chunk][r] : converted(own[0][chunk][r], shift, scale.x, unused);
        a[2 * chunk] = {two[0].x, two[1].x, two[0].y, two[1].y};
        a[2 * chunk + 1] = {two[0].z, two[1].z, two[0].w, two[1].w};
      }
      UNROLLED(at, 8 * CHUNKS) SETTLED("+r", (&a[0].x)[at]);
      UNROLLED(at, COLUMNS / 2) SETTLED("+f", v[at]);
      if (!HOLDS_ROWS) load_rows(step + 1 < STEPS ? step + 1 : 0);
      __syncthreads();
      start_products();
      UNROLLED(at, 2 * CHUNKS) UNROLLED(half, MASKS)
        multiply(v + 64 * half, a[at], shared.columns[turn][at] + 1024 * half);
      commit();
      turn ^= 1;
      stage();
      await(v);
      describe_columns();
    }

    float2 extremes = {};
    UNROLLED(at, WARPS) extremes = {fmaxf(extremes.x, shared.extremes[parity][at].x), extremes.y + shared.extremes[parity][at].y};
    UNROLLED(n, COLUMNS / 8) {
      const float2 b = shared.b[parity][4 * n + t];
      const float2 a = HAS_FACTORS ? shared.a[parity][4 * n + t] : float2{};
      UNROLLED(at, 4) {
        const float times = HAS_FACTORS ? (&a.x)[at % 2] : (IS_DISTANCE ? -2 : 1) * units.sign;
        v[4 * n + at] = fmaf(v[4 * n + at], times, (&b.x)[at % 2]);
      }
    }
    UNROLLED(r, 2) {
      Row& row = state[r];
      const auto value = [&](int u) -> float& { return v[u / 2 * 4 + 2 * r + u % 2]; };
      const float error = IS_DISTANCE || !row.reach ? 0 : fmaf(DOT_ERROR * row.reach, extremes.x, units.floor);
      const auto cut = [&] { return finite_cut(IS_DISTANCE ? row.cut : row.beyond + error, row.reach); };
      float eighths[4 * MASKS], lows[MASKS];
      const auto find_least = [&] {
        UNROLLED(u, 32 * MASKS) eighths[u / 8] = u % 8 ? fminf(eighths[u / 8], value(u)) : value(u);
        UNROLLED(at, 4 * MASKS) lows[at / 4] = at % 4 ? fminf(lows[at / 4], eighths[at]) : eighths[at];
      };
      find_least();
      if (__all_sync(EVERY_LANE, !is_real(r) || (fminf(lows[0], lows[MASKS - 1]) > cut() && !extremes.y))) continue;
      if (HAS_CONDITION) {
        UNROLLED(u, 32 * MASKS)
          if (!keep(row_of(r), min(unsigned(tile) + u / 2 * 8 + 2 * t + u % 2, columns - 1u))) value(u) = INFINITY;
        find_least();
      }
      UNROLLED(at, 4 * MASKS) insert<K_OF_A_LANE>(row.least, eighths[at] + error);
      const float kth = K == 1 ? across(4, row.least[0], LEAST) : across(4, row.least[K_OF_A_LANE - 1], GREATEST);
      if (kth < row.kth) row.tighten(kth, units, [&](float key) { return bound_in(place(r), key); });
      const float limit = cut();
      UNROLLED(half, MASKS) if (is_real(r) && (!(lows[half] > limit) || extremes.y)) {
        unsigned signs = 0;
        UNROLLED(u, 32) signs = with_sign_of(limit - value(32 * half + u), signs);
        const float key = IS_DISTANCE ? lows[half] + units.sign * row.squares : lows[half];
        const float low = key - (IS_DISTANCE ? row.error(key, units) : error);
        if (~signs) records[count++] = {extremes.y || low != low ? -INFINITY : low, tile + 128 * half + 2 * t + r, ~signs};
      }
    }

    const bool is_last = last - tile <= COLUMNS;
    if (!is_last && __all_sync(EVERY_LANE, count <= MAX_RECORDS - 2 * MASKS)) continue;
    int kept = 0, candidates[2] = {};
    _Pragma("unroll 1") for (int at = 0; at < count; at++) {
      const Record record = records[at];
      if (record.low > (record.first % 2 ? state[1].beyond : state[0].beyond)) continue;
      records[kept++] = record;
      UNROLLED(r, 2) candidates[r] += record.first % 2 != r ? 0 : record.low == -INFINITY ? 2 : __popc(record.mask);
    }
    count = kept;
    if (!is_last && __all_sync(EVERY_LANE, count <= MAX_RECORDS / 2)) continue;

    // A row's only candidate is its result, so if the term is not asked for it need not be computed.
    unsigned is_decided = 0;
    if (K == 1 && !NEEDS_TERMS && is_last && !has_refined && splits == 1)
      UNROLLED(r, 2) is_decided |= (across(4, candidates[r], SUM) == 1 && state[r].beyond < INFINITY) << r;
    Record record = {};
    for (int at = 0;;) {
      while (!record.mask && at < count) {
        record = records[at++];
        const int r = record.first % 2;
        if (has_refined && record.low > -INFINITY && entry(bound_in(place(r), record.low), record.first - r) > best[r][K - 1])
          record.mask = 0;
      }
      if (__all_sync(EVERY_LANE, !record.mask)) break;
      if (!record.mask) continue;
      const int r = record.first % 2, u = 32 - __ffs(record.mask);
      const unsigned j = unsigned(record.first - r) + u / 2 * 8 + u % 2;
      record.mask &= record.mask - 1;
      if (j < last) insert<K>(best[r], entry(is_decided >> r & 1 ? 0 : term(row_of(r), j), j));
    }
    count = 0, has_refined = true;
    if (is_last) break;
  }

  UNROLLED(r, 2) {
    int taken = 0;
    _Pragma("unroll 1") for (int slot = 0; slot < K; slot++) {
      const Entry head = best[r][taken], least = across(4, head, LEAST);
      taken += head == least;
      if (t || !is_real(r)) continue;
      if (splits == 1) store_entry(store, row_of(r), slot, least);
      else lists[(long long)row_of(r) * splits * K + slot] = least;
    }
  }
}

}  // namespace search
