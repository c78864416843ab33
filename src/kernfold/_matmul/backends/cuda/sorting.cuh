// x in the order of act-order codes. A block takes one row, and scatters it in shared memory.

extern "C" __global__ void __launch_bounds__(THREADS) sort_rows(PARAMETERS) {
  extern __shared__ __align__(16) unsigned short sorted[];
  __shared__ Plan plan;
  const int row = blockIdx.x;
  int matrix = 0, top = 0;
  await_earlier_launch();
  if (MATRICES) {
    if (threadIdx.x < 32) plan.make(sizes, *offset, count, m);
    __syncthreads();
    const int part = Plan::part_of(plan.ends, row);
    if (part < 1 || part > MATRICES) return;
    matrix = part - 1, top = plan.ends[part];
  }
  // Each matrix's first row also finds its facts.
  const bool is_first = row == top;
  int* const groups_of_codes = facts + matrix * (K + 1ll);
  const auto eight = [&](const int* array, int k, unsigned (&values)[8]) {
    UNROLLED(half, 2) ((uint4*)values)[half] = ((const uint4*)(array + (long long)matrix * K + k))[half];
  };
  const Byte* const source = x + 2ll * K * (IS_INDEXED ? index[row] : row);
  bool is_uneven = false;
  _Pragma("unroll 2") for (int k = 8 * threadIdx.x; k < K; k += 8 * THREADS) {
    alignas(16) unsigned to[8], groups[8], pairs[4];
    (uint4&)pairs = *(const uint4*)(source + 2 * k);
    eight(places, k, to);
    if (is_first) eight(group_index, k, groups);
    UNROLLED(at, 8) {
      const unsigned place = min(to[at], K - 1u);
      sorted[place] = pairs[at / 2] >> at % 2 * 16;
      if (is_first) groups_of_codes[place] = groups[at], is_uneven |= groups[at] != place / GROUP_SIZE;
    }
  }
  is_uneven = __syncthreads_or(is_uneven);
  if (is_first && threadIdx.x == 0) groups_of_codes[K] = is_uneven;
  for (int at = threadIdx.x; at < K / 8; at += THREADS) ((uint4*)prepared)[K / 8ll * row + at] = ((uint4*)sorted)[at];
}
