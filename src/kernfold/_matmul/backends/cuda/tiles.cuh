// Which tiles there are. With groups, each block makes the plan of `schedule.py` for itself, which saves a launch.

struct Tile {
  int matrix;  // It is -1 for rows that are in no group.
  int top, end, column;
};

constexpr int ACROSS = ceil_div(N, COLUMNS);
// The rows before w's groups and those after them are parts too.
constexpr int PARTS = MATRICES ? MATRICES + 2 : 0;

struct Plan {
  int ends[PARTS + 1], tiles[PARTS + 1];  // of the parts before each
  int is_lost;

  INLINED static unsigned running_sum(unsigned value, unsigned before, unsigned most) {
    UNROLLED(level, 5) {
      const unsigned other = __shfl_up_sync(~0u, value, 1 << level);
      if (LANE >= 1 << level) value = min(value + other, most);
    }
    return min(value + before, most);
  }

  // One warp makes it.
  INLINED void make(const int* sizes, int offset, int count, int m) {
    const bool is_known = offset >= 0 && offset <= count - MATRICES;
    const auto size_of = [&](int group) { return is_known ? min(max(sizes[group], 0), m) : 0; };
    unsigned before = 0, reached = 0, total = 0;
    for (int at = 0; is_known && at < offset; at += 32)
      before = __shfl_sync(~0u, running_sum(at + LANE < offset ? size_of(at + LANE) : 0, before, m), 31);
    for (int first = 0; first < PARTS; first += 32) {
      const int part = first + LANE;
      const unsigned end = running_sum(!part ? before : part <= MATRICES ? size_of(offset + part - 1) : m, reached, m);
      const unsigned previous = __shfl_up_sync(~0u, end, 1), size = end - (LANE ? previous : reached);
      const unsigned last = running_sum((size + ROWS - 1) / ROWS, total, m);
      if (part < PARTS) ends[part + 1] = end, tiles[part + 1] = last;
      reached = __shfl_sync(~0u, end, 31), total = __shfl_sync(~0u, last, 31);
    }
    ends[0] = tiles[0] = 0, is_lost = !is_known;
  }

  // The part that has this row, or this row of tiles.
  INLINED static int part_of(const int* starts, int row) {
    int part = 0;
    for (int at = 0; at < PARTS; at += 32)
      part += __popc(__ballot_sync(~0u, at + LANE < PARTS && starts[at + LANE + 1] <= row));
    return part;
  }

  INLINED int down(int m) const { return MATRICES ? __shfl_sync(~0u, tiles[PARTS], 0) : (m - 1) / ROWS + 1; }

  // Tiles that run together lie in a band of a few rows, and so share operands in the L2 cache.
  INLINED Tile tile(unsigned number, unsigned down, int m) const {
    constexpr unsigned BAND = MATRICES && ROWS < 64 ? 1 : 8;
    const unsigned first = number / (BAND * ACROSS) * BAND, within = number - first * ACROSS;
    const unsigned height = min(down - first, BAND);
    const int row = first + within % height, column = within / height * COLUMNS;
    if (!MATRICES) return {0, row * ROWS, m, column};
    const int part = part_of(tiles, row);
    return {part <= MATRICES ? part - 1 : -1, ends[part] + (row - tiles[part]) * ROWS, ends[part + 1], column};
  }
};
