// Runs CUDA kernels on the CPU, with the tensor cores' instructions as PTX defines them.
#include "hip_on_host.h"

#undef INFINITY
#undef NAN
#define __ffs __builtin_ffs
#define __popc __builtin_popcount
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __all_sync(lanes, vote) __all(vote)
#define __shfl_sync(lanes, value, lane) exchange(value)[lane]
#define __int_as_float(a) __builtin_bit_cast(float, a)
#define __uint_as_float(a) __builtin_bit_cast(float, (unsigned)(a))
#define __float_as_uint(a) __builtin_bit_cast(unsigned, a)

#define __ldg(address) (*(address))
#define __ldcv __ldg
#define SETTLED(kind, value)

struct uint2 { unsigned x, y; };
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
struct uint4 { unsigned x, y, z, w; };
static int min(int a, int b) { return a < b ? a : b; }
static unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
static float fast_exp2(float a) { return exp2f(a); }
static float fast_log2(float a) { return log2f(a); }
static float fast_sqrt(float a) { return sqrtf(a); }
static float fast_rsqrt(float a) { return 1 / sqrtf(a); }
static float fast_div(float a, float b) { return a / b; }
static float flushed(float a) { return fabsf(a) < 0x1p-126f ? a * 0 : a; }
static float flushing_log2(float a) { return log2f(flushed(a)); }
static float flushing_rsqrt(float a) { return fast_rsqrt(flushed(a)); }
static float flushing_inverse(float a) { return flushed(1 / flushed(a)); }
static float __fmaf_ru(float a, float b, float c) {
  const float near = fmaf(a, b, c);
  return (double)near - c < (double)a * b ? nextafterf(near, __builtin_inff()) : near;
}

static void atomicAdd(int* total, int more) { *total += more; }

static int __syncthreads_count(bool vote) {
  static bool votes[512];
  votes[threadIdx.x] = vote;
  __syncthreads();
  int count = 0;
  for (unsigned at = 0; at < blockDim.x; at++) count += votes[at];
  __syncthreads();
  return count;
}

static float tiles[1 << 16];
static void start_copy(uint4* to, const uint4* from) { *to = *from; }
static void await_copies() {}
static void prefetch(const void*) {}

static unsigned two_halves(float first, float second) {
  const _Float16 both[] = {(_Float16)first, (_Float16)second};
  return __builtin_bit_cast(unsigned, both);
}

static unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
template <typename T> static void atomicMin(T* at, T value) { *at = value < *at ? value : *at; }
static unsigned __ballot_sync(unsigned, bool vote) {
  const bool* lanes = exchange(vote);
  unsigned bits = 0;
  for (int at = 0; at < 32; at++) bits |= unsigned(lanes[at]) << at;
  return bits;
}
static void prefetch_to_l2(const void*) {}
static unsigned __reduce_max_sync(unsigned, unsigned value) {
  const unsigned* lanes = exchange(value);
  for (int at = 0; at < 32; at++) value = lanes[at] > value ? lanes[at] : value;
  return value;
}
static float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static unsigned with_sign_of(float value, unsigned signs) { return signs << 1 | (value < 0); }

// Each register holds `Count` neighbours along k. Sums are truncated, as a GPU's are.
template <int Count, bool IsBrain = false> static void mma(float* c, uint4 a, unsigned b0, unsigned b1) {
  struct Registers { float a[4][Count], b[2][Count]; } own;
  const unsigned words[] = {a.x, a.y, a.z, a.w, b0, b1};
  for (int at = 0; at < 6 * Count; at++)
    ((float*)&own)[at] = Count == 1 ? __uint_as_float(words[at] & 0xffffe000)
                         : IsBrain  ? __uint_as_float(words[at / 2] >> at % 2 * 16 << 16)
                                    : from_half(words[at / 2] >> at % 2 * 16);
  const Registers* lanes = exchange(own);
  for (int at = 0; at < 4; at++) {
    const Registers *row = lanes + threadIdx.x % 32 / 4 * 4, *column = lanes + (threadIdx.x % 4 * 2 + at % 2) * 4;
    double sum = c[at];
    for (int k = 0; k < 8 * Count; k++)
      sum += (double)row[k % 4].a[k / 4 % 2 * 2 + at / 2][k / 8] * column[k % 4].b[k / 4 % 2][k / 8];
    c[at] = fabs((float)sum) > fabs(sum) ? nextafterf(sum, 0) : sum;
  }
}
#define mma_half mma<2>
#define mma_brain mma<2, true>
#define mma_tf32 mma<1>
