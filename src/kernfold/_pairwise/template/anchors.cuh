// Leader clustering of a sample, which finds the anchors that `tensor_cores.cuh` centres a distance's vectors on.
//
//   p and q are close if |p - q|^2 < CLOSE min(|p - anchor of p|^2, |q - anchor of q|^2)
//
// The first anchor is the cloud's median. Each point of the sample in turn leads a new cluster if it has close
// partners, and the cluster's median becomes an anchor. Outliers lead nothing, and a spread cloud keeps one anchor.
// Distances are estimated from a count sketch of each point, so the search takes as long at any width.

constexpr int SAMPLE = 256, SKETCH = 32, OWN_POINTS = SAMPLE / THREADS;
// If none of the first so many points leads a cluster, the search ends.
constexpr int PATIENCE = 32;
// So many points' pairs with the sample show whether the anchors pay.
constexpr int TRIALS = 64;

// The padding keeps the threads' reads apart in the banks.
using Sketch = float4[SKETCH / 4 + 1];

INLINED int own_point(int u) { return u * THREADS + threadIdx.x; }

// Steps of the golden ratio spread any run of the sample over the cloud, whether it is sorted or periodic.
INLINED long long sampled(unsigned point, int length) { return (long long)(point * 0x9e3779b9u) * length >> 32; }

// Each lane adds up every 32nd component, with a random sign.
template <int Width> INLINED void sketch(Sketch* sketches, const float* cloud, int length, const float* centre) {
  constexpr int AT_ONCE = 32;
  for (int first = threadIdx.x / 32 * AT_ONCE; first < SAMPLE; first += THREADS / 32 * AT_ONCE) {
    float sums[AT_ONCE] = {};
    _Pragma("unroll 2") for (unsigned c = LANE; c < Width; c += SKETCH) {
      const float sign = (c * 0x9e3779b9u ^ c * 0x9e3779b9u >> 15) * 0x85ebca6bu >> 31 ? -1 : 1;
      UNROLLED(at, AT_ONCE) sums[at] += sign * (cloud[sampled(first + at, length) * Width + c] - centre[c]);
    }
    UNROLLED(at, AT_ONCE) ((float*)sketches[first + at])[LANE] = sums[at];
  }
}

// A null `other` stands for the centre.
INLINED float squared_gap(float4* own, const float4* other) {
  float sums[4] = {};
  UNROLLED(at, SKETCH / 4) {
    float4 four = other ? other[at] : float4{};
    UNROLLED(c, 4) sums[c] = fmaf(part(own[at], c) - part(four, c), part(own[at], c) - part(four, c), sums[c]);
  }
  return sums[0] + sums[1] + sums[2] + sums[3];
}

// Gives each point of the sample its cluster, or 0, and returns the number of anchors that pay.
INLINED int lead(int* clusters, const Sketch* sketches, int length, int most) {
  // The squared distances to the centre and to the nearest anchor, and the close pairs with each.
  __shared__ float first_norms[SAMPLE], norms[SAMPLE];
  __shared__ int before, after;
  float4 own[OWN_POINTS][SKETCH / 4];
  UNROLLED(u, OWN_POINTS) {
    UNROLLED(at, SKETCH / 4) own[u][at] = sketches[own_point(u)][at];
    first_norms[own_point(u)] = norms[own_point(u)] = squared_gap(own[u], nullptr), clusters[own_point(u)] = 0;
  }
  if (threadIdx.x == 0) before = after = 0;
  __syncthreads();
  // A short cloud has the same point in the sample several times.
  const auto are_close = [&](int point, int other, float gap, const float* norms) {
    return gap < CLOSE * fminf(norms[point], norms[other]) && sampled(point, length) != sampled(other, length);
  };
  int count = 1;
  for (int leader = 0; leader < (count > 1 ? SAMPLE : PATIENCE) && count < most; leader++) {
    if (clusters[leader]) continue;
    float gaps[OWN_POINTS];
    bool is_close[OWN_POINTS];
    int partners = 0;
    UNROLLED(u, OWN_POINTS) {
      gaps[u] = squared_gap(own[u], sketches[leader]), is_close[u] = are_close(own_point(u), leader, gaps[u], norms);
      partners += __syncthreads_count(is_close[u]);
    }
    if (partners < 2) continue;
    UNROLLED(u, OWN_POINTS) if (gaps[u] < norms[own_point(u)])
      norms[own_point(u)] = gaps[u], clusters[own_point(u)] = is_close[u] || own_point(u) == leader ? count : 0;
    __syncthreads();
    count++;
  }
  if (count == 1) return 1;
  int own_before = 0, own_after = 0;
  for (int other = SAMPLE - TRIALS; other < SAMPLE; other++) UNROLLED(u, OWN_POINTS) {
    const float gap = squared_gap(own[u], sketches[other]);
    own_before += are_close(own_point(u), other, gap, first_norms);
    own_after += are_close(own_point(u), other, gap, norms);
  }
  atomicAdd(&before, own_before), atomicAdd(&after, own_after);
  __syncthreads();
  // One close pair slows its whole tile, so anchors pay if they part many pairs, or nearly all.
  return before - after > min(TRIALS * SAMPLE / 20, TRIALS * SAMPLE / 500 + 128 * after) ? count : 1;
}

// One block for each cloud.
template <int Width> INLINED void find_anchors(const float* cloud, Anchors<Width>& anchors, int length, int most) {
  __shared__ Sketch sketches[SAMPLE];
  __shared__ int clusters[SAMPLE], members[Anchors<Width>::MOST][MEDIAN_OF];
  float* const centre = anchors.at[0];
  find_centre<Width>(centre, cloud, length);
  sketch<Width>(sketches, cloud, length, centre);
  __syncthreads();
  const int count = lead(clusters, sketches, length, min(most, Anchors<Width>::MOST));
  if (threadIdx.x == 0) anchors.count = count;
  if (0 < threadIdx.x && threadIdx.x < count) {
    int *const own = members[threadIdx.x], found = 0;
    for (int point = 0; point < SAMPLE && found < MEDIAN_OF; point++)
      if (clusters[point] == threadIdx.x) own[found++] = sampled(point, length);
    // A cluster keeps its leader, since no later one can be nearer to it.
    for (int at = found; at < MEDIAN_OF; at++) own[at] = own[at - found];
  }
  __syncthreads();
  for (int at = Width + threadIdx.x; at < count * Width; at += THREADS) {
    const int anchor = at / Width, c = at % Width;
    const float found = middle([&](int member) { return cloud[(long long)members[anchor][member] * Width + c]; });
    // The squared distances between anchors must not overflow.
    anchors.at[anchor][c] = fabsf(found - centre[c]) < 1e15f ? found : centre[c];
  }
}
