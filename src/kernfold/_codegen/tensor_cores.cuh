// Matrix products at float32 accuracy on the tensor cores of Ampere and later. `tensor_cores.py` writes the calls.
//
// A warp works on 32 rows and 32 columns at a time. Lane 4 g + t holds a fragment of them: rows g, g + 8, g + 16 and
// g + 24, and of each 16 columns those from 4 t to 4 t + 3. A short formula is computed right there. Otherwise, and
// where a pair needs care, the fragments become a tile in shared memory, of which each lane owns a row.

#ifdef __CUDA_ARCH__
#define MMA(shape_and_types) \
  asm("mma.sync.aligned." shape_and_types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
__device__ inline void mma_half(float* c, uint4 a, unsigned b0, unsigned b1) { MMA("m16n8k16.row.col.f32.f16.f16"); }
__device__ inline void mma_tf32(float* c, uint4 a, unsigned b0, unsigned b1) { MMA("m16n8k8.row.col.f32.tf32.tf32"); }
__device__ inline unsigned two_halves(float first, float second) {
  unsigned both;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(first), "f"(second));
  return both;
}
#endif

#define UNROLLED(name, count) _Pragma("unroll") for (int name = 0; name < (count); name++)
#define INLINED __device__ __forceinline__
#define LANE ((int)threadIdx.x % 32)

constexpr unsigned EVERY_LANE = 0xffffffff;
// A tile is 8 groups of 4 columns. With this many float4 between groups, no access meets another in a bank.
constexpr int GROUP = 34;
constexpr int LINE = 128;

INLINED float& part(float4& four, int at) { return (&four.x)[at]; }
struct Fragment {
  float4 at[4][2];
  INLINED void store(float4* tile) const {
    __syncwarp();
    UNROLLED(r, 4) UNROLLED(half, 2) tile[(4 * half + LANE % 4) * GROUP + 8 * r + LANE / 4] = at[r][half];
    __syncwarp();
  }
  INLINED void load(const float4* tile) {
    __syncwarp();
    UNROLLED(r, 4) UNROLLED(half, 2) at[r][half] = tile[(4 * half + LANE % 4) * GROUP + 8 * r + LANE / 4];
    __syncwarp();
  }
};

// Of the values that lanes hold for the rows of their fragments, the one that quarter `t` has for this lane's own row.
template <typename T> INLINED T of_own_row(int t, T a, T b, T c, T d) {
  T each[] = {a, b, c, d};
  UNROLLED(r, 4) each[r] = __shfl_sync(EVERY_LANE, each[r], LANE % 8 * 4 + t);
  return LANE < 8 ? each[0] : LANE < 16 ? each[1] : LANE < 24 ? each[2] : each[3];
}

// The block asks for memory that it will soon read.
template <int Bytes> INLINED void prefetch(const void* start) {
#ifdef __CUDA_ARCH__
  UNROLLED(turn, (Bytes / LINE + 32 * WARPS - 1) / (32 * WARPS)) {
    const unsigned at = (turn * 32 * WARPS + threadIdx.x) * LINE;
    if (at < Bytes) asm volatile("prefetch.global.L1 [%0];" : : "l"((const char*)start + at));
  }
#endif
}

INLINED bool is_finite(float a) { return fabsf(a) < INFINITY; }
// The 11 leading bits, which float16 and tf32 both hold.
INLINED float leading(float a) { return __uint_as_float((__float_as_uint(a) + 0x1000) & 0xffffe000); }

// 32 vectors of `Width` components, padded with zeros. Without `ForSums` the last member is left out.
template <int Width> struct Pack {
  static constexpr int STEPS = (Width + 15) / 16;
  // The squared norm, and the power of two that undoes the scaling of `halves`. NaN means: use `plain`.
  float2 facts[32];
  // Of 4 components, centred and scaled: the leading halves, and then what those leave.
  uint4 halves[STEPS][32][4];
  float4 plain[4 * STEPS][32];
  // Centred, and 0 if not finite: one component of 4 vectors.
  float4 centred[2 * STEPS][8][8];
};

template <int Width, bool ForSums> struct Packs {
  const float* start;
  INLINED const Pack<Width>& of(unsigned vector) const {
    constexpr int bytes = sizeof(Pack<Width>) - !ForSums * sizeof(Pack<Width>::centred);
    return *(const Pack<Width>*)((const char*)start + (long long)(vector / 32) * bytes);
  }
};

// A median of medians, which outliers and NaN do not move, and which keeps whole numbers whole.
template <int Count> INLINED float middle(const float* values, long long step) {
  if constexpr (Count == 1) return *values;
  else {
    float each[3];
    UNROLLED(at, 3) each[at] = middle<Count / 3>(values + at * (Count / 3) * step, step);
    return fmaxf(fminf(each[0], each[1]), fminf(fmaxf(each[0], each[1]), each[2]));
  }
}

// One thread for each vector. The last vector fills the last pack.
template <int Width, bool ForSums, bool IsDistance>
INLINED void pack(const float* vectors, const float* cloud, float* out, int length, int cloud_length) {
  constexpr int STEPS = Pack<Width>::STEPS;
  __shared__ float centre[Width];
  for (int c = threadIdx.x; c < Width; c += blockDim.x) {
    const float found = IsDistance ? middle<27>(cloud + c, (long long)(cloud_length / 27) * Width) : 0;
    centre[c] = is_finite(found) ? found : 0;
  }
  __syncthreads();
  const int at = blockIdx.x % ((length + blockDim.x - 1) / blockDim.x) * blockDim.x + threadIdx.x;
  if (at / 32 > (length - 1) / 32) return;
  const float* own = vectors + (long long)min(at, length - 1) * Width;
  double norm = 0;
  float largest = 0x1p-100f;
  for (int c = 0; c < Width; c++) {
    const float value = own[c] - centre[c];
    norm += (double)value * value;
    largest = fmaxf(largest, fabsf(value));
  }
  const bool is_tame = norm < 1e36;
  const float unit = __uint_as_float(__float_as_uint(largest) & 0x7f800000) * 0x1p-13f, scale = is_tame ? 1 / unit : 0;
  Pack<Width>& into = const_cast<Pack<Width>&>(Packs<Width, ForSums>{out}.of(at));
  // A distance wants a quarter of the dot product.
  into.facts[LANE] = {(float)norm, is_tame ? unit * (IsDistance ? 0.5f : 1) : NAN};
  for (int group = 0; group < 4 * STEPS; group++) {
    float4 plain;
    float high[4], low[4];
    UNROLLED(u, 4) {
      const int c = 4 * group + u;
      part(plain, u) = c < Width ? own[c] : 0;
      const float value = c < Width && is_tame ? own[c] - centre[c] : 0;
      high[u] = leading(value * scale);
      low[u] = value * scale - high[u];
      if (ForSums) part(into.centred[c / 8][LANE / 4][c % 8], LANE % 4) = value;
    }
    into.plain[group][LANE] = plain;
    into.halves[group / 4][LANE][group % 4] = {
        two_halves(high[0], high[1]), two_halves(high[2], high[3]), two_halves(low[0], low[1]), two_halves(low[2], low[3])};
  }
}

// Replaces each doubtful value in a lane's row of the tile by the plain sum, and returns a bit for each of them.
template <int Width, bool IsDistance>
__device__ __noinline__ unsigned mend(float4* tile, const Pack<Width>& rows, const Pack<Width>& columns) {
  unsigned mended = 0;
  _Pragma("unroll 1") for (int group = 0; group < 8; group++) {
    float4 held = tile[group * GROUP + LANE];
    unsigned bits = 0;
    UNROLLED(u, 4) {
      // Below a tenth of the squared norms, a distance has lost more than three bits to cancellation.
      const float least = IsDistance ? 0.1f * (rows.facts[LANE].x + columns.facts[4 * group + u].x) : -INFINITY;
      bits |= !(part(held, u) >= least) << u;
    }
    if (!bits) continue;
    float sums[4][2] = {};
    _Pragma("unroll 4") for (int at = 0; at < (Width + 3) / 4; at++) {
      float4 a = rows.plain[at][LANE];
      UNROLLED(u, 4) {
        float4 b = columns.plain[at][4 * group + u];
        UNROLLED(c, 4) {
          const float gap = part(a, c) - part(b, c);
          sums[u][c % 2] = IsDistance ? fmaf(gap, gap, sums[u][c % 2]) : fmaf(part(a, c), part(b, c), sums[u][c % 2]);
        }
      }
    }
    UNROLLED(u, 4) if (bits >> u & 1) part(held, u) = sums[u][0] + sums[u][1];
    tile[group * GROUP + LANE] = held;
    mended |= bits << 4 * group;
  }
  return mended;
}

// Dot products or squared distances, from three products of float16 halves. With `IsHeld` the rows stay in registers.
template <int Width, bool ForSums, bool IsDistance, bool RowsFirst, bool IsHeld> struct Product {
  static constexpr int STEPS = Pack<Width>::STEPS, AT_ONCE = IsHeld ? 2 : 4;
  // Tensor cores truncate their sums, so long ones are cut into runs.
  static constexpr int RUN = STEPS < 8 ? STEPS : 8;
  struct Rows { uint4 high[2], low[2]; };

  const Pack<Width>& rows;
  const Packs<Width, ForSums> columns;
  float4* const tile;
  Rows held[IsHeld ? STEPS : 1];
  float2 facts[4];
  Fragment values;
  bool is_sure;
  unsigned direct;  // the columns of this lane's row that were not left to the tensor cores

  INLINED Product(const float* row_packs, const float* column_packs, int row, float* tile)
      : rows(Packs<Width, ForSums>{row_packs}.of(row)), columns{column_packs}, tile((float4*)tile) {
    UNROLLED(r, 4) facts[r] = rows.facts[8 * r + LANE / 4];
    UNROLLED(step, IsHeld ? STEPS : 0) held[step] = load(step);
  }

  INLINED Rows load(int step) const {
    Rows found;
    UNROLLED(m, 2) {
      const uint4 top = rows.halves[step][16 * m + LANE / 4][LANE % 4];
      const uint4 bottom = rows.halves[step][16 * m + 8 + LANE / 4][LANE % 4];
      found.high[m] = {top.x, bottom.x, top.y, bottom.y};
      found.low[m] = {top.z, bottom.z, top.w, bottom.w};
    }
    return found;
  }

  // Adds a run of steps to `dots`, for AT_ONCE times 8 columns from the `first` such on.
  template <int Count> INLINED void run(float (*dots)[2][4], const Pack<Width>& pack, int first, int start) const {
    float small[AT_ONCE][2][4] = {}, large[AT_ONCE][2][4] = {};
    UNROLLED(step, Count) {
      const Rows a = IsHeld ? held[step] : load(start + step);
      UNROLLED(n, AT_ONCE) {
        const int column = (first + n) / 2 * 16 + LANE / 8 * 4 + n % 2 * 2 + LANE / 4 % 2;
        const uint4 b = pack.halves[start + step][column][LANE % 4];
        UNROLLED(m, 2) {
          if (RowsFirst) mma_half(small[n][m], a.low[m], b.x, b.y);
          mma_half(small[n][m], a.high[m], b.z, b.w);
          if (!RowsFirst) mma_half(small[n][m], a.low[m], b.x, b.y);
          mma_half(STEPS == 1 ? small[n][m] : large[n][m], a.high[m], b.x, b.y);
        }
      }
    }
    UNROLLED(n, AT_ONCE) UNROLLED(m, 2) UNROLLED(c, 4) {
      const float sum = STEPS == 1 ? small[n][m][c] : small[n][m][c] + large[n][m][c];
      dots[n][m][c] = STEPS == RUN ? sum : dots[n][m][c] + sum;
    }
  }

  INLINED void fill(int column, int soon) {
    const Pack<Width>& pack = columns.of(column);
    if (STEPS <= 16) prefetch<sizeof pack.facts + sizeof pack.halves>(&columns.of(soon));
    is_sure = true, direct = 0;
    UNROLLED(turn, 4 / AT_ONCE) {
      float dots[AT_ONCE][2][4] = {};
      _Pragma("unroll 1") for (int step = 0; step + RUN <= STEPS; step += RUN) run<RUN>(dots, pack, turn * AT_ONCE, step);
      if (STEPS % RUN) run<STEPS % RUN>(dots, pack, turn * AT_ONCE, STEPS / RUN * RUN);
      UNROLLED(half, AT_ONCE / 2) {
        const int place = turn * AT_ONCE / 2 + half, group = 4 * place + LANE % 4;
        float4 other[2];
        UNROLLED(u, 2) other[u] = ((const float4*)pack.facts)[2 * group + u];
        UNROLLED(r, 4) {
          UNROLLED(u, 4) {
            const float dot = dots[2 * half + u / 2][r / 2][r % 2 * 2 + u % 2] * part(other[u / 2], u % 2 * 2 + 1) * facts[r].y;
            const float value = IsDistance ? fmaf(-8, dot, facts[r].x + part(other[u / 2], u % 2 * 2)) : dot;
            // One instruction, which fails wherever the test in `mend` does.
            is_sure &= value >= dot;
            part(values.at[r][place], u) = value;
          }
        }
      }
    }
    is_sure = __all_sync(EVERY_LANE, is_sure);
  }

  INLINED void share(int column) {
    values.store(tile);
    if (!is_sure) direct = mend<Width, IsDistance>(tile, rows, columns.of(column));
  }
};

// Adds the doubtful pairs of a lane's row into its totals one by one, and takes them out of the tile.
template <int Width, bool IsDifference>
__device__ __noinline__ void add_plainly(
    float4* tile, const Pack<Width>& rows, const Pack<Width>& columns, unsigned near, float* totals) {
  _Pragma("unroll 1") for (int group = 0; group < 8; group++) {
    float4 weights = tile[group * GROUP + LANE];
    unsigned bits = 0;
    UNROLLED(u, 4) {
      const bool is_wild = !is_finite(part(weights, u)) || !is_finite(columns.facts[4 * group + u].y);
      bits |= ((is_wild || (near >> (4 * group + u) & 1)) && __float_as_uint(part(weights, u)) != 0x80000000) << u;
    }
    if (!bits) continue;
    _Pragma("unroll 2") for (int at = 0; at < (Width + 3) / 4; at++) {
      float4 a = IsDifference ? rows.plain[at][LANE] : float4{};
      float sums[4] = {};
      UNROLLED(u, 4) if (bits >> u & 1) {
        float4 b = columns.plain[at][4 * group + u];
        UNROLLED(c, 4) sums[c] = fmaf(part(weights, u), IsDifference ? part(a, c) - part(b, c) : part(b, c), sums[c]);
      }
      UNROLLED(c, 4) if (4 * at + c < Width) totals[(4 * at + c) * blockDim.x + LANE] += sums[c];
    }
    UNROLLED(u, 4) if (bits >> u & 1) part(weights, u) = 0;
    tile[group * GROUP + LANE] = weights;
  }
}

// Sums of the columns' vectors, or of the row's less those, times the tile's weights, from three tf32 products.
// Weights may be of any size, which float16 could not hold. One of -0 stands for a pair that is left out.
template <int Width, bool IsDifference> struct Weighted {
  static constexpr int BLOCKS = (Width + 7) / 8, IN_REGISTERS = BLOCKS <= 16 ? BLOCKS : 2;

  const Pack<Width>& rows;
  const Packs<Width, true> columns;
  float4* const tile;
  float* const totals;  // in scratch memory, from the warp's first row on
  float sums[BLOCKS][2][4] = {}, masses[4] = {};
  Fragment weights;

  INLINED Weighted(const float* row_packs, const float* column_packs, int row, float* tile, float* totals)
      : rows(Packs<Width, true>{row_packs}.of(IsDifference ? row : 0)), columns{column_packs}, tile((float4*)tile),
        totals(totals) {}

  INLINED float weigh(float* mass) {
    UNROLLED(r, 4) {
      mass[r] = part(weights.at[r][0], 0);
      UNROLLED(u, 7) mass[r] += part(weights.at[r][(u + 1) / 4], (u + 1) % 4);
    }
    return mass[0] + mass[1] + mass[2] + mass[3];
  }

  // The template has written `weights`, or else `count` columns of the tile.
  INLINED void add(int column, int soon, bool in_fragments, int count, unsigned near) {
    const Pack<Width>& pack = columns.of(column);
    if (BLOCKS <= 32) prefetch<sizeof pack.centred>(columns.of(soon).centred);
    if (!in_fragments) {
      for (int at = count; at < 32; at++) ((float*)&tile[at / 4 * GROUP + LANE])[at % 4] = -0.0f;
      weights.load(tile);
    }
    float mass[4];
    if (!__all_sync(EVERY_LANE, is_finite(weigh(mass) + pack.facts[LANE].y) && !near)) {
      weights.store(tile);
      add_plainly<Width, IsDifference>(tile, rows, pack, near, totals);
      weights.load(tile);
      weigh(mass);
    }
    UNROLLED(r, 4) masses[r] += mass[r];
    uint4 high[4][2], low[4][2];
    UNROLLED(step, 4) UNROLLED(m, 2) UNROLLED(at, 4) {
      const float weight = part(weights.at[2 * m + at % 2][step / 2], step % 2 * 2 + at / 2);
      (&high[step][m].x)[at] = __float_as_uint(leading(weight));
      (&low[step][m].x)[at] = __float_as_uint(weight - leading(weight));
    }
    _Pragma("unroll IN_REGISTERS") for (int n = 0; n < BLOCKS; n++) {
      unsigned b_high[8], b_low[8];
      UNROLLED(half, 2) {
        float4 b = pack.centred[n][4 * half + LANE % 4][LANE / 4];
        UNROLLED(u, 4) {
          b_high[4 * half + u] = __float_as_uint(leading(part(b, u)));
          b_low[4 * half + u] = __float_as_uint(part(b, u) - leading(part(b, u)));
        }
      }
      // The small terms go first, and each tile is summed apart, since tensor cores truncate their sums.
      float fresh[2][4] = {};
      UNROLLED(step, 4) UNROLLED(m, 2) {
        mma_tf32(fresh[m], low[step][m], b_high[2 * step], b_high[2 * step + 1]);
        mma_tf32(fresh[m], high[step][m], b_low[2 * step], b_low[2 * step + 1]);
      }
      UNROLLED(step, 4) UNROLLED(m, 2) mma_tf32(fresh[m], high[step][m], b_high[2 * step], b_high[2 * step + 1]);
      UNROLLED(m, 2) UNROLLED(c, 4) sums[n][m][c] += fresh[m][c];
    }
  }

  INLINED void finish() {
    UNROLLED(r, 4) UNROLLED(bit, 2) masses[r] += __shfl_sync(EVERY_LANE, masses[r], LANE ^ 1 << bit);
    __syncwarp();
    _Pragma("unroll IN_REGISTERS") for (int n = 0; n < BLOCKS; n++) UNROLLED(r, 4) UNROLLED(u, 2) {
      const int row = 8 * r + LANE / 4, c = 8 * n + LANE % 4 * 2 + u;
      const float sum = sums[n][r / 2][r % 2 * 2 + u];
      const float own = IsDifference ? ((const float*)&rows.centred[n][row / 4][c % 8])[row % 4] : 0;
      if (c < Width) totals[c * blockDim.x + row] += IsDifference ? fmaf(masses[r], own, -sum) : sum;
    }
  }
};
