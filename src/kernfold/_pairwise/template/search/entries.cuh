// The exact results of a search, as ascending lists.

// A term and its column, as one number in the order of the selection. Its last bit marks -0.
using Entry = unsigned long long;
constexpr Entry MISSING = ~0ull;

INLINED Entry entry(float term, int j) {
  const unsigned bits = __float_as_uint(term + 0.0f);
  const unsigned rank = term != term ? (NAN_WINS ? 0 : ~0u) : bits >> 31 ? ~bits : bits | 1u << 31;
  return term == INFINITY ? MISSING : (Entry)rank << 32 | unsigned(j) << 1 | (__float_as_uint(term) == 1u << 31);
}

INLINED Entry lesser(Entry a, Entry b) { return b < a ? b : a; }

template <typename Store> INLINED void store_entry(Store store, int i, int slot, Entry found) {
  const unsigned rank = found >> 32;
  const float term = found & 1 ? -0.0f : __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank);
  store(i, slot, found == MISSING ? INFINITY : term, found == MISSING ? -1 : int(unsigned(found) >> 1));
}

template <int Length, typename T> INLINED void insert(T* ascending, T value) {
  if constexpr (Length <= 4 && sizeof(T) == 4) {
    value = fminf(value, INFINITY);
    UNROLLED(at, Length) {
      const T held = ascending[at];
      ascending[at] = fminf(held, value), value = fmaxf(held, value);
    }
  } else if (value < ascending[Length - 1]) {
    int at = Length - 1;
    _Pragma("unroll 1") for (; at && value < ascending[at - 1]; at--) ascending[at] = ascending[at - 1];
    ascending[at] = value;
  }
}

// A warp merges the lists that the splits have left for one row, and the one `before` from earlier passes, if any.
template <typename Store>
INLINED void merge(const Entry* lists, int splits, const Entry* before, Entry* after, int i, Store store) {
  constexpr int EACH = MAX_LISTS / 32;
  const auto list = [&](int at) { return 32 * at + LANE < splits ? lists + (32 * at + LANE) * K : before; };
  Entry heads[EACH];
  int taken[EACH] = {};
  UNROLLED(at, EACH) heads[at] = 32 * at + LANE < splits + (before != nullptr) ? *list(at) : MISSING;
  _Pragma("unroll 1") for (int slot = 0; slot < K; slot++) {
    Entry own = heads[0];
    UNROLLED(at, EACH) own = lesser(own, heads[at]);
    const Entry least = across(32, own, LEAST);
    if (LANE == 0) store_entry(store, i, slot, least);
    if (LANE == 0 && after) after[slot] = least;
    if (own != least || least == MISSING || slot + 1 == K) continue;
    UNROLLED(at, EACH) if (heads[at] == least) heads[at] = list(at)[++taken[at]];
  }
}
