// Packs vectors for `tensor_cores.cuh`, which has the layout. A vector x with its home at the anchor p becomes
//
//   x - p = unit (high + low),   with a power of two as the unit, and two float16 halves
//   table[q] = |x - q|^2 - (p comes before q ? |p - q|^2 : 0),   for each anchor q, summed in float64

// A median is taken of so many points.
constexpr int MEDIAN_OF = 27;
// Each pass over a vector serves so many anchors.
constexpr int ANCHORS_AT_ONCE = 8;

template <int Width> INLINED int nearest(const float* own, const Anchors<Width>& anchors) {
  int home = 0;
  float least = INFINITY;
  for (int first = 0; first < anchors.count; first += ANCHORS_AT_ONCE) {
    float sums[ANCHORS_AT_ONCE] = {};
    _Pragma("unroll 4") for (int c = 0; c < Width; c++) UNROLLED(u, ANCHORS_AT_ONCE) {
      const float gap = own[c] - anchors.at[min(first + u, anchors.count - 1)][c];
      sums[u] = fmaf(gap, gap, sums[u]);
    }
    UNROLLED(u, ANCHORS_AT_ONCE) if (sums[u] < least) least = sums[u], home = first + u;
  }
  return home;
}

template <int Width, typename Table>
INLINED void tabulate(Table table, const float* own, const Anchors<Width>& anchors, int home) {
  for (int first = 0; first < anchors.count; first += ANCHORS_AT_ONCE) {
    double to_own[ANCHORS_AT_ONCE] = {}, to_home[ANCHORS_AT_ONCE] = {};
    _Pragma("unroll 4") for (int c = 0; c < Width; c++) UNROLLED(u, ANCHORS_AT_ONCE) {
      const double anchor = anchors.at[min(first + u, anchors.count - 1)][c];
      to_own[u] = fma(own[c] - anchor, own[c] - anchor, to_own[u]);
      to_home[u] = fma(anchors.at[home][c] - anchor, anchors.at[home][c] - anchor, to_home[u]);
    }
    UNROLLED(u, ANCHORS_AT_ONCE) table(first + u) = to_own[u] - (home < first + u ? to_home[u] : 0);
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

// The block finds the first anchor.
template <int Width> INLINED void find_centre(float* centre, const float* cloud, int length) {
  for (int c = threadIdx.x; c < Width; c += THREADS) {
    const float found = middle([&](int at) { return cloud[at * (long long)(length / MEDIAN_OF) * Width + c]; });
    centre[c] = is_finite(found) ? found : 0;
  }
  __syncthreads();
}

// One thread for each vector. The last vector fills the last pack. Without `HasTables`, `cloud` gives one centre.
template <int Width, bool ForSums, bool IsDistance, bool HasTables, bool IsRows>
INLINED void pack(const float* vectors, const float* cloud, float* out, int length, int cloud_length) {
  constexpr int STEPS = Pack<Width>::STEPS;
  __shared__ float centre[Width];
  if (IsDistance && !HasTables) find_centre<Width>(centre, cloud, cloud_length);
  const Packs<Width, ForSums, HasTables> packs{out};
  const int at = blockIdx.x % ((length + THREADS - 1) / THREADS) * THREADS + threadIdx.x;
  if (at / 32 > (length - 1) / 32) return;
  const float* own = vectors + (long long)min(at, length - 1) * Width;
  Pack<Width>& into = const_cast<Pack<Width>&>(packs.of(at));
  const auto table = [&](int anchor) -> float& { return *packs.template table<IsRows>(into, LANE, anchor); };
  const bool has_several = HasTables && packs.anchors().count > 1;
  const int home = has_several ? nearest(own, packs.anchors()) : 0;
  if (has_several) tabulate(table, own, packs.anchors(), home);
  into.homes[LANE] = home;
  const auto centred = [&](int c) {
    return own[c] - (HasTables ? __ldg(&packs.anchors().at[home][c]) : IsDistance ? centre[c] : 0);
  };
  double norm = 0;
  float largest = 0x1p-100f, smallest = INFINITY;
  for (int c = 0; c < Width; c++) {
    const float value = centred(c);
    norm += (double)value * value;
    largest = fmaxf(largest, fabsf(value));
    if (value != 0) smallest = fminf(smallest, fabsf(value));
  }
  // Another distance of the formula may have several anchors, and then all read their tables.
  if (HasTables) table(home) = norm;
  const bool is_tame = norm < 1e36;
  const float unit = __uint_as_float(__float_as_uint(largest) & 0x7f800000) * 0x1p-13f, scale = is_tame ? 1 / unit : 0;
  // The halves of a component below 1/8, as scaled, have fewer than 22 bits. That shows only in a small product.
  const float trusted = !is_tame ? NAN : smallest * scale < 0.125f ? Width * 0x1p11f : 0;
  into.facts[LANE] = {IsDistance ? (float)norm : trusted, is_tame ? unit : NAN};
  for (int group = 0; group < 4 * STEPS; group++) {
    float4 plain;
    float high[4], low[4];
    UNROLLED(u, 4) {
      const int c = 4 * group + u;
      part(plain, u) = c < Width ? own[c] : 0;
      const float value = c < Width && is_tame ? centred(c) : 0;
      high[u] = leading(value * scale);
      low[u] = value * scale - high[u];
      UNROLLED(is_low, 2 * ForSums)
        ((float*)into.centred)[into.word(LANE, c, is_low)] = is_low ? value - leading(value) : leading(value);
    }
    into.plain[group][LANE] = plain;
    // Four components are what one lane gives an mma, in two words.
    const int t = group % 4, g = IsRows ? LANE % 8 : LANE % 16 / 4 * 2 + LANE % 2;
    const int lane = 4 * g + t, half = LANE / 16;
    const int word = IsRows ? (32 * half + lane) * 4 + LANE / 8 % 2 : (2 * half + LANE / 2 % 2) * 64 + lane;
    UNROLLED(pair, 2) {
      unsigned* words = (unsigned*)into.halves[group / 4] + word + pair * (IsRows ? 2 : 32);
      words[0] = two_halves(high[2 * pair], high[2 * pair + 1]);
      words[256] = two_halves(low[2 * pair], low[2 * pair + 1]);
    }
  }
}
