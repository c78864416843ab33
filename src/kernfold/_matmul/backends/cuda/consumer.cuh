// The warps that multiply. There are three fast loops over the steps of a tile, of which a kernel has one.

// Eight rows and 64 bytes of x, as the right operand of mma.
INLINED void load_x(unsigned (&words)[4], unsigned stage, int eight, int byte) {
  load_matrices(words, stage + XPanels::at(LANE % 8, byte / 16 + LANE / 8, 8 * eight));
}

// The sums of eight rows of 16-bit x over each run, as their product with ones.
INLINED void sum_rows(unsigned stage, int eight) {
  const Pair one = twice(1), ones[4] = {one, one, one, one};
  UNROLLED(run, RUNS) {
    float sums[4] = {};
    UNROLLED(at, RUN / 32) {
      unsigned words[4];
      load_x(words, stage + 1024 * eight, 0, 2 * RUN * run + 64 * at);
      multiply_in_warp(sums, ones, words), multiply_in_warp(sums, ones, words + 2);
    }
    if (LANE < 4) shared<float2>(stage + FACTS + 4 * (run * ROWS + 8 * eight + 2 * LANE)) = {sums[0], sums[1]};
  }
  __syncwarp();
}

// A thread has, for each slice and each 8 rows, two rows of its first column and then those of its second.
struct Consumer {
  Ring ring;
  // The thread's first column in the tile, and the offset of the row of codes that it names to `load_transposed`.
  unsigned first, codes;
  const unsigned warpgroup;
  float sums[SLICES][SUMS];

  INLINED Consumer(unsigned base, int warp) : ring{base}, warpgroup(warp / 4) {
    if (warpgroup) pass_turn();
    // Through a shuffle, they stay in registers. The compiler would otherwise compute them again in every step.
    first = __shfl_sync(~0u, 16 * SLICES * warp + LANE / 4 * 2, LANE);
    codes = __shfl_sync(~0u, CODES + CodePanels::at(row_to_load(), SLICES * warp), LANE);
  }

  // Warpgroups that wait for their own matmuls start them in turns. Otherwise they would fall into step, and leave the
  // tensor cores idle together.
  static constexpr bool TAKES_TURNS = IS_ROUNDED && SLICES == 2 && WARPS == 8;
  INLINED void await_turn() const {
    if (TAKES_TURNS) meet(2 + warpgroup, 256);
  }
  INLINED void pass_turn() const {
    if (TAKES_TURNS) signal(2 + (warpgroup ^ 1), 256);
  }

  INLINED unsigned table() const { return ring.base + TABLE + 4 * LANE; }
  INLINED int column(int slice) const { return first + 16 * slice; }

  template <typename T> INLINED Two<T> of_run(int part, int run, int slice) const {
    return load_two<T>(ring.stage() + part + (run * COLUMNS + column(slice)) * sizeof(T));
  }

  // The 32 bytes of each row of x from this one on.
  INLINED unsigned long long x_from(int byte) const {
    return 0x40000040ull << 32 | (ring.stage() >> 4 & 0x3fff) + (1 << 16 | byte / 128 * ROWS * 8 + byte % 128 / 16);
  }

  INLINED void load(unsigned (&words)[WORDS], int slice) const {
    const unsigned row = ring.stage() + (codes ^ 16 * slice);
    UNROLLED(at, WORDS / 4) load_transposed(words + 4 * at, row + 32 * at * CodePanels::PITCH);
  }

  INLINED void acquire() const {
    (SUMMING_WARPS ? ring.summed() : ring.full()).wait(ring.parity);
    if (!SUMMING_WARPS && !X_BY_TMA && !IN_WARP) show_copies_to_matmuls();
  }

  INLINED static void release(Barrier empty) {
    if (LANE == 0) empty.arrive();
  }

  INLINED float scaled(float sum, float total, int run, int slice, int at) const {
    const unsigned facts = ring.stage() + FACTS + 4 * (run * ROWS + at / 4 * 8 + LANE % 4 * 2);
    const float scale = widened(of_run<Scale>(SCALES, run, slice).of[at / 2 % 2]) * UNIT;
    if (X_SUMS) {
      const float zero = fmaf(widened(of_run<Zero>(ZEROS, run, slice).of[at / 2 % 2]), 1 / UNIT, BIAS);
      sum = fmaf(-zero, load_two<float>(facts).of[at % 2], sum);
    }
    if (!IS_ROUNDED) return fmaf(sum, scale, total);
    return fmaf(sum * scale, load_two<float>(facts + 4 * X_SUMS * RUNS * ROWS).of[at % 2], total);
  }

  INLINED void read_groups(Group (&groups)[2], int run, int slice) const {
    UNROLLED(own, 2) groups[own].read(of_run<Scale>(SCALES, run, slice), of_run<Zero>(ZEROS, run, slice), own);
  }

#if IN_WARP
  // wgmma takes about as long for 8 rows as for 48, so for the fewest rows each warp multiplies on its own.
  INLINED void add_steps(int steps) {
    _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
      acquire();
      unsigned words[SLICES][WORDS], x[ROWS / 8][4];
      Group groups[SLICES][2];
      UNROLLED(slice, SLICES) load(words[slice], slice);
      UNROLLED(run, RUNS) {
        float partial[SLICES][SUMS] = {};
        if (!SCALES_SUMS) UNROLLED(slice, SLICES) read_groups(groups[slice], run, slice);
        UNROLLED(at, RUN / 16) {
          const int k = run * RUN + 16 * at;
          if (k % 32 == 0) UNROLLED(eight, ROWS / 8) load_x(x[eight], ring.stage(), eight, 2 * k);
          UNROLLED(slice, SLICES) {
            Pair operand[4];
            if (SCALES_SUMS) unscaled(operand, words[slice] + k * BITS / 64, table());
            else decode(operand, words[slice] + k * BITS / 64, groups[slice], table());
            UNROLLED(eight, ROWS / 8)
              multiply_in_warp((SCALES_SUMS ? partial : sums)[slice] + 4 * eight, operand, x[eight] + k % 32 / 8);
          }
        }
        if (SCALES_SUMS) UNROLLED(slice, SLICES) UNROLLED(at, SUMS)
          sums[slice][at] = scaled(partial[slice][at], sums[slice][at], run, slice, at);
      }
      __syncwarp();
      release(ring.empty());
      ring.advance();
    }
  }
#elif !SCALES_SUMS
  // Each batch of weights is decoded while the one before is multiplied.
  INLINED void add_steps(int steps) {
    constexpr int BATCH = 2;
    Barrier previous;
    Pair operands[2][BATCH][SLICES][4];
    _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
      acquire();
      unsigned words[SLICES][WORDS];
      Group groups[SLICES][2];
      UNROLLED(slice, SLICES) load(words[slice], slice);
      UNROLLED(batch, DEPTH / 16 / BATCH) {
        UNROLLED(at, BATCH) UNROLLED(slice, SLICES) {
          const int k = 16 * (BATCH * batch + at);
          if (k % RUN == 0) read_groups(groups[slice], k / RUN, slice);
          decode(operands[batch % 2][at][slice], words[slice] + k * BITS / 64, groups[slice], table());
        }
        settle(operands[batch % 2]);
        begin_matmuls();
        UNROLLED(at, BATCH) UNROLLED(slice, SLICES)
          multiply(sums[slice], operands[batch % 2][at][slice], x_from(32 * (BATCH * batch + at)), true);
        commit_matmuls();
        await_matmuls<1>();
        if (batch == 0 && step) release(previous);
      }
      previous = ring.empty();
      ring.advance();
    }
    await_matmuls<0>();
    settle(sums);
    if (steps) release(previous);
  }
#else
  // With one group, scales wait until the end. Until then the sums of integers are held as their bits.
  INLINED static float plus(float total, float sum) { return total + sum; }
  INLINED static float plus(float total, int sum) { return __int_as_float(__float_as_int(total) + sum); }

  // Codes are multiplied as they are, and each run's sum is scaled and added in float32. That also keeps the chains of
  // fp8 products short, which tensor cores add with only 14 bits.
  INLINED void add_steps(int steps) {
    constexpr bool IS_DEFERRED = IS_ROUNDED && GROUPS == 1;
    constexpr int CHAIN = RUN / DEEP;
    Partial partial[SUMS] = {};
    _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
      acquire();
      unsigned words[SLICES][WORDS];
      load(words[0], 0);
      UNROLLED(slice, SLICES) UNROLLED(run, RUNS) {
        unsigned operands[CHAIN][4];
        UNROLLED(at, CHAIN) unscaled(operands[at], words[slice] + (run * CHAIN + at) * DEEP * BITS / 64, table());
        settle(operands), settle(partial);
        await_turn();
        begin_matmuls();
        UNROLLED(at, CHAIN) multiply(partial, operands[at], x_from(32 * (run * CHAIN + at)), at > 0);
        commit_matmuls();
        pass_turn();
        const bool has_next = run == RUNS - 1 && slice + 1 < SLICES;
        if (has_next && IS_DEFERRED) load(words[slice + 1], slice + 1);
        await_matmuls<0>();
        settle(partial);
        UNROLLED(at, SUMS) {
          float& total = sums[slice][at];
          total = IS_DEFERRED ? plus(total, partial[at]) : scaled(partial[at], total, run, slice, at);
        }
        if (has_next && !IS_DEFERRED) load(words[slice + 1], slice + 1);
      }
      if (IS_DEFERRED && step == steps - 1) UNROLLED(slice, SLICES) UNROLLED(at, SUMS) {
        float& total = sums[slice][at];
        total = scaled(ELEMENT == INTEGER ? __float_as_int(total) : total, 0, 0, slice, at);
      }
      __syncwarp();
      release(ring.empty());
      ring.advance();
    }
  }
#endif

  // With uneven groups a run has no one scale. Each weight then reads its own from global memory, which is far slower.
  INLINED void add_uneven_steps(const Operands& in, const Tile& tile, const int* groups, int begin, int steps) {
    _Pragma("unroll 1") for (int step = begin; step < begin + steps; step++) {
      acquire();
      _Pragma("unroll 1") for (int part = 0; part < WORDS / 4; part++) UNROLLED(slice, SLICES) {
        unsigned words[4], x[4];
        load_transposed(words, ring.stage() + (codes ^ 16 * slice) + 32 * part * CodePanels::PITCH);
        const long long first = (long long)tile.matrix * GROUPS * N + min(tile.column + column(slice), N - 2);
        Pair operands[16 / BITS][4];
        UNROLLED(at, 16 / BITS) UNROLLED(own, 4) {
          const int k = step * DEPTH + 256 / BITS * part + 16 * at + own / 2 * 8 + LANE % 4 * 2 + own % 2;
          const unsigned group = groups[min(k, K - 1)];
          const long long place = first + (long long)min(group, GROUPS - 1u) * N;
          Group both[2];
          UNROLLED(side, 2) both[side].read(*(const Two<Scale>*)(in.scales + place),
                                            ELEMENT == INTEGER ? *(const Two<Zero>*)(in.zeros + place) : Two<Zero>{}, side);
          Pair found[4];
          decode(found, words + at * BITS / 4, both, table());
          UNROLLED(side, 2) {
            Pair& pair = operands[at][own / 2 * 2 + side];
            const Pair weights = group < GROUPS ? found[own / 2 * 2 + side] : ~0u;  // A row in no group is NaN.
            pair = own % 2 ? picked(pair, weights, 0x7610) : weights;
          }
        }
        UNROLLED(eight, ROWS / 8) UNROLLED(at, 16 / BITS) {
          if (at % 2 == 0) load_x(x, ring.stage(), eight, 512 / BITS * part + 32 * at);
          multiply_in_warp(sums[slice] + 4 * eight, operands[at], x + at % 2 * 2);
        }
      }
      __syncwarp();
      release(ring.empty());
      ring.advance();
    }
  }

  INLINED void store(const Operands& in, const Tile& tile, int slice, int eight, float4 four) const {
    const int at = tile.column + column(slice), row = tile.top + LANE % 4 * 2;
    if (N % COLUMNS && at >= N) return;
    if (SCALE == E4M3 && tile.matrix >= 0) {
      float2 whole = *(const float2*)(in.tensor_scale + (long long)tile.matrix * N + at);
      whole = {whole.x * HEADROOM, whole.y * HEADROOM};
      four = {four.x * whole.x, four.y * whole.x, four.z * whole.y, four.w * whole.y};
    }
    UNROLLED(own, 2) if (8 * eight + own < tile.end - row) {
      Byte* const target = in.out + ((long long)row * N + at) * OUT_SIZE + (long long)(8 * eight + own) * N * OUT_SIZE;
      const float2 both = own ? float2{four.y, four.w} : float2{four.x, four.z};
      if (OUT_SIZE == 4) *(float2*)target = both;
      else *(Pair*)target = rounded<OUT_IS_BF16>(both.x, both.y);
    }
  }

  INLINED float4 four(int slice, int eight) const {
    const float* const own = sums[slice] + 4 * eight;
    return {own[0], own[1], own[2], own[3]};
  }

  INLINED void finish(const Operands& in, const Tile& tile) {
    if (SPLITS == 1) {
      UNROLLED(eight, ROWS / 8) UNROLLED(slice, SLICES) store(in, tile, slice, eight, four(slice, eight));
      return;
    }
    // A block with splits has only one tile, so its stages are free once all its warps are here.
    meet(1, CONSUMERS);
    const auto place = [&](int number) { return ring.base + 16 * (number * CONSUMERS + threadIdx.x); };
    UNROLLED(at, ROWS / 8 * SLICES) shared<float4>(place(at)) = four(at % SLICES, at / SLICES);
    meet_cluster();
    for (int at = (blockIdx.x + threadIdx.x / 32) % SPLITS; at < ROWS / 8 * SLICES; at += SPLITS) {
      float4 parts[SPLITS], total = {};
      UNROLLED(rank, SPLITS) parts[rank] = load_from_block(place(at), rank);
      for (const float4& part : parts) total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      store(in, tile, at % SLICES, at / SLICES, total);
    }
    // No block may leave while another reads its memory.
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" : : : "memory");
  }
};
