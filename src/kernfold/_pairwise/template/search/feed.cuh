// How a search's columns reach shared memory, a step at a time, and are multiplied there.
//
// A feed gives the next step with `acquire`. `overlap` runs beside its products, `finish` after them, and `release`
// once the warp has no more use for the oldest step that it holds. A tile's facts come with its last step.

struct Stage {
  Step step;
  Facts facts;
};

#ifdef __CUDA_ARCH__
// This keeps the compiler from moving the making of wgmma's operands past its fence.
#define SETTLED(kind, value) asm volatile("" : kind(value) : : "memory")
INLINED void mma_brain(float* c, uint4 a, unsigned b0, unsigned b1) { MMA("m16n8k16.row.col.f32.bf16.bf16"); }
#endif

// `multiply` gives 16 rows times 128 columns, over 16 components, or adds that. Tensor cores truncate their sums.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// Hopper's keep two more bits, and add 16 products at once.
constexpr float MATMUL_ERROR = SUM_ERROR;
#define TEN(n) "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "
#define WGMMA_128(type) \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %69, 0; " \
               "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" \
               TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63}, {%64, %65, %66, %67}, %68, adds, 1, 1, 0; }" \
               : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48) \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(descriptor), "r"(adds))
INLINED void multiply(float* sums, uint4 a, const Step& step, int word, int adds) {
  // No swizzle. Blocks of 8 columns and 16 bytes are 128 bytes apart along the components, and 256 across.
  const unsigned long long descriptor = 16ull << 32 | (8u << 16 | shared_address(&step) >> 4) + word / 4;
  if (IS_BRAIN) WGMMA_128("bf16");
  else WGMMA_128("f16");
}
#else
constexpr float MATMUL_ERROR = 2 * SUM_ERROR;
INLINED void multiply(float* sums, uint4 a, const Step& step, int word, int adds) {
  const unsigned* const b = step.words[0] + word;
  UNROLLED(at, 64) if (!adds) sums[at] = 0;
  UNROLLED(n, 16) (IS_BRAIN ? mma_brain : mma_half)(sums + 4 * n, a, b[64 * n + LANE], b[64 * n + 32 + LANE]);
}
#endif

// With few rows, the columns are read where they lie. They go through registers, a step ahead of their products.
template <typename Factor> struct InPlace {
  static constexpr int GROUPS = (COLUMNS / 8 + WARPS - 1) / WARPS;
  Stage* const stages;
  const Frame& frame;
  const Y* const y;
  unsigned tile;
  const int last;
  const Factor factor;
  int step = 0, turn = 0;
  Eight<Y> incoming[GROUPS][CHUNKS];
  Measure measures[GROUPS];

  INLINED int group(int n) const { return threadIdx.x / 32 * GROUPS + n; }
  INLINED int component(int chunk) const { return 32 * (CHUNKS * step + chunk) + LANE % 4 * 8; }

  INLINED void open() {
    UNROLLED(n, GROUPS) UNROLLED(chunk, CHUNKS)
      incoming[n][chunk].load(y + (long long)min(tile + 8 * group(n) + LANE / 4, last - 1u) * WIDTH, component(chunk));
  }
  INLINED void start() { overlap(), finish(); }

  INLINED const Stage& acquire() {
    __syncthreads();
    turn ^= 1;
    return stages[turn ^ 1];
  }

  INLINED void overlap() {
    UNROLLED(chunk, CHUNKS) UNROLLED(n, GROUPS) stages[turn].step.store(
        measures[n].convert(incoming[n][chunk], component(chunk), frame, frame.scale_of(1)), group(n), chunk);
    publish_copies();
    if (++step == STEPS) step = 0, tile += COLUMNS;
    open();
  }

  INLINED void finish() {
    if (step) return;
    Measure own;
    UNROLLED(n, GROUPS) {
      measures[n].template join<Y>();
      // An assignment under a condition would become an index, which would put the whole feed into local memory.
      const Measure whole = measures[n];
      const bool is_own = LANE % GROUPS == n;
      own.squares += is_own ? whole.squares : 0, own.lost += is_own ? whole.lost : 0, own.bits |= is_own * whole.bits;
      measures[n] = {};
    }
    stages[turn].facts.describe(own, group(LANE % GROUPS), tile - COLUMNS, last, frame.scale_of(1), factor);
  }
  INLINED void release() {}
};

// The stages in flight, for `FromTiles`.
struct Ring {
  unsigned long long is_full[STAGES];
  unsigned releases[STAGES];
};

// With many rows, the columns have been packed, and are only copied.
struct FromTiles {
  Stage* const stages;
  Ring& ring;
  const Tile* const source;
  const unsigned count;  // of the steps
  unsigned taken = 0, left = 0;

  INLINED const Step* from(unsigned at) const { return &source[at / STEPS].steps[at % STEPS]; }
  INLINED int bytes(unsigned at) const { return at % STEPS == STEPS - 1 ? sizeof(Stage) : sizeof(Step); }
  INLINED void overlap() {}
  INLINED void finish() {}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // No barrier joins the warpgroups, so one filters a tile while another multiplies.
  INLINED void copy(unsigned at) {
    const unsigned barrier = shared_address(ring.is_full + at % STAGES);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(barrier), "r"(bytes(at)) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 : : "r"(shared_address(stages + at % STAGES)), "l"(from(at)), "r"(bytes(at)), "r"(barrier) : "memory");
  }

  // A barrier of the block must follow.
  INLINED void open() {
    if (threadIdx.x) return;
    UNROLLED(at, STAGES) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" : : "r"(shared_address(ring.is_full + at)) : "memory");
      ring.releases[at] = 0;
    }
    publish_copies();
    UNROLLED(at, STAGES) if (at < count) copy(at);
  }

  // Warpgroups that began together would want the tensor cores at the same times.
  INLINED void start() {
    const volatile unsigned& released = ring.releases[(STEPS < STAGES ? STEPS : STAGES - 1) - 1];
    while (released < threadIdx.x / 128 * 4) __nanosleep(20);
    __syncwarp();
  }

  INLINED const Stage& acquire() {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra.uni again; }"
                 : : "r"(shared_address(ring.is_full + taken % STAGES)), "r"(taken / STAGES % 2) : "memory");
    return stages[taken++ % STAGES];
  }

  // The last warp to leave a stage fills it again, so none waits for another.
  INLINED void release() {
    __syncwarp();
    if (LANE == 0) {
      // It counts round and round, and unlike an addition is not made to gather the warp's lanes first.
      if (atomicInc(ring.releases + left % STAGES, WARPS * 0x10000 - 1) % WARPS == WARPS - 1 && left + STAGES < count)
        copy(left + STAGES);
    }
    __syncwarp();
    left++;
  }
#else
  INLINED void copy(unsigned at) {
    for (int word = threadIdx.x; word < bytes(at) / 16; word += 32 * WARPS)
      start_copy((uint4*)(stages + at % STAGES) + word, (const uint4*)from(at) + word);
  }
  INLINED void open() { copy(0); }
  INLINED void start() {}

  INLINED const Stage& acquire() {
    meet();
    if (taken + 1 < count) copy(taken + 1);
    return stages[taken++ % STAGES];
  }
  INLINED void release() {}
#endif
};
