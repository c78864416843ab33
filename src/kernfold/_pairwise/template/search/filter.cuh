// Exact top-k of wide points by filter and refine. One 16-bit matmul, with a bound on its error, rules out nearly every
// pair, and the others are computed as the formula is written.
//
//   v[i, j] = a[j] (x[i] . y[j]) + b[j]      -2 and |y[j]|^2 for a distance, 1 / |y[j]| and 0 for a cosine
//   a pair is a candidate unless v[i, j] - error > (the k-th least v[i, :] so far) + error
//
// A block takes 16 rows for each warp, and a split of the columns. Lane 4 g + t has two rows, and of each 8 columns
// 2 t and 2 t + 1. It keeps its own candidates, and the four lanes of a row meet only for the threshold and at the end.
// `__init__.py` writes the constants in capitals that are not defined here, and the functions of the formula.

constexpr int K_OF_A_LANE = (K + 3) / 4, ROWS = 16 * WARPS;
constexpr bool HOLDS_ROWS = PADDED <= 128;
// The words of 32 bits that mark a lane's candidates in one row of a tile.
constexpr int MASKS = COLUMNS / 128;
constexpr int MAX_RECORDS = K == 1 ? 16 : 48 + 6 * K_OF_A_LANE;
constexpr float LARGEST = 0x1.fffffep127f;

#ifdef __CUDA_ARCH__
// A GPU's NaN has no sign, so it does not count as negative.
INLINED unsigned with_sign_of(float value, unsigned signs) { return __funnelshift_l(__float_as_uint(value), signs, 1); }
#endif

struct Shared {
  Stage stages[STAGES];
  Frame frame;
  Ring ring;
  Entry queues[WARPS][32], best[ROWS][K];
  float of_rows[ROWS][ROW_VALUES], of_warps[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A key is what the filter ranks by: the distance, or a[j] (x[i] . y[j]), scaled, and signed so that less is better.
struct Keys {
  float sign, unit;
  float floor;  // of their errors, for what underflows
  float rounding, reach;  // at most, of the columns
};

// What a lane knows of one of its rows.
struct Row {
  float reach, squares, rounding;  // `reach` is NaN if the row is wild
  // The least bounds that the lane has seen. Those of all four lanes together are K or more.
  float least[K_OF_A_LANE];
  // A pair is not among the results if its v, less the error of a dot product, is above this.
  float cut = INFINITY;

  INLINED float dot_error(float column_reach, const Keys& keys) const {
    const float share = 1.02f * (MATMUL_ERROR + SUM_ERROR + rounding + keys.rounding);
    return IS_DISTANCE || !reach ? 0 : fmaf(share * reach, column_reach, keys.floor);
  }

  // How far a squared distance as written and the matmul's can be apart, if either is this key.
  INLINED float distance_error(float key, const Keys& keys) const {
    const float squared = fmaxf(key * keys.sign, 0), other = fminf(1.1f * (reach + fast_sqrt(squared)), keys.reach);
    const float sums = 2 * MATMUL_ERROR * reach * other + SUM_ERROR * ((squares + other * other) / 4 + squared);
    if (!IS_ROUNDED) return 1.02f * sums + keys.floor;
    // Rounding moves each point, and so their distance, by a share of its reach.
    const float moved = rounding * reach + keys.rounding * other;
    return 1.02f * (sums + moved * (2 * fast_sqrt(squared + sums) + moved)) + keys.floor;
  }

  // The least or the greatest key that v may stand for, and the greatest v that a key may give.
  INLINED float key_of(float v, float side, const Keys& keys) const {
    return IS_DISTANCE ? v + keys.sign * squares + side * distance_error(v + keys.sign * squares, keys) : v;
  }
  INLINED float v_of(float key, const Keys& keys) const {
    return IS_DISTANCE ? key + distance_error(key, keys) - keys.sign * squares : key;
  }

  INLINED void note(float bound) {
    UNROLLED(at, K_OF_A_LANE) {
      const float held = least[at];
      least[at] = fminf(held, bound), bound = fmaxf(held, bound);
    }
  }

  // At least the K-th least bound of the row. At the end, the lanes first drop those that they have beyond K.
  INLINED float kth(bool is_last) {
    if (K == 1) return across(4, least[0], LEAST);
    for (int surplus = is_last ? 4 * K_OF_A_LANE - K : 0;; surplus--) {
      const float greatest = across(4, least[K_OF_A_LANE - 1], GREATEST);
      if (!surplus) return greatest;
      if (across(4, least[K_OF_A_LANE - 1] == greatest ? LANE : 32, LEAST) != LANE) continue;
      UNROLLED(at, K_OF_A_LANE - 1) least[K_OF_A_LANE - 1 - at] = least[K_OF_A_LANE - 2 - at];
      least[0] = -INFINITY;
    }
  }
};

// Some of a lane's candidates in one row: bit 31 - u marks column `first()` + 8 (u / 2) + u % 2.
struct Record {
  float low;  // their least v, less the error of a dot product; -inf if one is wild
  unsigned first_and_row, mask;

  INLINED int first() const { return first_and_row & ~1; }
  INLINED bool is_second() const { return first_and_row & 1; }
  INLINED int take() {
    const int u = 32 - __ffs(mask);
    mask &= mask - 1;
    return first() + u / 2 * 8 + u % 2;
  }
};

// Where in its block a lane's row r is. Few rows are spread over all the warps.
INLINED int place(int r) { return (8 * r + LANE / 4) * WARPS + threadIdx.x / 32; }

// Computes the warp's candidates as written, shared out evenly among its lanes, and puts them into their rows' lists.
template <typename Term> INLINED void refine(const Record* records, int left, int top, Shared& shared, Term term) {
  Entry* const queue = shared.queues[threadIdx.x / 32];
  for (Record record = {};;) {
    int through = left;
    UNROLLED(bit, 5) {
      const int earlier = __shfl_sync(EVERY_LANE, through, (LANE - (1 << bit)) & 31);
      through += LANE >> bit ? earlier : 0;
    }
    const int total = __shfl_sync(EVERY_LANE, through, 31), start = through - left, stop = min(through, 32);
    if (!total) return;
    _Pragma("unroll 1") for (int at = start; at < stop; at++, left--) {
      while (!record.mask) record = *records++;
      queue[at] = (Entry)place(record.is_second()) << 32 | record.take();
    }
    __syncwarp();
    const int row = LANE < total ? queue[LANE] >> 32 : place(0), j = queue[LANE];
    const Entry found = LANE < total ? entry(term(top + row, j), j) : MISSING;
    const bool enters = found < shared.best[row][K - 1];
    if (K == 1 && enters) atomicMin(shared.best[row], found);
    for (unsigned lanes = K == 1 ? 0 : __ballot_sync(EVERY_LANE, enters); lanes;) {
      const int chosen = __shfl_sync(EVERY_LANE, row, __ffs(lanes) - 1);
      List list;
      list.read(shared.best[chosen]);
      list.take(row == chosen ? found : MISSING);
      list.write(shared.best[chosen]);
      lanes &= __ballot_sync(EVERY_LANE, row != chosen);
    }
    __syncwarp();
  }
}

// What a block searches.
struct Work {
  const X* x;
  const Y* y;
  const Packed* packed;
  int rows, top;
  int start, first, last;  // the first column of the pass, and the block's own
  const Entry* before;  // the results of earlier passes
  Entry* lists;  // for the block's results, if they are yet to be merged
  int splits;
  // With several splits, K ranks for each row. Each is that of a term of its own, so the greatest bounds the K-th.
  unsigned* ranks;
  int split;
};

// describe(values, i) fills in the row's values, and gives the sign of its terms' slope, or NaN if the row is wild.
// bound(values, key) is the term at a key. keep(i, j) and term(i, j) are as written.
// store(i, slot, term, j) writes a result.
template <typename Describe, typename Bound, typename Factor, typename Keep, typename Term, typename Store>
INLINED void filter_and_refine(
    const Work work, Describe describe, Bound bound, Factor factor, Keep keep, Term term, Store store) {
  Shared& shared = *(Shared*)tiles;
  const int t = threadIdx.x % 4, last = work.last, height = min(work.rows - work.top, ROWS);
  const auto is_real = [&](int r) { return place(r) < height; };
  const auto row_at = [&](int place) { return work.top + min(place, height - 1); };
  const int rows[] = {row_at(place(0)), row_at(place(1))};
  const auto component = [&](int step, int chunk) { return 32 * (CHUNKS * step + chunk) + 8 * t; };
  // Short of registers, the compiler would work these out again in every step.
  const X* row_vectors[] = {work.x + (long long)rows[0] * WIDTH, work.x + (long long)rows[1] * WIDTH};
  if (IS_PACKED && !HOLDS_ROWS) UNROLLED(r, 2) SETTLED("+l", row_vectors[r]);

  Eight<X> raw[HOLDS_ROWS ? STEPS : 1][CHUNKS][2];
  const auto load_rows = [&](int step) {
    UNROLLED(r, 2) UNROLLED(chunk, CHUNKS)
      raw[HOLDS_ROWS ? step : 0][chunk][r].load(row_vectors[r], component(step, chunk));
  };
  UNROLLED(step, HOLDS_ROWS ? STEPS : 1) load_rows(step);

  // Open the feed, and find the units and the sign of the keys.
  Keys keys = {1, 1, 0, IS_ROUNDED * 0x1p-11f, INFINITY};
#if IS_PACKED
  const unsigned count = (last - work.first - 1) / COLUMNS + 1;
  const Tile* const source = &work.packed->tiles[0] + (work.first - work.start) / COLUMNS;
  FromTiles feed{shared.stages, shared.ring, source, count * STEPS};
  feed.open();
  if (IS_ROUNDED) {
    Extremes extremes = {};
    for (unsigned at = threadIdx.x; at < count * (COLUMNS / 8); at += 32 * WARPS) {
      const Extremes group = source[at / (COLUMNS / 8)].facts.groups[at % (COLUMNS / 8)];
      extremes = {fmaxf(extremes.reach, group.reach), fmaxf(extremes.rounding, group.rounding)};
    }
    shared.frame.copy(work.packed->frame);
    keys.rounding = greatest_in_block(shared.of_warps, extremes.rounding);
    if (IS_DISTANCE) keys.reach = greatest_in_block(shared.of_warps, extremes.reach);
  }
#else
  InPlace<Factor> feed{shared.stages, shared.frame, work.y, unsigned(work.first), last, factor};
  feed.open();
  const Y* const own_columns = work.y + (long long)work.first * WIDTH;
  if (IS_ROUNDED)
    shared.frame.choose(work.x + (long long)work.top * WIDTH, height, own_columns, last - work.first, shared.of_warps);
#endif
  const float scale = shared.frame.scale_of(0), both_scales = scale * shared.frame.scale_of(1);
  const float slope = threadIdx.x < ROWS ? describe(shared.of_rows[threadIdx.x], row_at(threadIdx.x)) : 0;
  keys.sign = greatest_in_block(shared.of_warps, slope < 0) ? -1 : 1;
  keys.unit = 1 / both_scales, keys.floor = (HAS_FACTORS ? 0x1p-46f : 0x1p-110f) * fmaxf(both_scales, 1);
  const auto bound_in = [&](int row, float key) {
    const float unscaled = key * keys.sign * keys.unit;
    return bound(shared.of_rows[row], IS_DISTANCE && unscaled < 0 ? 0 : unscaled);
  };
  if (threadIdx.x < ROWS) {
    const float ends[] = {bound_in(threadIdx.x, -LARGEST), bound_in(threadIdx.x, LARGEST)};
    shared.of_rows[threadIdx.x][0] = slope * keys.sign >= 0 && ends[0] <= ends[1];
  }
  for (int at = threadIdx.x; at < ROWS * K; at += 32 * WARPS) shared.best[at / K][at % K] = MISSING;
  __syncthreads();

  // Measure the rows, and keep them in registers if they fit.
  uint4 held[HOLDS_ROWS ? STEPS : 1][CHUNKS][2];
  Row state[2];
  UNROLLED(r, 2) {
    Measure measure;
    if constexpr (HOLDS_ROWS) {
      UNROLLED(step, STEPS) UNROLLED(chunk, CHUNKS)
        held[step][chunk][r] = measure.convert(raw[step][chunk][r], component(step, chunk), shared.frame, scale);
    } else {
      constexpr int AT_ONCE = 32 / sizeof(X);
      for (int c = 8 * t; c < PADDED; c += 32 * AT_ONCE) {
        Eight<X> some[AT_ONCE];
        UNROLLED(at, AT_ONCE) some[at].load(row_vectors[r], c + 32 * at, true);
        UNROLLED(at, AT_ONCE) if (c + 32 * at < PADDED) measure.convert(some[at], c + 32 * at, shared.frame, scale);
      }
    }
    measure.join<X>();
    state[r].reach = shared.of_rows[place(r)][0] && measure.is_tame(scale) ? measure.reach() : NAN;
    state[r].squares = measure.squares, state[r].rounding = measure.rounding();
    UNROLLED(at, K_OF_A_LANE) state[r].least[at] = INFINITY;
  }

  // At least the row's K-th entry, from its own list, the other splits and the earlier passes.
  const auto worst_known = [&](int r) {
    Entry worst = shared.best[place(r)][K - 1];
    if (work.splits > 1) {
      unsigned rank = 0;
      UNROLLED(at, K_OF_A_LANE) rank = max(rank, __ldcv(work.ranks + (long long)rows[r] * K + min(4 * at + t, K - 1)));
      worst = lesser(worst, (Entry)across(4, rank, GREATEST) << 32 | ~0u);
    }
    return work.before ? lesser(worst, work.before[(long long)rows[r] * K + K - 1]) : worst;
  };

  Record records[MAX_RECORDS];
  int recorded = 0;
  bool has_refined = false, has_news = work.before;
  feed.start();

  for (unsigned tile = work.first;; tile += COLUMNS) {
    const bool is_last = last - tile <= COLUMNS;
    // A known term lowers the threshold to the least key that is strictly worse, which bisection finds.
    // With few rows, hundreds of splits would wait for the same few ranks.
    if (IS_PACKED && has_news) {
      const float terms[] = {with_rank(worst_known(0) >> 32), with_rank(worst_known(1) >> 32)};
      unsigned below[] = {rank_of(-LARGEST), rank_of(-LARGEST)}, above[] = {rank_of(INFINITY), rank_of(INFINITY)};
      _Pragma("unroll 1") for (int bit = 0; bit < 32; bit++) UNROLLED(r, 2) {
        const unsigned middle = below[r] + (above[r] - below[r]) / 2;
        if (bound_in(place(r), with_rank(middle)) > terms[r]) above[r] = middle;
        else below[r] = middle;
      }
      UNROLLED(r, 2) state[r].cut = fminf(state[r].cut, state[r].v_of(with_rank(above[r]), keys));
      has_news = false;
    }

    // Multiply the tile.
    constexpr int UNROLL = HOLDS_ROWS ? STEPS : 1;
    float v[COLUMNS / 2];
    const Facts* facts;
    _Pragma("unroll UNROLL") for (int step = 0; step < STEPS; step++) {
      uint4 a[2 * CHUNKS];
      UNROLLED(chunk, CHUNKS) {
        uint4 two[2];
        UNROLLED(r, 2)
          if (HOLDS_ROWS) two[r] = held[step][chunk][r];
          else two[r] = Measure().convert(raw[0][chunk][r], component(step, chunk), shared.frame, scale);
        a[2 * chunk] = {two[0].x, two[1].x, two[0].y, two[1].y};
        a[2 * chunk + 1] = {two[0].z, two[1].z, two[0].w, two[1].w};
      }
      UNROLLED(at, 8 * CHUNKS) SETTLED("+r", (&a[0].x)[at]);
      UNROLLED(at, COLUMNS / 2) SETTLED("+f", v[at]);
      if (!HOLDS_ROWS) load_rows(step + 1 < STEPS ? step + 1 : 0);
      const Stage& stage = feed.acquire();
      start_products();
      UNROLLED(at, 2 * CHUNKS) UNROLLED(half, MASKS)
        multiply(v + 64 * half, a[at], stage.step, 8 * COLUMNS * at + 1024 * half, step || at);
      commit_products();
      if (step) feed.release();
      feed.overlap();
      await_products<COLUMNS / 2>(v);
      feed.finish();
      facts = &stage.facts;
    }

    const Extremes group = facts->groups[LANE % (COLUMNS / 8)];
    const bool has_wild = !__all_sync(EVERY_LANE, !group.is_wild);
    const float column_reach =
        IS_DISTANCE ? 0 : __uint_as_float(__reduce_max_sync(EVERY_LANE, __float_as_uint(group.reach)));
    UNROLLED(n, COLUMNS / 8) {
      const float2 b = facts->b[4 * n + t], a = HAS_FACTORS ? facts->a[4 * n + t] : float2{1, 1};
      UNROLLED(at, 4)
        v[4 * n + at] = fmaf(v[4 * n + at], IS_DISTANCE ? -2 : (&a.x)[at % 2] * keys.sign, (&b.x)[at % 2]);
    }
    feed.release();
    if (IS_DISTANCE && !__all_sync(EVERY_LANE, keys.sign > 0)) UNROLLED(at, COLUMNS / 2) v[at] = -v[at];

    // Most tiles end here, with nothing under the threshold.
    const auto value = [&](int r, int u) -> float& { return v[u / 2 * 4 + 2 * r + u % 2]; };
    const float errors[] = {state[0].dot_error(column_reach, keys), state[1].dot_error(column_reach, keys)};
    // It is finite, or it would let in the pairs that are left out, whose v is infinite.
    const auto limit = [&](int r) { return state[r].reach >= 0 ? fminf(state[r].cut + errors[r], LARGEST) : NAN; };
    float eighths[2][4 * MASKS], lows[2][MASKS];
    const auto find_least = [&] {
      UNROLLED(r, 2) UNROLLED(u, 32 * MASKS)
        eighths[r][u / 8] = u % 8 ? fminf(eighths[r][u / 8], value(r, u)) : value(r, u);
      UNROLLED(r, 2) UNROLLED(at, 4 * MASKS)
        lows[r][at / 4] = at % 4 ? fminf(lows[r][at / 4], eighths[r][at]) : eighths[r][at];
    };
    find_least();
    // After 1, 2, 4, ... tiles, and after the last, the block tells the other splits what it has found.
    const unsigned done = (tile - work.first) / COLUMNS;
    const bool tells = is_last || (work.splits > 1 && !(done & done + 1));
    bool is_quiet = !has_wild && !tells;
    UNROLLED(r, 2) is_quiet &= !is_real(r) | fminf(lows[r][0], lows[r][MASKS - 1]) > limit(r);
    if (__all_sync(EVERY_LANE, is_quiet)) continue;
    if (HAS_CONDITION) {
      UNROLLED(r, 2) UNROLLED(u, 32 * MASKS)
        if (!keep(rows[r], min(tile + u / 2 * 8 + 2 * t + u % 2, last - 1u))) value(r, u) = INFINITY;
      find_least();
    }

    // Lower the threshold.
    float highs[2], margins[2];
    UNROLLED(r, 2) for (float low = fminf(lows[r][0], lows[r][MASKS - 1]);;) {
      const bool is_new = low <= limit(r) && low + errors[r] < state[r].least[K_OF_A_LANE - 1];
      if (K > 1 && __all_sync(EVERY_LANE, !is_new)) break;
      state[r].note(is_new ? low + errors[r] : INFINITY);
      if (K == 1) break;
      const float noted = low;
      low = INFINITY;
      UNROLLED(at, 4 * MASKS) low = eighths[r][at] > noted ? fminf(low, eighths[r][at]) : low;
    }
    has_news = tells;
    if (tells && work.splits > 1) UNROLLED(r, 2) {
      if (!(is_real(r) && state[r].reach >= 0 && state[r].least[0] < INFINITY)) continue;
      const float most = bound_in(place(r), state[r].key_of(state[r].least[0], 1, keys));
      unsigned* const rank = work.ranks + (long long)rows[r] * K + (4 * work.split + t) % K;
      if (most < INFINITY) atomicMin(rank, rank_of(most + 0.0f));
    }
    UNROLLED(r, 2) highs[r] = state[r].kth(is_last);
    UNROLLED(r, 2) highs[r] = state[r].key_of(highs[r], 1, keys);
    UNROLLED(r, 2) margins[r] = fmaf(fabsf(highs[r]), 0x1p-21f, 0x1p-100f);
    // `bound` rounds, so keys that differ may tie. The threshold moves out until it is strictly worse.
    for (bool ties = true; ties;) {
      ties = false;
      UNROLLED(r, 2) {
        const bool is_worse = bound_in(place(r), highs[r] + margins[r]) > bound_in(place(r), highs[r]);
        const bool is_tied = margins[r] < INFINITY && !is_worse;
        margins[r] *= is_tied ? 256 : 1, ties |= is_tied;
      }
    }
    UNROLLED(r, 2) state[r].cut = fminf(state[r].cut, state[r].v_of(highs[r] + margins[r], keys));

    // Record the columns that are still under it.
    float limits[] = {limit(0), limit(1)};
    UNROLLED(r, 2) SETTLED("+f", limits[r]);
    UNROLLED(r, 2) UNROLLED(half, MASKS) if (is_real(r) && (!(lows[r][half] > limits[r]) || has_wild)) {
      unsigned signs[2] = {};
      UNROLLED(u, 32) signs[u / 16] = with_sign_of(limits[r] - value(r, 32 * half + u), signs[u / 16]);
      unsigned mask = ~(signs[0] << 16 | signs[1]);
      const unsigned first = tile + 128 * half + 2 * t;
      if (const int room = last - first; room < 128)
        mask &= ~(0xffffffffull >> (room <= 0 ? 0 : room / 8 * 2 + min(room % 8, 2)));
      const float low = lows[r][half] - errors[r];
      if (mask) records[recorded++] = {has_wild || !(low <= limits[r]) ? -INFINITY : low, first + r, mask};
    }
    if (!is_last && __all_sync(EVERY_LANE, recorded <= MAX_RECORDS - 2 * MASKS)) continue;

    // The records that the threshold has passed go, and so do those that cannot beat the terms that are known.
    const Entry worst[] = {worst_known(0), worst_known(1)};
    const auto may_win = [&](int r, const Record& record) {
      if (worst[r] == MISSING || record.low == -INFINITY) return true;
      return entry(bound_in(place(r), state[r].key_of(record.low, -1, keys)), record.first()) <= worst[r];
    };
    int kept = 0, candidates = 0;
    // Of each row: the last record, and the candidates, with one more if any is wild.
    Record latest[2] = {};
    int doubts[2] = {};
    _Pragma("unroll 1") for (int at = 0; at < recorded; at++) {
      const Record record = records[at];
      if (record.low > (record.is_second() ? state[1].cut : state[0].cut)) continue;
      if (!(record.is_second() ? may_win(1, record) : may_win(0, record))) continue;
      records[kept++] = record, candidates += __popc(record.mask);
      const int own = __popc(record.mask) + (record.low == -INFINITY);
      if (record.is_second()) latest[1] = record, doubts[1] += own;
      else latest[0] = record, doubts[0] += own;
    }
    recorded = kept;
    if (!is_last && __all_sync(EVERY_LANE, recorded <= MAX_RECORDS / 2)) continue;

    // A row's only candidate is its result, so if the term is not asked for it need not be computed.
    if (K == 1 && !NEEDS_TERMS && is_last && !has_refined && !work.lists) {
      UNROLLED(r, 2) if (across(4, doubts[r], SUM) == 1 && state[r].cut < INFINITY && doubts[r]) {
        shared.best[place(r)][0] = entry(0, latest[r].take()), candidates--;
        _Pragma("unroll 1") for (int at = 0; candidates && at < recorded; at++)
          if (records[at].is_second() == r) records[at].mask = 0;
      }
    }
    refine(records, candidates, work.top, shared, term);
    recorded = 0, has_refined = has_news = true;
    if (is_last) break;
  }

  __syncwarp();
  for (int at = LANE; at < 16 * K; at += 32) {
    const int row = at / K * WARPS + threadIdx.x / 32, slot = at % K;
    if (row >= height) break;
    if (work.lists) work.lists[(long long)(work.top + row) * work.splits * K + slot] = shared.best[row][slot];
    else store_entry(store, work.top + row, slot, shared.best[row][slot]);
  }
}
