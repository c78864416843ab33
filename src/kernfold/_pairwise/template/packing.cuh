// Packs vectors for `tensor_cores.cuh`, which has the layout. A vector x with its home at the anchor p becomes
//
//   x - p = unit (high + low),   with a power of two as the unit, and two float16 halves
//   table[q] = |x - q|^2 - (p comes before q ? |p - q|^2 : 0),   for each anchor q, summed in float64

// A median is taken of so many points.
constexpr int MEDIAN_OF = 27;
// Each pass over a vector serves so many anchors.
constexpr int ANCHORS_AT_ONCE = 8;

// Four neighbouring lanes share a vector. This combines their values, and gives each the same bits.
template <typename T> INLINED T sum_of_four(T value) {
  UNROLLED(bit, 2) value += __shfl_sync(EVERY_LANE, value, LANE ^ 1 << bit);
  return value;
}
INLINED float greatest_of_four(float value) {
  UNROLLED(bit, 2) value = fmaxf(value, __shfl_sync(EVERY_LANE, value, LANE ^ 1 << bit));
  return value;
}

template <int Width> INLINED int nearest(const float* own, const Anchors<Width>& anchors) {
  int home = 0;
  float least = INFINITY;
  for (int first = 0; first < anchors.count; first += ANCHORS_AT_ONCE) {
    float sums[ANCHORS_AT_ONCE] = {};
    _Pragma("unroll 4") for (int c = LANE % 4; c < Width; c += 4) UNROLLED(u, ANCHORS_AT_ONCE) {
      const float gap = own[c] - anchors.at[min(first + u, anchors.count - 1)][c];
      sums[u] = fmaf(gap, gap, sums[u]);
    }
    UNROLLED(u, ANCHORS_AT_ONCE) if (const float sum = sum_of_four(sums[u]); sum < least) least = sum, home = first + u;
  }
  return home;
}

template <int Width, typename Table>
INLINED void tabulate(Table table, const float* own, const Anchors<Width>& anchors, int home) {
  for (int first = 0; first < anchors.count; first += ANCHORS_AT_ONCE) {
    double to_own[ANCHORS_AT_ONCE] = {}, to_home[ANCHORS_AT_ONCE] = {};
    _Pragma("unroll 4") for (int c = LANE % 4; c < Width; c += 4) UNROLLED(u, ANCHORS_AT_ONCE) {
      const double anchor = anchors.at[min(first + u, anchors.count - 1)][c];
      to_own[u] = fma(own[c] - anchor, own[c] - anchor, to_own[u]);
      to_home[u] = fma(anchors.at[home][c] - anchor, anchors.at[home][c] - anchor, to_home[u]);
    }
    UNROLLED(u, ANCHORS_AT_ONCE) table(first + u) = sum_of_four(to_own[u] - (home < first + u ? to_home[u] : 0));
  }
}

// A median of medians, which outliers and NaN do not move, and which keeps whole numbers whole.
template <int Count = MEDIAN_OF, typename Values> INLINED float middle(Values value, int first = 0) {
  if constexpr (Count == 1) return value(first);
  else {
    float each[3];
    UNROLLED(at, 3) each[at] = middle<Count / 3>(value, first + at * (Count / 3));
    return fmaxf(fminf(each[0], each[1]), fminf(fmaxf(each[0], each[1]), each[2]));
  }
}

// The block finds the first anchor. Points of 16 bits need no low halves if they stay where they are, so theirs is the
// origin if that lies well within the cloud.
template <int Width> INLINED void find_centre(float* centre, const float* cloud, int length) {
  __shared__ float margins[THREADS];
  float margin = 0;
  for (int c = threadIdx.x; c < Width; c += THREADS) {
    float sample[MEDIAN_OF];
    UNROLLED(at, MEDIAN_OF) sample[at] = cloud[at * (long long)(length / MEDIAN_OF) * Width + c];
    const float found = middle([&](int at) { return sample[at]; });
    const float spread = middle([&](int at) { return fabsf(sample[at] - found); });
    centre[c] = is_finite(found) ? found : 0;
    margin += found == leading(found) ? spread * spread - found * found : NAN;
  }
  margins[threadIdx.x] = margin;
  __syncthreads();
  UNROLLED(at, THREADS / 4) margin = (at ? margin : 0) + margins[4 * at + LANE % 4];
  if (sum_of_four(margin) > 0)
    for (int c = threadIdx.x; c < Width; c += THREADS) centre[c] = 0;
  __syncthreads();
}

// A block fills a pack, and the last vector fills the rest of the last. Without `HasTables`, `cloud` gives one centre.
template <int Width, bool ForSums, bool IsDistance, bool HasTables>
INLINED void pack(
    const float* vectors, const float* cloud, float* out, int first, int length, int cloud_length, bool is_rows) {
  constexpr int STEPS = Pack<Width>::STEPS, RUN = Pack<Width>::RUN;
  __shared__ float centre[Width];
  if (IsDistance && !HasTables) find_centre<Width>(centre, cloud, cloud_length);
  const Packs<Width, ForSums, HasTables> packs{out};
  // A warp has the 8 vectors that `multiply` takes as a group of columns, and lane 4 g + t every fourth 4 components.
  const int warp = threadIdx.x / 32, t = LANE % 4, vector = warp / 2 * 16 + LANE / 8 * 4 + warp % 2 * 2 + LANE / 4 % 2;
  const float* own = vectors + (long long)min(first + vector, length - 1) * Width;
  Pack<Width>& into = const_cast<Pack<Width>&>(packs.of(first));
  const auto table = [&](int anchor) -> float& {
    if (is_rows) return *packs.template table<true>(into, vector, anchor);
    return *packs.template table<false>(into, vector, anchor);
  };
  const bool has_several = HasTables && packs.anchors().count > 1;
  const int home = has_several ? nearest(own, packs.anchors()) : 0;
  if (has_several) tabulate(table, own, packs.anchors(), home);
  into.homes[vector] = home;
  const auto given = [&](int c) { return Width % 16 && c >= Width ? 0 : __ldg(own + c); };
  const auto centred = [&](int c, float value) {
    if (Width % 16 && c >= Width) return 0.0f;
    return value - (HasTables ? __ldg(&packs.anchors().at[home][c]) : IsDistance ? centre[c] : 0);
  };
  double norm = 0;
  float largest = 0x1p-100f, smallest = INFINITY;
  unsigned bits = 0;
  _Pragma("unroll 8") for (int step = 0; step < STEPS; step++) UNROLLED(u, 4) {
    const float value = centred(16 * step + 4 * t + u, given(16 * step + 4 * t + u));
    norm += (double)value * value;
    largest = fmaxf(largest, fabsf(value)), bits |= __float_as_uint(value);
    if (value != 0) smallest = fminf(smallest, fabsf(value));
  }
  norm = sum_of_four(norm), largest = greatest_of_four(largest), smallest = -greatest_of_four(-smallest);
  const bool has_lows = sum_of_four(bits & 0x1fff), is_tame = norm < 1e36;
  into.has_lows = __syncthreads_count(has_lows);
  // Truncated sums leave a product short by about this share. With norms as short, that does not show in a distance.
  const bool is_on_grid = IsDistance && has_lows;
  if (is_on_grid) norm *= 1 - 0x1p-24;
  // Another distance of the formula may have several anchors, and then all read their tables.
  if (HasTables) table(home) = norm;
  const float unit = __uint_as_float(__float_as_uint(largest) & 0x7f800000) * 0x1p-13f, scale = is_tame ? 1 / unit : 0;
  // The halves of a small component, as scaled, lack some of its bits. That shows only in a small product.
  const float trusted = !is_tame ? NAN : smallest * scale < (has_lows ? 0x1p-3f : 0x1p-14f) ? Width * 0x1p11f : 0;
  into.facts[vector] = {IsDistance ? (float)norm : trusted, is_tame ? unit : NAN};
  _Pragma("unroll 1") for (int start = 0; start < STEPS; start += RUN) {
    const int count = min(RUN, STEPS - start);
    float4 plain[RUN];
    float values[RUN][4], squares = 0;
    UNROLLED(step, RUN) UNROLLED(u, 4) {
      const int c = 16 * (start + min(step, count - 1)) + 4 * t + u;
      part(plain[step], u) = given(c);
      values[step][u] = is_tame && step < count ? centred(c, part(plain[step], u)) : 0;
      squares = fmaf(values[step][u] * scale, values[step][u] * scale, squares);
    }
    // Tensor cores cut each product off a few bits below their sum's last. Leading halves that are multiples
    // of 2^-12 of their run's norm lose nothing by that, so the distances of close pairs are not biased.
    const float size = __uint_as_float(__float_as_uint(sqrtf(sum_of_four(squares))) & 0x7f800000);
    const float rounder = is_on_grid ? size * 0x1.8p11f : 0;
    UNROLLED(step, RUN) if (step < count) {
      float high[4], low[4];
      UNROLLED(u, 4) {
        const float value = values[step][u];
        high[u] = leading(value * scale + rounder - rounder);
        low[u] = value * scale - high[u];
        UNROLLED(is_low, 2 * ForSums)
          ((float*)into.centred)[into.word(vector, 16 * (start + step) + 4 * t + u, is_low)] =
              is_low ? value - leading(value) : leading(value);
      }
      into.plain[2 * (start + step) + t / 2][vector][t % 2] = plain[step];
      // Four components are what one lane gives an mma, in two words.
      const int of_row = 512 * step + (vector / 16 * 32 + vector % 8 * 4 + t) * 4 + vector / 8 % 2;
      unsigned* words = (unsigned*)into.halves[start] + (is_rows ? of_row : (warp * count + step) * 64 + LANE);
      UNROLLED(pair, 2) {
        unsigned* const word = words + pair * (is_rows ? 2 : 32);
        word[0] = two_halves(high[2 * pair], high[2 * pair + 1]);
        word[is_rows ? 256 : 256 * count] = two_halves(low[2 * pair], low[2 * pair + 1]);
      }
    }
  }
}
