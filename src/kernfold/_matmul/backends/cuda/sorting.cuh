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
  places += (long long)matrix * K, group_index += (long long)matrix * K, facts += matrix * (K + 1ll);
  const uint4* const source = (const uint4*)x + K / 8ll * (IS_INDEXED ? index[row] : row);
  // Each matrix's first row also finds its facts.
  const bool is_first = row == top;
  bool is_uneven = false;
  _Pragma("unroll 2") for (int eight = threadIdx.x; eight < K / 8; eight += THREADS) {
    alignas(16) unsigned to[8], groups[8], pairs[4];
    (uint4&)pairs = source[eight];
    UNROLLED(half, 2) {
      ((uint4*)to)[half] = ((const uint4*)places)[2 * eight + half];
      if (is_first) ((uint4*)groups)[half] = ((const uint4*)group_index)[2 * eight + half];
    }
    UNROLLED(at, 8) {
      sorted[min(to[at], K - 1u)] = pairs[at / 2] >> at % 2 * 16;
      is_uneven |= is_first && groups[at] != to[at] / GROUP_SIZE;
    }
  }
  is_uneven = __syncthreads_or(is_uneven);
  for (int at = threadIdx.x; at < K / 8; at += THREADS) ((uint4*)prepared)[K / 8ll * row + at] = ((uint4*)sorted)[at];
  if (is_first && threadIdx.x == 0) facts[K] = is_uneven;
  for (int k = threadIdx.x; is_uneven && k < K; k += THREADS) facts[min(unsigned(places[k]), K - 1u)] = group_index[k];
}
