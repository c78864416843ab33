// Error-compensated matmuls (3xFP16 and 3xTF32), at float32 accuracy on the tensor cores of Ampere and later.
//
//   a = a_high + a_low,   a . b ~ a_low . b_high + a_high . b_low + a_high . b_high,   with 11 bits in each part
//   |x - y|^2 = |x - q|^2 + |y - p|^2 - |p - q|^2 - 2 (x - p) . (y - q),   around anchors p of x and q of y
//
// A vector is centred on its home, which is the nearest of the anchors that `anchors.cuh` has found. With several
// anchors, each vector has a table of its squared distances to them. Of x and y, the one with the earlier home has
// |p - q|^2 taken off in its table, which treats rows and columns alike and keeps whole numbers whole.
//
// Dot products and distances take 3xFP16, and the sums of w[i, j] y[j] over j take 3xTF32. A pair whose result has
// cancelled, or is not finite, is computed again in plain float32. `tensor_cores.py` writes the calls.
//
// A warp works on 32 rows and 32 columns at a time. Lane 4 g + t holds a fragment of them: rows g, g + 8, g + 16 and
// g + 24, and of each 16 columns those from 4 t to 4 t + 3. A short formula is computed right there. Otherwise, and
// where a pair needs care, the fragments become a tile in shared memory, of which each lane owns a row.

#define UNROLLED(name, count) _Pragma("unroll") for (int name = 0; name < (count); name++)
#define INLINED __device__ __forceinline__
#define LANE ((int)(threadIdx.x % 32))

#ifdef __CUDA_ARCH__
extern __shared__ __align__(128) float tiles[];

#define MMA(shape_and_types) \
  asm("mma.sync.aligned." shape_and_types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
INLINED void mma_half(float* c, uint4 a, unsigned b0, unsigned b1) { MMA("m16n8k16.row.col.f32.f16.f16"); }
INLINED void mma_tf32(float* c, uint4 a, unsigned b0, unsigned b1) { MMA("m16n8k8.row.col.f32.tf32.tf32"); }

INLINED unsigned two_halves(float first, float second) {
  unsigned both;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(first), "f"(second));
  return both;
}

INLINED unsigned shared_address(const void* at) { return __cvta_generic_to_shared(at); }
INLINED void start_copy(uint4* to, const uint4* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(shared_address(to)), "l"(from) : "memory");
}
INLINED void await_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }
INLINED void prefetch(const void* at) { asm volatile("prefetch.global.L1 [%0];" : : "l"(at)); }
#endif

// `multiply` adds 16 rows times `N` columns to `sums`, over 16 float16 components or 8 of tf32. The columns are in
// shared memory, in groups of 8 that are `Apart`.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define FOUR(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define WGMMA(text, ...) \
  asm volatile("wgmma.mma_async.sync.aligned." text \
               : __VA_ARGS__ : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(descriptor), "n"(int(Adds)))
#define FOR_16 " {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, %13, 1, 1"
#define FOR_32 \
  " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, %21, 1, 1"
#define FOR_64 \
  " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, " \
  "%24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, %37, 1, 1"
#define SIXTEEN(at) FOUR(at), FOUR(at + 4), FOUR(at + 8), FOUR(at + 12)
template <bool Adds, bool IsHalf, int N, int Apart = 16> INLINED void multiply(float* sums, uint4 a, const uint4* b) {
  // No swizzle. Blocks of 8 columns and 16 bytes are 128 bytes apart along the components.
  const unsigned long long descriptor = (unsigned long long)Apart << 32 | 8u << 16 | shared_address(b) >> 4;
  if constexpr (IsHalf && N == 64) WGMMA("m64n64k16.f32.f16.f16" FOR_64 ", 0;", SIXTEEN(0), SIXTEEN(16));
  else if constexpr (IsHalf) WGMMA("m64n32k16.f32.f16.f16" FOR_32 ", 0;", SIXTEEN(0));
  else if constexpr (N == 32) WGMMA("m64n32k8.f32.tf32.tf32" FOR_32 ";", SIXTEEN(0));
  else WGMMA("m64n16k8.f32.tf32.tf32" FOR_16 ";", FOUR(0), FOUR(4));
}
INLINED void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }
INLINED void start_products() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
INLINED void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }
template <int Count> INLINED void await_products(float* sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : : : "memory");
  UNROLLED(at, Count) asm volatile("" : "+f"(sums[at]) : : "memory");
}
#else
template <bool Adds, bool IsHalf, int N, int Apart = 16> INLINED void multiply(float* sums, uint4 a, const uint4* b) {
  UNROLLED(at, Adds ? 0 : N / 2) sums[at] = 0;
  const unsigned* words = (const unsigned*)b + LANE;
  UNROLLED(n, N / 8)
    if constexpr (IsHalf) mma_half(sums + 4 * n, a, words[4 * Apart * n], words[4 * Apart * n + 32]);
    else mma_tf32(sums + 4 * n, a, words[4 * Apart * n], words[4 * Apart * n + 32]);
}
INLINED void publish_copies() {}
INLINED void start_products() {}
INLINED void commit_products() {}
template <int Count> INLINED void await_products(float*) {}
#endif

// After this, the block's copies have arrived, and nothing reads the buffers of the turn before.
INLINED void meet() {
  await_copies();
  publish_copies();
  __syncthreads();
}

#ifndef BLOCK_THREADS
#define BLOCK_THREADS 128
#endif
constexpr int THREADS = BLOCK_THREADS;
constexpr unsigned EVERY_LANE = 0xffffffff;
// A tile is 8 groups of 4 columns. With this many float4 between groups, no access meets another in a bank.
constexpr int GROUP = 34;
// Below this share of the smaller squared norm, a distance has lost more than three bits to cancellation.
constexpr float CLOSE = 0.25f;

// The least distance that is left to the tensor cores. `slack.py` says how much of a small one the formula needs.
// No slack costs more than two further bits, since a weighted sum of differences has none, and loses half as many.
INLINED float least_sure(float norm, float slack) { return fmaxf(fmaf(CLOSE, norm, -slack), CLOSE / 4 * norm); }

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
template <int Bytes> INLINED void prefetch_all(const void* start) {
  UNROLLED(turn, (Bytes / 128 + THREADS - 1) / THREADS) {
    const unsigned at = (turn * THREADS + threadIdx.x) * 128;
    if (at < Bytes) prefetch((const char*)start + at);
  }
}

INLINED bool is_finite(float a) { return fabsf(a) < INFINITY; }
// The 11 leading bits, which float16 and tf32 both hold.
INLINED float leading(float a) { return __uint_as_float((__float_as_uint(a) + 0x1000) & 0xffffe000); }

// 32 vectors of `Width` components, padded with zeros. Without `ForSums` the last member is left out.
template <int Width> struct Pack {
  // A step is 16 components. Tensor cores truncate their sums, so long ones are cut into runs of steps.
  static constexpr int STEPS = (Width + 15) / 16, RUN = STEPS < 4 ? STEPS : 4, RUNS = (STEPS + RUN - 1) / RUN;
  // For a distance the squared norm, and for a dot product the least size, as scaled, at which it can be trusted.
  // Then the power of two that undoes the scaling of `halves`. NaN means: use `plain`.
  float2 facts[32];
  unsigned homes[32];  // the number of each vector's anchor
  unsigned has_lows, unused[31];  // whether the leading halves leave anything, which they do not of 16-bit points
  // The components, centred and scaled, as `multiply` takes them: their leading halves, and what those leave. The two
  // alternate after each step for rows, and after each run for columns, in which a group of 8 has its steps together.
  uint4 halves[STEPS][2][64];
  // As given. A vector's lie together eight by eight, which is the least that the L2 cache sends.
  float4 plain[2 * STEPS][32][2];
  // Centred, and 0 if not finite, as `multiply` takes them when it sums over the vectors.
  uint4 centred[STEPS * 256];

  INLINED float4 four(int at, int vector) const { return plain[at / 2][vector][at % 2]; }

  // Of a component's leading bits in `centred`, or of what they leave. Blocks of 32 components have 4 steps of each.
  static INLINED int word(int vector, int c, bool is_low) {
    const int groups = min(4, 2 * STEPS - c / 32 * 4), step = vector / 16 * 2 + vector % 4 / 2;
    const int group = c / 32 * 32 + (2 * step + is_low) * groups + c % 32 / 8;
    return 64 * group + vector % 2 * 32 + c % 8 * 4 + vector % 16 / 4;
  }
};

template <int Width> struct Anchors {
  static constexpr int MOST = Width > 16 ? 32 : 16;
  float at[MOST][Width];
  int count;
};

// With `HasTables`, each pack is followed by its tables, and the anchors take the room of one pack before the first.
template <int Width, bool ForSums, bool HasTables> struct Packs {
  static constexpr int TABLES = sizeof(Pack<Width>) - !ForSums * sizeof(Pack<Width>::centred);
  static constexpr int BYTES = TABLES + HasTables * Anchors<Width>::MOST * 32 * sizeof(float);
  const float* start;

  INLINED const Pack<Width>& of(unsigned vector) const {
    return *(const Pack<Width>*)((const char*)start + HasTables * BYTES + (long long)(vector / 32) * BYTES);
  }
  INLINED const Anchors<Width>& anchors() const { return *(const Anchors<Width>*)start; }

  // A vector's entry for an anchor in its pack's tables. A lane reads four entries at once, and the eight lanes
  // that are served together find those of neighbouring anchors in one cache line.
  template <bool IsRow> static INLINED float* table(const Pack<Width>& pack, unsigned vector, unsigned anchor) {
    constexpr int TOGETHER = IsRow ? 8 : 16;
    const unsigned at = IsRow ? vector % 8 * 4 + vector / 8 : vector;
    return (float*)((char*)&pack + TABLES) + (at / TOGETHER * Anchors<Width>::MOST + anchor) * TOGETHER + at % TOGETHER;
  }
};

INLINED float& entry(float4* tile, int row, int column) { return part(tile[column / 4 * GROUP + row], column % 4); }
INLINED float& own_entry(float4* tile, int column) { return entry(tile, LANE, column); }

// Shares the pairs out among the lanes, given a set of columns in each lane's row.
struct Pairs {
  const unsigned own;
  int before, count;

  INLINED Pairs(unsigned own) : own(own) {
    int so_far = __popc(own);
    UNROLLED(bit, 5) {
      const int earlier = __shfl_sync(EVERY_LANE, so_far, (LANE - (1 << bit)) & 31);
      so_far += LANE >> bit ? earlier : 0;
    }
    before = so_far - __popc(own), count = __shfl_sync(EVERY_LANE, so_far, 31);
  }

  INLINED void find(int at, int& row, int& column) const {
    row = column = 0;
    UNROLLED(bit, 5) row += __shfl_sync(EVERY_LANE, before, row + (16 >> bit)) <= at ? 16 >> bit : 0;
    const unsigned set = __shfl_sync(EVERY_LANE, own, row);
    at -= __shfl_sync(EVERY_LANE, before, row);
    UNROLLED(bit, 5) column += __popc(set << (32 - column - (16 >> bit))) <= at ? 16 >> bit : 0;
  }
};

// A long sum has so many parts, so that one lane and as many lanes give it the same bits.
constexpr int PARTS = 8;

template <bool IsDistance, int Lanes, int Width>
INLINED float plain_sum(const Pack<Width>& rows, const Pack<Width>& columns, int row, int column) {
  constexpr int GROUPS = (Width + 3) / 4, OWN = (Width > 32 ? PARTS : 2) / Lanes, AT_ONCE = 8 / OWN;
  float sums[OWN] = {};
  _Pragma("unroll AT_ONCE") for (int first = 0; first < GROUPS; first += OWN * Lanes) UNROLLED(u, OWN) {
    const int at = first + u + LANE % Lanes;
    if (GROUPS % (OWN * Lanes) && at >= GROUPS) continue;
    float4 a = rows.four(at, row), b = columns.four(at, column);
    UNROLLED(c, 4) {
      const float gap = part(a, c) - part(b, c);
      sums[u] = IsDistance ? fmaf(gap, gap, sums[u]) : fmaf(part(a, c), part(b, c), sums[u]);
    }
  }
  UNROLLED(bit, 3) if (1 << bit < Lanes) sums[0] += __shfl_sync(EVERY_LANE, sums[0], LANE ^ 1 << bit);
  UNROLLED(bit, 3) UNROLLED(u, OWN / 2 >> bit) sums[u] = sums[2 * u] + sums[2 * u + 1];
  return sums[0];
}

// So many lanes compute each of the next pairs.
template <bool IsDistance, int Lanes, int Width>
INLINED int mend_some(
    float4* tile, const Pack<Width>& rows, const Pack<Width>& columns, const Pairs& pairs, int first) {
  const int own = first + LANE / Lanes;
  int row, column;
  pairs.find(min(own, pairs.count - 1), row, column);
  const float sum = plain_sum<IsDistance, Lanes>(rows, columns, row, column);
  if (own < pairs.count && LANE % Lanes == 0) entry(tile, row, column) = sum;
  return 32 / Lanes;
}

// Replaces each doubtful value in the tile by the plain sum, and returns a bit for each of those in the lane's row.
template <int Width, bool IsDistance>
INLINED unsigned mend(
    float4* tile, const Pack<Width>& rows, const Pack<Width>& columns, float2 a, const float4* facts, float slack) {
  if (Width <= 256) prefetch_all<sizeof columns.plain>(columns.plain);
  unsigned doubtful = 0;
  UNROLLED(group, 8) {
    float4 values = tile[group * GROUP + LANE], two[] = {facts[2 * group], facts[2 * group + 1]};
    UNROLLED(u, 4) {
      const float value = part(values, u), size = part(two[u / 2], u % 2 * 2), unit = part(two[u / 2], u % 2 * 2 + 1);
      const bool is_sure =
          IsDistance ? value >= least_sure(fminf(a.x, size), slack) : fabsf(value) >= (a.x + size) * unit * a.y;
      if (!is_sure) doubtful |= 1u << 4 * group + u;
    }
  }
  // Sharing the pairs out takes longer than a short sum.
  if constexpr (Width <= 32) {
    for (unsigned left = doubtful; left; left &= left - 1)
      own_entry(tile, __ffs(left) - 1) = plain_sum<IsDistance, 1>(rows, columns, LANE, __ffs(left) - 1);
  } else {
    __syncwarp();
    const Pairs pairs(doubtful);
    // A few pairs would leave most lanes idle, and each of the others with a long chain of loads.
    for (int first = 0; first < pairs.count;)
      first += pairs.count - first > 16 ? mend_some<IsDistance, 1>(tile, rows, columns, pairs, first)
                                        : mend_some<IsDistance, PARTS>(tile, rows, columns, pairs, first);
  }
  __syncwarp();
  return doubtful;
}

// Brings the runs of a span of columns into shared memory, `AtOnce` packs side by side, while earlier ones are
// multiplied. A stage has the packs' leading halves, and then their low ones. Their facts come with the last run.
template <int Width, typename Side, int AtOnce, bool HasLows> struct Feed {
  static constexpr int STEPS = Pack<Width>::STEPS, RUN = Pack<Width>::RUN, RUNS = Pack<Width>::RUNS;
  // In uint4: a stage, and a pack's facts with its homes.
  static constexpr int STAGE = RUN * 128 * AtOnce, FACTS = 24;
  static constexpr int STAGES = THREADS > 128 ? 4 : 2;
  const Side columns;
  const int first, last;
  uint4* const buffers;  // the stages, two sets of facts, and the `Ring`
  unsigned taken = 0;  // the runs so far, here modulo the two stages that are used

  static INLINED int steps(int run) { return STEPS % RUN && run == RUNS - 1 ? STEPS % RUN : RUN; }
  INLINED uint4* facts(int column) const {
    return buffers + STAGES * STAGE + column / (32u * AtOnce) % 2 * AtOnce * FACTS;
  }

  // Each pack is copied by its own share of the threads.
  INLINED void copy(unsigned stage, int column, int run) {
    constexpr unsigned SHARE = THREADS / AtOnce;
    const unsigned which = AtOnce > 1 ? threadIdx.x / SHARE : 0, own = threadIdx.x - which * SHARE;
    const Pack<Width>& pack = columns.of(min(column + 32 * (int)which, last));
    if (run == RUNS - 1 && own < FACTS) start_copy(facts(column) + which * FACTS + own, (const uint4*)pack.facts + own);
    UNROLLED(at, RUN * 128 / SHARE) {
      const bool is_low = AtOnce > 1 && at * SHARE >= 64 * steps(run);
      uint4* const to = buffers + stage * STAGE + (which + is_low * (AtOnce - 1)) * 64 * steps(run);
      if (at * SHARE < (HasLows ? 128 : 64) * steps(run))
        start_copy(to + own + at * SHARE, pack.halves[run * RUN][0] + own + at * SHARE);
    }
  }

  INLINED void open() { copy(0, first, 0); }
  INLINED const uint4* acquire() { return meet(), buffers + taken * STAGE; }
  INLINED void overlap(int column, int run) {
    copy(taken ^ 1, run == RUNS - 1 ? column + 32 * AtOnce : column, run == RUNS - 1 ? 0 : run + 1);
  }
  INLINED void release() { taken ^= 1; }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
INLINED bool is_elected() {
  unsigned is_it;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_it));
  return is_it;
}

// Hopper copies long vectors in bulk. No barrier joins the warps, and the last to leave a stage fills it again.
template <int Width, typename Side, int AtOnce, bool HasLows> struct BulkFeed : Feed<Width, Side, AtOnce, HasLows> {
  using Base = Feed<Width, Side, AtOnce, HasLows>;
  using Base::RUN, Base::RUNS, Base::STAGE, Base::STAGES, Base::FACTS;
  using Base::columns, Base::first, Base::last, Base::buffers, Base::taken;
  // Or else facts would be overwritten while they are read.
  static_assert(STAGES < 2 * RUNS);
  struct Ring {
    unsigned long long is_full[STAGES];
    unsigned releases[STAGES];
  };
  unsigned released = 0;  // In lane 0, the releases of its last stage before its own.

  INLINED Ring& ring() const { return *(Ring*)(buffers + STAGES * STAGE + 2 * AtOnce * FACTS); }

  INLINED void copy(unsigned number) {
    if (number / RUNS > unsigned(last - first) / (32 * AtOnce)) return;
    const int column = first + number / RUNS * 32 * AtOnce, run = number % RUNS, size = 64 * Base::steps(run);
    const unsigned barrier = shared_address(ring().is_full + number % STAGES);
    const auto bulk = [barrier](uint4* to, const void* from, int count) {
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                   : : "r"(shared_address(to)), "l"(from), "r"(16 * count), "r"(barrier) : "memory");
    };
    const int bytes = 16 * AtOnce * ((1 + HasLows) * size + (run == RUNS - 1) * FACTS);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(barrier), "r"(bytes) : "memory");
    UNROLLED(which, AtOnce) {
      const Pack<Width>& pack = columns.of(min(column + 32 * which, last));
      uint4* const to = buffers + number % STAGES * STAGE + which * size;
      bulk(to, pack.halves[run * RUN], size);
      if (HasLows) bulk(to + AtOnce * size, pack.halves[run * RUN][0] + size, size);
      if (run == RUNS - 1) bulk(Base::facts(column) + which * FACTS, pack.facts, FACTS);
    }
  }

  INLINED void open() {
    if (threadIdx.x == 0) {
      UNROLLED(at, STAGES) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" : : "r"(shared_address(ring().is_full + at)) : "memory");
        ring().releases[at] = 0;
      }
      publish_copies();
      _Pragma("unroll 1") for (int at = 0; at < STAGES; at++) copy(at);
    }
    __syncthreads();
  }

  INLINED const uint4* acquire() {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                 : : "r"(shared_address(ring().is_full + taken % STAGES)), "r"(taken / STAGES % 2) : "memory");
    return buffers + taken % STAGES * STAGE;
  }

  // The copies take long to issue, so they wait until the next products run.
  INLINED void overlap(int, int) {
    if (__any_sync(EVERY_LANE, released % (THREADS / 32) == THREADS / 32 - 1) && is_elected()) copy(taken - 1 + STAGES);
    __syncwarp();
  }

  INLINED void release() {
    __syncwarp();
    if (LANE == 0) released = atomicInc(ring().releases + taken % STAGES, 0x7fffffff);
    taken++;
  }
};
#endif

template <bool IsBulk> struct Feeds {
  template <int Width, typename Side, int AtOnce, bool HasLows> using Of = Feed<Width, Side, AtOnce, HasLows>;
};
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <> struct Feeds<true> {
  template <int Width, typename Side, int AtOnce, bool HasLows> using Of = BulkFeed<Width, Side, AtOnce, HasLows>;
};
#endif

// Whether the block's rows or its span of the columns have any low halves. Points of 16 bits may have none.
template <typename Side> INLINED bool has_lows(Side rows, Side columns, int row, int column, int end) {
  bool found = rows.of(row).has_lows;
  for (unsigned at = column + 32 * threadIdx.x; at < end && !found; at += 32 * THREADS) found = columns.of(at).has_lows;
  return __syncthreads_count(found);
}

// Dot products or squared distances, from three products of float16 halves. `Held` steps of the rows stay in registers.
// The others are loaded again for every `AtOnce` packs of columns, whose products wait for their turn in registers.
// A pair gets the same bits whatever those two are, and whether or not low halves of 0 are left out.
template <
    int Width, bool ForSums, bool IsDistance, bool HasTables, bool ReadsTables, bool RowsFirst, int Held, int AtOnce,
    bool HasLows>
struct Product {
  static constexpr int STEPS = Pack<Width>::STEPS, RUN = Pack<Width>::RUN, RUNS_IN_A_ROW = Held ? STEPS : 1;
  // One run of 16 rows.
  struct Rows { uint4 high[RUN], low[RUN]; };
  using Side = Packs<Width, ForSums, HasTables>;

  const Pack<Width>& rows;
  const Side columns;
  float4* const tile;
  const float slack;
  typename Feeds<(AtOnce > 1)>::template Of<Width, Side, AtOnce, HasLows> feed;
  Rows held[Held ? (Held + RUN - 1) / RUN : 1][2];
  float2 facts[4];
  unsigned homes = 0;  // a byte for each row of the fragment
  const float4* staged;  // the columns' facts and homes
  float dots[AtOnce][32];
  Fragment values;
  bool is_sure;
  unsigned direct;  // the columns of this lane's row that were not left to the tensor cores

  INLINED Product(
      const float* row_packs, const float* column_packs, int row, float* tile, float* buffers, int column, int end,
      float slack)
      : rows(Side{row_packs}.of(row)), columns{column_packs}, tile((float4*)tile), slack(fmaxf(slack, 0)),
        feed{columns, column, end - 1, (uint4*)buffers} {
    feed.open();
    UNROLLED(r, 4) facts[r] = rows.facts[8 * r + LANE / 4], homes |= rows.homes[8 * r + LANE / 4] << 8 * r;
    UNROLLED(at, (Held + RUN - 1) / RUN) UNROLLED(m, 2) held[at][m] = load(at * RUN, m);
  }

  INLINED Rows load(int start, int m) const {
    Rows a;
    UNROLLED(step, RUN) {
      const auto& halves = rows.halves[STEPS % RUN ? min(start + step, STEPS - 1) : start + step];
      a.high[step] = halves[0][32 * m + LANE], a.low[step] = HasLows ? halves[1][32 * m + LANE] : uint4{};
    }
    return a;
  }

  // Starts `Count` steps of `M` times 16 rows and `N` columns.
  template <int Count, int M, int N> static INLINED void start_run(float* sums, const Rows* a, const uint4* b) {
    start_products();
    // The small terms go first.
    UNROLLED(step, HasLows * Count) UNROLLED(term, 2) UNROLLED(m, M) {
      const bool of_low_rows = (term == 0) == RowsFirst;
      const uint4 own = of_low_rows ? a[m].low[step] : a[m].high[step];
      const uint4* other = b + 16 * step + !of_low_rows * 64 * Count * AtOnce;
      if (step + term) multiply<true, true, N, 16 * Count>(sums + m * N / 2, own, other);
      else multiply<false, true, N, 16 * Count>(sums + m * N / 2, own, other);
    }
    UNROLLED(step, Count) UNROLLED(m, M)
      if (HasLows || step) multiply<true, true, N, 16 * Count>(sums + m * N / 2, a[m].high[step], b + 16 * step);
      else multiply<false, true, N, 16 * Count>(sums + m * N / 2, a[m].high[step], b);
    commit_products();
  }

  // Several packs leave no registers for two runs of the rows. So each half is loaded while the other is multiplied,
  // unless there are no low halves.
  template <int Count> INLINED void run(Rows* a, int column, int start) {
    Rows next[2];
    UNROLLED(m, AtOnce == 1 ? 2 : 0) a[m] = start < Held ? held[start / RUN][m] : load(start, m);
    UNROLLED(m, AtOnce == 1 || HasLows ? 0 : 2) next[m] = load(start + RUN < STEPS ? start + RUN : start, m);
    if (AtOnce > 1 && HasLows) a[1] = load(start, 1);
    const uint4* b = feed.acquire();
    if constexpr (AtOnce == 1) {
      float sums[32];
      start_run<Count, 2, 32>(sums, a, b);
      feed.overlap(column, start / RUN);
      await_products<32>(sums);
      UNROLLED(at, 32) dots[0][at] = STEPS == RUN ? sums[at] : dots[0][at] + sums[at];
    } else {
      UNROLLED(m, 2) UNROLLED(n, AtOnce / 2) {
        if (HasLows && m == 1 && n == 0 && start + RUN < STEPS) a[0] = load(start + RUN, 0);
        float sums[32];
        start_run<Count, 1, 64>(sums, a + m, b + 128 * Count * n);
        if (m == 0 && n == 0) feed.overlap(column, start / RUN);
        await_products<32>(sums);
        UNROLLED(at, 32) dots[2 * n + at / 16][16 * m + at % 16] += sums[at];
      }
    }
    feed.release();
    UNROLLED(m, AtOnce == 1 || HasLows ? 0 : 2) a[m] = next[m];
  }

  INLINED void find_dots(int column) {
    staged = (const float4*)feed.facts(column);
    UNROLLED(pack, AtOnce) UNROLLED(at, 32) dots[pack][at] = -0.0f;
    Rows a[2];
    UNROLLED(m, AtOnce == 1 ? 0 : 2 - HasLows) a[m] = load(0, m);
    _Pragma("unroll RUNS_IN_A_ROW") for (int step = 0; step + RUN <= STEPS; step += RUN) run<RUN>(a, column, step);
    if constexpr (STEPS % RUN) run<STEPS % RUN>(a, column, STEPS / RUN * RUN);
  }

  // For each pair, the row's entry for the column's home plus the column's entry for the row's.
  INLINED void add_tables(const Pack<Width>& pack) {
    UNROLLED(r, 4) UNROLLED(half, 2)
      values.at[r][half] = *(float4*)Side::template table<false>(pack, 16 * half + LANE % 4 * 4, homes >> 8 * r & 255);
    UNROLLED(half, 2) {
      const uint4 others = ((const uint4*)staged)[16 + 4 * half + LANE % 4];
      UNROLLED(u, 4) {
        float4 entries = *(float4*)Side::template table<true>(rows, LANE / 4, (&others.x)[u]);
        UNROLLED(r, 4) part(values.at[r][half], u) += part(entries, r);
      }
    }
  }

  // A split of the columns starts at a multiple of `AtOnce` packs.
  INLINED void fill(int column) {
    if (column / 32u % AtOnce == 0) find_dots(column);
    else {
      staged += feed.FACTS;
      UNROLLED(pack, AtOnce - 1) UNROLLED(at, 32) dots[pack][at] = dots[pack + 1][at];
    }
    const float4* own = staged + LANE % 4 * 2;
    float4 other[2][2] = {{own[0], own[1]}, {own[8], own[9]}};
    if (ReadsTables) add_tables(columns.of(column));
    bool is_row_sure[4] = {true, true, true, true};
    UNROLLED(r, 4) UNROLLED(half, 2) UNROLLED(u, 4) {
      const float both =
          ReadsTables ? part(values.at[r][half], u) : facts[r].x + part(other[half][u / 2], u % 2 * 2);
      const float unit = part(other[half][u / 2], u % 2 * 2 + 1);
      const float dot = dots[0][r / 2 * 16 + (2 * half + u / 2) * 4 + r % 2 * 2 + u % 2];
      const float value = IsDistance ? fmaf(dot * unit, -2 * facts[r].y, both) : dot * unit * facts[r].y;
      // This fails wherever the test in `mend` does.
      is_row_sure[r] &= IsDistance ? value >= least_sure(facts[r].x, slack) : fabsf(dot) >= both;
      part(values.at[r][half], u) = value;
    }
    is_sure = __all_sync(EVERY_LANE, is_row_sure[0] & is_row_sure[1] & is_row_sure[2] & is_row_sure[3]);
    direct = 0;
  }

  INLINED void finish() { await_copies(); }

  INLINED void share(int column) {
    values.store(tile);
    if (is_sure) return;
    const float2 own = {
        of_own_row(0, facts[0].x, facts[1].x, facts[2].x, facts[3].x),
        IsDistance ? 0 : of_own_row(0, facts[0].y, facts[1].y, facts[2].y, facts[3].y)};
    direct = mend<Width, IsDistance>(tile, rows, columns.of(column), own, staged, slack);
  }
};

// Takes four columns out of a lane's set, or -1 for each that it lacks. False once no lane has any left.
INLINED bool take_four(unsigned& set, int* columns) {
  if (__all_sync(EVERY_LANE, !set)) return false;
  UNROLLED(u, 4) columns[u] = __ffs(set) - 1, set &= set - 1;
  return true;
}

// Adds the doubtful pairs of a lane's row into its totals one by one, and takes them out of the tile.
template <int Width, bool IsDifference>
INLINED void add_plainly(
    float4* tile, const Pack<Width>& rows, const Pack<Width>& columns, unsigned near, float* totals) {
  unsigned left = 0;
  _Pragma("unroll 8") for (int column = 0; column < 32; column++) {
    const float weight = own_entry(tile, column);
    const bool is_doubtful = !is_finite(weight) || !is_finite(columns.facts[column].y) || (near >> column & 1);
    left |= unsigned(is_doubtful && __float_as_uint(weight) != 0x80000000) << column;
  }
  for (int taken[4]; take_four(left, taken);) {
    float weights[4];
    UNROLLED(u, 4) if (taken[u] >= 0) weights[u] = own_entry(tile, taken[u]), own_entry(tile, taken[u]) = 0;
    _Pragma("unroll 2") for (int at = 0; at < (Width + 3) / 4; at++) {
      float4 a = IsDifference ? rows.four(at, LANE) : float4{};
      float sums[4] = {};
      UNROLLED(u, 4) if (taken[u] >= 0) {
        float4 b = columns.four(at, taken[u]);
        UNROLLED(c, 4) sums[c] = fmaf(weights[u], IsDifference ? part(a, c) - part(b, c) : part(b, c), sums[c]);
      }
      UNROLLED(c, 4) if (4 * at + c < Width) totals[(4 * at + c) * THREADS + LANE] += sums[c];
    }
  }
}

// Sums of the columns' vectors, or of the row's less those, times the tile's weights, from three tf32 products.
// Weights may be of any size, which float16 could not hold. One of -0 stands for a pair that is left out.
template <int Width, bool IsDifference, bool HasTables, bool ReadsTables> struct Weighted {
  // While one run of steps is multiplied, the next is copied.
  static constexpr int STEPS = Pack<Width>::STEPS, RUN = Pack<Width>::RUN;
  static constexpr int RUNS_IN_A_ROW = STEPS <= 8 ? STEPS : 1;
  struct Split { uint4 high[4][2], low[4][2]; };
  using Side = Packs<Width, true, HasTables>;

  const Pack<Width>& rows;
  const Side columns;
  const int last_column, anchors;
  float4* const tile;
  uint4* const buffers;  // two for runs
  float* const totals;  // in scratch memory, from the warp's first row on
  int turn = 0;
  float masses[4] = {};
  float4 (&sums)[2 * STEPS][2];
  float4 (&homed)[Anchors<Width>::MOST / 8][2];  // the masses again, apart by the columns' homes
  Fragment weights;

  // These are no members, because the whole object would follow them into local memory.
  using Sums = float4[2 * STEPS][2];
  using Homed = float4[Anchors<Width>::MOST / 8][2];
  INLINED Weighted(
      const float* row_packs, const float* column_packs, int row, float* tile, float* buffers, int column, int end,
      float* totals, Sums& sums, Homed& homed)
      : rows(Side{row_packs}.of(IsDifference ? row : 0)), columns{column_packs}, last_column(end - 1),
        anchors(ReadsTables ? columns.anchors().count : 1), tile((float4*)tile), buffers((uint4*)buffers),
        totals(totals), sums(sums), homed(homed) {
    copy(columns.of(column), 0);
  }

  INLINED void copy(const Pack<Width>& pack, int start) {
    turn ^= 2 * RUN * THREADS;
    UNROLLED(at, 2 * RUN) if (2 * start + at < 2 * STEPS)
      start_copy(buffers + turn + at * THREADS + threadIdx.x, pack.centred + (2 * start + at) * THREADS + threadIdx.x);
  }

  // `N` components from step `start` on. Each tile is summed apart, since tensor cores truncate their sums.
  template <int N> INLINED void block(const Split& a, const uint4* b, int start) {
    constexpr int AT_ONCE = STEPS > 4 ? 1 : 2;
    UNROLLED(first, 2 / AT_ONCE) {
      float fresh[AT_ONCE * N / 2];
      start_products();
      // The small terms go first.
      UNROLLED(step, 4) UNROLLED(term, 2) UNROLLED(m, AT_ONCE) {
        const uint4 own = (term ? a.high : a.low)[step][first + m], *other = b + (2 * step + term) * 2 * N;
        if (step + term) multiply<true, false, N>(fresh + m * N / 2, own, other);
        else multiply<false, false, N>(fresh + m * N / 2, own, other);
      }
      UNROLLED(step, 4) UNROLLED(m, AT_ONCE)
        multiply<true, false, N>(fresh + m * N / 2, a.high[step][first + m], b + step * 4 * N);
      commit_products();
      await_products<AT_ONCE * N / 2>(fresh);
      UNROLLED(m, AT_ONCE) UNROLLED(n, N / 8) UNROLLED(c, 4)
        part(sums[2 * start + n][first + m], c) += fresh[m * N / 2 + 4 * n + c];
    }
  }

  template <int Count> INLINED void run(const Split& a, const Pack<Width>& pack, const Pack<Width>& next, int start) {
    meet();
    const uint4* b = buffers + turn;
    const bool is_last = start + Count == STEPS;
    copy(is_last ? next : pack, is_last ? 0 : start + Count);
    UNROLLED(at, Count / 2) block<32>(a, b + at * 4 * THREADS, start + 2 * at);
    if constexpr (Count % 2) block<16>(a, b + Count / 2 * 4 * THREADS, start + Count - 1);
  }

  INLINED float weigh(float* mass) {
    UNROLLED(r, 4) {
      mass[r] = part(weights.at[r][0], 0);
      UNROLLED(u, 7) mass[r] += part(weights.at[r][(u + 1) / 4], (u + 1) % 4);
    }
    return mass[0] + mass[1] + mass[2] + mass[3];
  }

  // Multiplies the weights by the one-hot matrix of the columns' homes.
  INLINED void weigh_by_home(const Split& a, const Pack<Width>& pack) {
    const uint4 homes[] = {((const uint4*)pack.homes)[LANE % 4], ((const uint4*)pack.homes)[4 + LANE % 4]};
    _Pragma("unroll 1") for (int n = 0; 8 * n < anchors; n++) {
      float fresh[2][4] = {};
      UNROLLED(term, 2) UNROLLED(step, 4) {
        unsigned is_home[2];
        UNROLLED(u, 2)
          is_home[u] = __float_as_uint((&homes[step / 2].x)[step % 2 * 2 + u] == 8 * n + LANE / 4 ? 1.f : 0.f);
        UNROLLED(m, 2) mma_tf32(fresh[m], (term ? a.high : a.low)[step][m], is_home[0], is_home[1]);
      }
      UNROLLED(m, 2) UNROLLED(c, 4) part(homed[n][m], c) += fresh[m][c];
    }
  }

  // The template has written `weights`, or else `count` columns of the tile.
  INLINED void add(int column, bool in_fragments, int count, unsigned near) {
    const Pack<Width>& pack = columns.of(column);
    const Pack<Width>& next = columns.of(min(column + 32, last_column));
    if (!in_fragments) {
      for (int at = count; at < 32; at++) own_entry(tile, at) = -0.0f;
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
    Split a;
    UNROLLED(step, 4) UNROLLED(m, 2) UNROLLED(at, 4) {
      const float weight = part(weights.at[2 * m + at % 2][step / 2], step % 2 * 2 + at / 2);
      (&a.high[step][m].x)[at] = __float_as_uint(leading(weight));
      (&a.low[step][m].x)[at] = __float_as_uint(weight - leading(weight));
    }
    if (ReadsTables) weigh_by_home(a, pack);
    _Pragma("unroll RUNS_IN_A_ROW") for (int step = 0; step + RUN <= STEPS; step += RUN) run<RUN>(a, pack, next, step);
    if constexpr (STEPS % RUN) run<STEPS % RUN>(a, pack, next, STEPS / RUN * RUN);
  }

  // x - y = (x - p) - (y - q) + (p - q), and this adds the last term.
  INLINED void add_anchors() {
    _Pragma("unroll 1") for (int n = 0; 8 * n < anchors; n++) UNROLLED(r, 4) UNROLLED(u, 2)
      entry(tile, 8 * r + LANE / 4, 8 * n + LANE % 4 * 2 + u) = part(homed[n][r / 2], r % 2 * 2 + u);
    __syncwarp();
    const auto& at = columns.anchors().at;
    const float* home = at[rows.homes[LANE]];
    for (int first = 0; first < Width; first += 8) {
      float terms[8] = {};
      for (int anchor = 0; anchor < anchors; anchor++) UNROLLED(u, 8) {
        const int c = min(first + u, Width - 1);
        terms[u] = fmaf(own_entry(tile, anchor), home[c] - at[anchor][c], terms[u]);
      }
      UNROLLED(u, 8) if (first + u < Width) totals[(first + u) * THREADS + LANE] += terms[u];
    }
    __syncwarp();
  }

  INLINED void finish() {
    await_copies();
    __syncwarp();
    float* const own = totals + LANE % 4 * 2 * THREADS + LANE / 4;
    _Pragma("unroll 2 * RUNS_IN_A_ROW") for (int n = 0; n < 2 * STEPS; n++) UNROLLED(r, 4) UNROLLED(u, 2) {
      const float sum = part(sums[n][r / 2], r % 2 * 2 + u);
      if (8 * n + LANE % 4 * 2 + u < Width) own[(8 * n + u) * THREADS + 8 * r] += IsDifference ? -sum : sum;
    }
    if (!IsDifference) return;
    UNROLLED(r, 4) UNROLLED(bit, 2) masses[r] += __shfl_sync(EVERY_LANE, masses[r], LANE ^ 1 << bit);
    const float mass = of_own_row(0, masses[0], masses[1], masses[2], masses[3]), *centred = (const float*)rows.centred;
    __syncwarp();
    _Pragma("unroll 4") for (int c = 0; c < Width; c++) {
      const float component = centred[rows.word(LANE, c, false)] + centred[rows.word(LANE, c, true)];
      totals[c * THREADS + LANE] = fmaf(mass, component, totals[c * THREADS + LANE]);
    }
    if (ReadsTables) add_anchors();
  }
};
