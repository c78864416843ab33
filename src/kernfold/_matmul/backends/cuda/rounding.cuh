// x in 8 bits, with a scale for each row and group. LANES lanes share a group, and each takes eight values at a time.

constexpr int PASSES = ceil_div(GROUP_SIZE, 8 * LANES);
constexpr float LARGEST = IS_INTEGER ? 127 : 448;

// Unlike fmaxf, it keeps NaN.
INLINED float greater(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

INLINED unsigned two_codes(float low, float high) {
  if (IS_INTEGER) return picked(__float2int_rn(low), __float2int_rn(high), 0x40) & 0xffff;
  unsigned short codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(codes) : "f"(low), "f"(high));
  return codes;
}

extern "C" __global__ void __launch_bounds__(THREADS) round_rows(PARAMETERS) {
  const long long number = ((long long)blockIdx.x * THREADS + threadIdx.x) / LANES, row = number / GROUPS;
  const int group = number % GROUPS, first = group * GROUP_SIZE + threadIdx.x % LANES * 8;
  const int end = row < m ? min((group + 1) * GROUP_SIZE, K) : 0;
  await_earlier_launch();
  Pair pairs[PASSES][4] = {};
  float greatest = 0;
  UNROLLED(pass, PASSES) if (const int k = first + 8 * LANES * pass; k < end)
    (uint4&)pairs[pass] = __ldcs((const uint4*)x + ((IS_INDEXED ? index[row] : row) * K + k) / 8);
  const auto value = [&](int pass, int at) { return half_of<X_IS_BF16>(pairs[pass][at / 2], at % 2); };
  UNROLLED(pass, PASSES) UNROLLED(at, 8) greatest = greater(greatest, fabsf(value(pass, at)));
  for (int apart = 1; apart < min(LANES, 32); apart *= 2)
    greatest = greater(greatest, __shfl_xor_sync(~0u, greatest, apart));
  __shared__ float of_warps[THREADS / 32];
  __shared__ int total;
  if (LANES > 32) {
    of_warps[threadIdx.x / 32] = greatest, total = 0;
    __syncthreads();
    for (const float each : of_warps) greatest = greater(greatest, each);
  }
  greatest = greater(greatest, LEAST_MAGNITUDE);
  const float divisor = greatest * 0x1p-9f, inverse = 1 / divisor;
  int sum = 0;
  UNROLLED(pass, PASSES) {
    // The dividend is exact, and one step of Newton's method gives the quotient on which ties depend.
    const auto divided = [&](int at) {
      const float dividend = value(pass, at) * (LARGEST * 0x1p-9f), near = dividend * inverse;
      return fmaf(fmaf(-near, divisor, dividend), inverse, near);
    };
    unsigned words[2];
    UNROLLED(at, 2) {
      words[at] = two_codes(divided(4 * at), divided(4 * at + 1));
      words[at] |= two_codes(divided(4 * at + 2), divided(4 * at + 3)) << 16;
      sum = __dp4a(int(words[at]), 0x01010101, sum);
    }
    if (const int k = first + 8 * LANES * pass; k < end)
      ((uint2*)prepared)[(row * K + k) / 8] = {words[0], words[1]};
  }
  if (IS_INTEGER) {
    for (int apart = 1; apart < min(LANES, 32); apart *= 2) sum += __shfl_xor_sync(~0u, sum, apart);
    if (LANES > 32) {
      if (LANE == 0) atomicAdd(&total, sum);
      __syncthreads();
      sum = total;
    }
  }
  if (row < m && threadIdx.x % LANES == 0) {
    float* const own = (float*)facts + (long long)group * m + row;
    // Infinity makes the scale NaN too.
    own[(long long)IS_INTEGER * GROUPS * m] = fmaf(greatest, 0, greatest * (1 / LARGEST));
    if (IS_INTEGER) *own = sum;
  }
}
