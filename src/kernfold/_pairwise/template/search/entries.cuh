// The exact results of a search, as ascending lists.

// Floats as integers in the same order.
INLINED unsigned rank_of(float value) {
  const unsigned bits = __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
INLINED float with_rank(unsigned rank) { return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }

// A term and its column, as one number in the order of the selection. Its last bit marks -0.
using Entry = unsigned long long;
constexpr Entry MISSING = ~0ull;

INLINED Entry entry(float term, int j) {
  const unsigned rank = term != term ? (NAN_WINS ? 0 : ~0u) : rank_of(term + 0.0f);
  return term == INFINITY ? MISSING : (Entry)rank << 32 | unsigned(j) << 1 | (__float_as_uint(term) == 1u << 31);
}

INLINED Entry lesser(Entry a, Entry b) { return b < a ? b : a; }

template <typename Store> INLINED void store_entry(Store store, int i, int slot, Entry found) {
  const float term = found & 1 ? -0.0f : with_rank(found >> 32);
  store(i, slot, found == MISSING ? INFINITY : term, found == MISSING ? -1 : int(unsigned(found) >> 1));
}

// One row's list, spread over the registers of a warp, so that an insertion moves all its entries at once.
struct List {
  static constexpr int EACH = (K + 31) / 32;
  Entry own[EACH];

  INLINED int slot(int at) const { return EACH * LANE + at; }
  INLINED void read(const Entry* from) { UNROLLED(at, EACH) own[at] = from && slot(at) < K ? from[slot(at)] : MISSING; }
  INLINED void write(Entry* to) const { UNROLLED(at, EACH) if (slot(at) < K) to[slot(at)] = own[at]; }

  // Each lane offers an entry. The result is whether any was taken.
  INLINED bool take(Entry offered) {
    const Entry worst = __shfl_sync(EVERY_LANE, own[(K - 1) % EACH], (K - 1) / EACH);
    const unsigned takers = __ballot_sync(EVERY_LANE, offered < worst);
    for (unsigned lanes = takers; lanes; lanes &= lanes - 1) {
      const Entry added = __shfl_sync(EVERY_LANE, offered, __ffs(lanes) - 1);
      Entry previous = __shfl_sync(EVERY_LANE, own[EACH - 1], (LANE - 1) & 31);
      if (LANE == 0) previous = 0;
      UNROLLED(at, EACH) {
        const Entry held = own[at];
        own[at] = lesser(held, added < previous ? previous : added), previous = held;
      }
    }
    return takers;
  }
};

// A warp merges the lists that the splits have left for one row, and the one `before` from earlier passes, if any.
template <typename Store>
INLINED void merge(const Entry* lists, int splits, const Entry* before, Entry* after, int i, Store store) {
  constexpr int AT_ONCE = 8;
  List list;
  list.read(before);
  // It reads every list's first entry, then every second one, and so on, until all have offered one in vain.
  for (int first = 0, in_vain = 0; first < K * splits && in_vain < splits; first += 32 * AT_ONCE) {
    Entry offered[AT_ONCE];
    UNROLLED(at, AT_ONCE) {
      const int next = first + 32 * at + LANE;
      offered[at] = next < K * splits ? lists[next % splits * K + next / splits] : MISSING;
    }
    UNROLLED(at, AT_ONCE) in_vain = list.take(offered[at]) ? 0 : in_vain + 32;
  }
  if (after) list.write(after);
  UNROLLED(at, List::EACH) if (list.slot(at) < K) store_entry(store, i, list.slot(at), list.own[at]);
}
