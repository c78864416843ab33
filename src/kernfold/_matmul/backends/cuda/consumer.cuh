// The warps that multiply. There are three fast loops over the steps of a tile, of which a kernel has one.

// Eight rows and 64 bytes of x, as the right operand of mma.
INLINED void load_x(unsigned (&words)[4], unsigned stage, int eight, int byte) {
  load_matrices(words, stage + XPanels::at(LANE % 8, byte / 16 + LANE / 8, 8 * eight));
}

// The sums of eight rows of 16-bit x over a run, as their product with ones. For 4-bit codes it also reorders them.
INLINED void sum_rows(unsigned stage, int eight, int run) {
  const Pair one = twice(1), ones[2] = {one, one};
  const unsigned first = stage + 1024 * eight + 2 * RUN * run / 128 * XPanels::BYTES;
  const auto row = [&](int at) { return first + XPanels::at(LANE % 8, RUN * run / 8 % 8 + 4 * at + LANE / 8); };
  unsigned words[ceil_div(RUN, 32)][4];
  float sums[4] = {};
  UNROLLED(at, RUN / 32) load_matrices(words[at], row(at));
  UNROLLED(at, RUN / 32) {
    const unsigned* const own = words[at];
    multiply_in_warp(sums, own, ones);
    if (BITS == 4)
      store_matrices(row(at), picked(own[0], own[1], 0x5410), picked(own[0], own[1], 0x7632),
                     picked(own[2], own[3], 0x5410), picked(own[2], own[3], 0x7632));
  }
  if (LANE % 4 == 0) shared<float>(stage + FACTS + 4 * (run * ROWS + 8 * eight + LANE / 4)) = sums[0] + sums[2];
}

// A thread has, for each slice and each 8 rows, two rows of its first column and then those of its second.
struct Consumer {
  Ring ring;
  // The thread's first column in the tile, and the offsets of the rows of codes that it names to `load_transposed`.
  unsigned first, codes[SLICES];
  const unsigned warp;
  float sums[SLICES][SUMS];

  INLINED Consumer(unsigned base, int warp) : ring{base}, warp(warp) {
    if (warp / 4) pass_turn();
    // Through a shuffle, they stay in registers. The compiler would otherwise compute them again in every step.
    first = __shfl_sync(~0u, 16 * SLICES * (warp % TEAM_WARPS) + LANE / 4 * 2, LANE);
    UNROLLED(slice, SLICES) {
      codes[slice] = CODES + CodePanels::at(8 * WORDS * team() + row_to_load(), SLICES * (warp % TEAM_WARPS) + slice);
      codes[slice] = SLICES == 2 && slice ? codes[0] ^ 16 : __shfl_sync(~0u, codes[slice], LANE);
    }
  }

  INLINED unsigned team() const { return TEAMS == 1 ? 0 : warp / TEAM_WARPS; }
  // The team's part of the stage's x.
  INLINED unsigned own_x() const { return ring.stage() + team() * ROWS * TEAM_DEPTH * X_SIZE; }

  // Warpgroups that wait for their own matmuls start them in turns. Otherwise they would fall into step, and leave the
  // tensor cores idle together.
  static constexpr bool TAKES_TURNS = IS_ROUNDED && SLICES == 2 && WARPS == 8;
  INLINED void await_turn() const {
    if (TAKES_TURNS) meet(2 + warp / 4, 256);
  }
  INLINED void pass_turn() const {
    if (TAKES_TURNS) signal(2 + (warp / 4 ^ 1), 256);
  }

  INLINED unsigned table() const { return ring.base + TABLE + 4 * LANE; }
  INLINED int column(int slice) const { return first + 16 * slice; }

  template <typename T> INLINED Two<T> of_run(int part, int run, int slice) const {
    return load_two<T>(ring.stage() + part + ((team() * TEAM_RUNS + run) * COLUMNS + column(slice)) * sizeof(T));
  }

  // The 32 bytes of each row of x from this one on.
  INLINED unsigned long long x_from(int byte) const {
    unsigned long long descriptor = 0x4000004000010000ull | (own_x() >> 4 & 0x3fff);
    asm("" : "+l"(descriptor));  // The compiler then adds to it, where it would build each anew.
    return descriptor + (byte / 128 * ROWS * 8 + byte % 128 / 16);
  }

  INLINED void load(unsigned (&words)[WORDS], int slice) const {
    const unsigned row = ring.stage() + codes[slice];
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
    const unsigned facts = ring.stage() + FACTS + 4 * ((team() * TEAM_RUNS + run) * ROWS + at / 4 * 8 + LANE % 4 * 2);
    const float scale = scale_of(of_run<Scale>(SCALES, run, slice), at / 2 % 2) * UNIT;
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
      UNROLLED(run, TEAM_RUNS) {
        float partial[SLICES][SUMS] = {};
        if (!SCALES_SUMS) UNROLLED(slice, SLICES) read_groups(groups[slice], run, slice);
        UNROLLED(at, RUN / 16) {
          const int k = run * RUN + 16 * at;
          if (k % 32 == 0) UNROLLED(eight, ROWS / 8) load_x(x[eight], own_x(), eight, 2 * k);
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
      UNROLLED(batch, TEAM_DEPTH / 16 / BATCH) {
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
      UNROLLED(slice, SLICES) UNROLLED(run, TEAM_RUNS) {
        unsigned operands[CHAIN][4];
        UNROLLED(at, CHAIN) unscaled(operands[at], words[slice] + (run * CHAIN + at) * DEEP * BITS / 64, table());
        settle(operands), settle(partial);
        await_turn();
        begin_matmuls();
        UNROLLED(at, CHAIN) multiply(partial, operands[at], x_from(32 * (run * CHAIN + at)), at > 0);
        commit_matmuls();
        pass_turn();
        const bool has_next = run == TEAM_RUNS - 1 && slice + 1 < SLICES;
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
        load_transposed(words, ring.stage() + codes[slice] + 32 * part * CodePanels::PITCH);
        const long long first = (long long)tile.matrix * GROUPS * N + min(tile.column + column(slice), N - 2);
        const int top = step * DEPTH + team() * TEAM_DEPTH + 256 / BITS * part;
        Pair operands[16 / BITS][4];
        UNROLLED(at, 16 / BITS) UNROLLED(own, 4) {
          const int k = top + 16 * at + own / 2 * 8 + LANE % 4 * 2 + own % 2;
          const unsigned group = groups[min(k, K - 1)];
          const long long place = first + (long long)min(group, GROUPS - 1u) * N;
          Group both[2];
          const auto zeros = ELEMENT == INTEGER ? *(const Two<Zero>*)(in.zeros + place) : Two<Zero>{};
          UNROLLED(side, 2) both[side].read(*(const Two<Scale>*)(in.scales + place), zeros, side);
          Pair found[4];
          decode(found, words + at * BITS / 4, both, table());
          UNROLLED(side, 2) {
            Pair& pair = operands[at][own / 2 * 2 + side];
            const Pair weights = group < GROUPS ? found[own / 2 * 2 + side] : ~0u;  // A row in no group is NaN.
            pair = own % 2 ? picked(pair, weights, 0x7610) : weights;
          }
        }
        // `sum_rows` has reordered x.
        if (SUMMING_WARPS && BITS == 4) for (auto& own : operands) UNROLLED(side, 2) {
          const Pair low = own[side], high = own[2 + side];
          own[side] = picked(low, high, 0x5410), own[2 + side] = picked(low, high, 0x7632);
        }
        UNROLLED(eight, ROWS / 8) UNROLLED(at, 16 / BITS) {
          if (at % 2 == 0) load_x(x, own_x(), eight, 512 / BITS * part + 32 * at);
          multiply_in_warp(sums[slice] + 4 * eight, operands[at], x + at % 2 * 2);
        }
      }
      __syncwarp();
      release(ring.empty());
      ring.advance();
    }
  }

  INLINED static void store(const Operands& in, const Tile& tile, int column, int eight, float4 four) {
    const int at = tile.column + column, row = tile.top + LANE % 4 * 2;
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
    if (ADDENDS == 1) {
      UNROLLED(eight, ROWS / 8) UNROLLED(slice, SLICES) store(in, tile, column(slice), eight, four(slice, eight));
      return;
    }
    const unsigned rank = blockIdx.x % SPLITS;
    const auto place = [&](int own, int addend) {
      return ring.base + PARTIALS + 512 * (own * ADDENDS + addend) + 16 * LANE;
    };
    // The place must be free of the last tile's sums, or of the stages. A block with splits has only one tile.
    if (SPLITS == 1) meet(1, CONSUMERS);
    else if (!HAS_ROOM) signal_cluster(), await_cluster();
    UNROLLED(eight, ROWS / 8) UNROLLED(slice, SLICES) {
      const unsigned patch = eight * COLUMNS / 16 + warp % TEAM_WARPS * SLICES + slice;
      const unsigned target = place(patch / SPLITS, rank * TEAMS + team());
      if (patch % SPLITS == rank) shared<float4>(target) = four(slice, eight);
      else send_to_block(patch % SPLITS, target, ring.received(), four(slice, eight));
    }
    meet(1, CONSUMERS);
    if (SPLITS > 1) ring.received().wait(0);
    UNROLLED(pass, ceil_div(PATCHES, SPLITS * WARPS)) {
      const unsigned own = pass * WARPS + warp, patch = own * SPLITS + rank;
      if (PATCHES % (SPLITS * WARPS) && patch >= PATCHES) break;
      float4 total = {};
      UNROLLED(addend, ADDENDS) {
        const float4 part = shared<float4>(place(own, addend));
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
      store(in, tile, patch * 16 % COLUMNS + LANE / 4 * 2, patch * 16 / COLUMNS, total);
    }
  }
};
