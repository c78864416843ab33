// A quantized matmul on Hopper, dense or grouped, in one launch: out[rows of g] = x[rows of g] w[g].
//
// A tile is ROWS by COLUMNS, and is computed transposed: wgmma takes the weights from registers, where they are
// decoded, and x from shared memory, where it may be as narrow as 8 rows. Each of the first WARPS warps has SLICES
// times 16 columns, and the next copy steps of DEPTH into a ring of stages. For split-K, TEAMS of warps share out each
// step's depth, and the SPLITS blocks of a cluster the steps. Their sums are added in a fixed order in shared memory.

// It gives each of the block's tiles, its first step and the number of its steps.
template <typename Visit> INLINED void for_each_tile(const Plan& plan, int m, Visit visit) {
  const unsigned down = plan.down(m), split = blockIdx.x % SPLITS;
  const int begin = split * STEPS / SPLITS, stop = (split + 1) * STEPS / SPLITS;
  for (unsigned number = blockIdx.x / SPLITS; number < down * ACROSS; number += gridDim.x / SPLITS) {
    const Tile tile = plan.tile(number, down, m);
    visit(tile, begin, tile.matrix < 0 ? 0 : stop - begin);
    if (SPLITS > 1) break;
  }
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + PRODUCERS + 32 * SUMMING_WARPS, 1)
#if SPLITS > 1
__cluster_dims__(SPLITS, 1, 1)
#endif
quantized_matmul(PARAMETERS) {
  extern __shared__ __align__(1024) Byte memory[];
  const unsigned base = __cvta_generic_to_shared(memory);
  const Operands in = {
    IS_PREPARED ? prepared : x, index, codes, scales, zeros, tensor_scale, facts, m, out, maps + 256 * blockIdx.x};
  Plan& plan = shared<Plan>(base + PLAN);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  for (unsigned at = warp; at < STAGES && LANE == 0; at += WARPS + COPYING_WARPS + SUMMING_WARPS) {
    const Ring ring = {base, at};
    ring.full().expect(PRODUCERS + BY_TMA), ring.empty().expect(WARPS);
    if (SUMMING_WARPS) ring.summed().expect(SUMMING_WARPS);
    if (SPLITS > 1 && at == 0) {
      const int patches = ceil_div(PATCHES - blockIdx.x % SPLITS, SPLITS);
      ring.received().expect(1), ring.received().arrive_and_expect(patches * (ADDENDS - TEAMS) * 512);
      show_barriers_to_cluster();
    }
  }
  // With room for them, sums may be sent to a block once it has come so far.
  constexpr bool MEETS_EARLY = SPLITS > 1 && HAS_ROOM;
  if (MEETS_EARLY) signal_cluster();
  // The kernel that prepares x has waited for all before it, so only what it writes need wait for it.
  if (!IS_PREPARED) await_earlier_launch();
  if (MATRICES && warp == 1) plan.make(sizes, *offset, count, m);
  if (BY_TMA && warp == WARPS) describe_matrices(base, in);
  if (BY_TMA) show_copies_to_matmuls();
  __syncthreads();

  if (SUMMING_WARPS && warp >= WARPS + COPYING_WARPS) {
    Ring ring = {base};
    for_each_tile(plan, m, [&](const Tile&, int, int steps) {
      _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
        ring.full().wait(ring.parity);
        UNROLLED(pass, ceil_div(ROWS / 8 * RUNS, SUMMING_WARPS ? SUMMING_WARPS : 1)) {
          const unsigned at = pass * SUMMING_WARPS + warp - WARPS - COPYING_WARPS;
          sum_rows(ring.stage(), at % (ROWS / 8), at / (ROWS / 8));
        }
        if (!IN_WARP) show_copies_to_matmuls();
        __syncwarp();
        if (LANE == 0) ring.summed().arrive();
        ring.advance();
      }
    });
  } else if (warp >= WARPS) {
    if (IS_LARGE) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    Ring ring = {base};
    for_each_tile(plan, m, [&](const Tile& tile, int begin, int steps) {
      _Pragma("unroll 1") for (int step = begin; step < begin + steps; step++) {
        ring.empty().wait(ring.parity ^ 1);
        copy_step(ring, in, tile, step);
        ring.full().arrive_after_copies();
        // More bytes in flight would only delay the first.
        if (ROWS <= 32) limit_copies<ceil_div(36 << 10, STAGE_BYTES)>();
        ring.advance();
      }
    });
    asm volatile("cp.async.wait_all;" : : : "memory");
  } else {
    if (IS_LARGE) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    if (TABLE_BYTES) {
      fill_table(base + TABLE);
      meet(1, CONSUMERS);
    }
    Consumer consumer(base, warp);
    if (IS_PREPARED) await_earlier_launch();
    if (MEETS_EARLY) await_cluster();
    for_each_tile(plan, m, [&](const Tile& tile, int begin, int steps) {
      const float initial = MATRICES && plan.is_lost ? __int_as_float(0x7fffffff) : 0;
      UNROLLED(slice, SLICES) UNROLLED(at, SUMS) consumer.sums[slice][at] = initial;
      settle(consumer.sums);
      const int* const groups = facts + tile.matrix * (K + 1ll);
      const bool is_uneven = IS_SORTED && steps && __shfl_sync(~0u, groups[K], 0);
      if (is_uneven) consumer.add_uneven_steps(in, tile, groups, begin, steps);
      else consumer.add_steps(steps);
      consumer.finish(in, tile);
    });
  }
  if (MEETS_EARLY && warp >= WARPS) await_cluster();
}
