// Hopper's instructions. Shared memory is addressed by 32-bit offsets, and a pair is two 16-bit floats in one word.

#define INLINED __device__ __forceinline__
#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)
#define LANE int(threadIdx.x % 32)

typedef unsigned char Byte;
typedef unsigned Pair;
struct Half { unsigned short bits; };

constexpr __device__ int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <typename T> INLINED T& shared(unsigned address) { return *(T*)__cvta_shared_to_generic(address); }

INLINED float widened(float value) { return value; }
INLINED float widened(Byte value) { return value; }
INLINED float widened(Half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

template <bool IS_BF16> INLINED float half_of(Pair pair, int at) {
  if (IS_BF16) return __uint_as_float(at ? pair & 0xffff0000 : pair << 16);
  return widened(Half{(unsigned short)(pair >> 16 * at)});
}

template <bool IS_BF16> INLINED Pair rounded(float low, float high) {
  Pair result;
  if (IS_BF16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(low), "f"(high));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(low), "f"(high));
  return result;
}

INLINED Pair multiply_add(Pair a, Pair b, Pair c) {
  Pair result;
  if (X_IS_BF16) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

INLINED Pair times(Pair a, Pair b) { return multiply_add(a, b, 0x80008000); }

// Two e4m3 bytes as float16, which holds them all.
INLINED Pair from_e4m3(unsigned short bytes) {
  Pair result;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(bytes));
  return result;
}

// Each nibble of `which` picks a byte of a and b. With 8 added, it gives eight copies of that byte's top bit.
INLINED unsigned picked(unsigned a, unsigned b, unsigned which) {
  unsigned result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(which));
  return result;
}

// The compiler would make two instructions of word & MASK | rest.
template <unsigned MASK> INLINED unsigned masked_into(unsigned word, unsigned rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "n"(MASK), "r"(rest));
  return word;
}

// Each lane names one row of 16 bytes. Lane 4 g + t gets bytes 2 g and 2 g + 1 of rows 2 t and 2 t + 1 of each eight.
INLINED void load_transposed(unsigned* words, unsigned row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory");
}

INLINED void load_matrices(unsigned* words, unsigned row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory");
}

INLINED void store_matrices(unsigned row, unsigned a, unsigned b, unsigned c, unsigned d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               : : "r"(row), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

#define MMA(type) \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};" : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
INLINED void multiply_in_warp(float* sums, const Pair* a, const Pair* b) {
  if (X_IS_BF16) MMA("bf16");
  else MMA("f16");
}

// It copies 16 bytes, or writes zeros and reads nothing.
INLINED void start_copy(unsigned target, const void* source, bool is_read) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(target), "l"(source), "r"(is_read ? 16 : 0));
}

INLINED void start_word_copy(unsigned target, const void* source, bool is_read) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" : : "r"(target), "l"(source), "r"(is_read ? 4 : 0));
}

// It ends a batch of the thread's copies, and waits until at most so many batches are under way.
template <int PENDING> INLINED void limit_copies() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

struct Barrier {
  unsigned address;

  INLINED void expect(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(address), "r"(arrivals) : "memory");
  }
  INLINED void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address) : "memory"); }
  INLINED void arrive_and_expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(address), "r"(bytes) : "memory");
  }
  INLINED void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" : : "r"(address) : "memory");
  }
  INLINED void wait(unsigned parity) const {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra.uni again; }"
                 : : "r"(address), "r"(parity) : "memory");
  }
};

// One warp writes TMA's descriptor of `count` matrices of bytes, through 128 spare bytes of shared memory.
#define REPLACE(field, value) "tensormap.replace.tile." field " [%0], " value ";"
#define WORD(field, value) REPLACE(field ".shared::cta.b1024.b32", value)
#define LONG(field, value) REPLACE(field ".shared::cta.b1024.b64", value)
template <int BOX_WIDTH, int BOX_HEIGHT>
INLINED void describe(Byte* descriptor, unsigned spare, const Byte* bytes, long long width, int height, int count) {
  shared<unsigned>(spare + 4 * LANE) = 0;
  __syncwarp();
  if (LANE == 0)
    asm volatile(LONG("global_address", "%1") WORD("rank", "2")
                 WORD("box_dim", "0, %2") WORD("box_dim", "1, %3") WORD("box_dim", "2, 1")
                 WORD("global_dim", "0, %4") WORD("global_dim", "1, %5") WORD("global_dim", "2, %6")
                 LONG("global_stride", "0, %7") LONG("global_stride", "1, %8")
                 WORD("element_stride", "0, 1") WORD("element_stride", "1, 1") WORD("element_stride", "2, 1")
                 WORD("elemtype", "0") WORD("interleave_layout", "0") WORD("swizzle_mode", "%9") WORD("fill_mode", "0")
                 : : "r"(spare), "l"(bytes), "n"(BOX_WIDTH), "n"(BOX_HEIGHT), "r"(int(width)), "r"(height), "r"(count),
                     "l"(width), "l"(width * height), "n"(BOX_WIDTH == 128 ? 3 : 2) : "memory");
  __syncwarp();
  asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;"
               : : "l"(descriptor), "r"(spare) : "memory");
}

INLINED void acquire_descriptor(const Byte* descriptor) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;"
               "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" : : "l"(descriptor) : "memory");
}

// What lies outside the matrix reads as 0.
INLINED void start_box_copy(unsigned target, const Byte* descriptor, Barrier done, int byte, int row, int matrix) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1, {%3, %4, %5}], [%2];"
               : : "r"(target), "l"(descriptor), "r"(done.address), "r"(byte), "r"(row), "r"(matrix) : "memory");
}

// A kernel may start before the one ahead of it ends. Until here, it touches nothing that another may be using.
INLINED void await_earlier_launch() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" : : : "memory");
}

INLINED void meet(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}
INLINED void signal(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}
INLINED void show_barriers_to_cluster() { asm volatile("fence.mbarrier_init.release.cluster;" : : : "memory"); }
INLINED void signal_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" : : : "memory"); }
INLINED void await_cluster() { asm volatile("barrier.cluster.wait;" : : : "memory"); }

// The address and the barrier are those of the cluster's block with this rank.
INLINED void send_to_block(int rank, unsigned address, Barrier done, float4 v) {
  asm volatile("{ .reg .b32 at, done; mapa.shared::cluster.u32 at, %1, %0; mapa.shared::cluster.u32 done, %2, %0; "
               "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [at], {%3, %4, %5, %6}, [done]; }"
               : : "r"(rank), "r"(address), "r"(done.address), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w) : "memory");
}

// This keeps the compiler from moving a register's reads and writes past wgmma's fences and waits.
INLINED void settle(float& value) { asm volatile("" : "+f"(value) : : "memory"); }
INLINED void settle(int& value) { asm volatile("" : "+r"(value) : : "memory"); }
INLINED void settle(unsigned& value) { asm volatile("" : "+r"(value) : : "memory"); }
template <typename T, int COUNT> INLINED void settle(T (&values)[COUNT]) { UNROLLED(at, COUNT) settle(values[at]); }

INLINED void show_copies_to_matmuls() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }
INLINED void begin_matmuls() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
INLINED void commit_matmuls() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }
template <int PENDING> INLINED void await_matmuls() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}
